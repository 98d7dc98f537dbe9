"""Checkpoints of a 124-million-parameter transformer with AdamW (1.5 GB), beside the peers.

Parts: block, durable, guard, restore, idle, scale, small. `--small` only checks that they run.
Files go to the temporary folder (TMPDIR).
"""

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from harness import describe_machine, duration, measure, report
from safetensors.torch import load_file, save_file
from torch import nn

from tk_ckpt import Checkpointer
from tk_ckpt._save.guard import Roles

CHUNK = 16 << 20
SMALL = "--small" in sys.argv
THREADS = min(os.cpu_count(), 8)


class Subject:
    """The model and its optimizer, in the form that each contender takes."""

    def __init__(self, root, device="cpu"):
        self.root, self.step = root, 0
        width = 24 if SMALL else 768
        layers = [nn.TransformerEncoderLayer(width, 12, 4 * width) for _ in range(12)]
        self.model = nn.Sequential(nn.Embedding(50257, width), *layers).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        for parameter in self.model.parameters():
            parameter.grad = parameter.detach().clone()
        self.optimizer.step()
        self.optimizer.zero_grad()
        state = {"model": self.model, "optimizer": self.optimizer}
        self.checkpoints = Checkpointer(root / "tk", state, keep=None)
        self.size = sum(tensor.nbytes for tensor in self.flat().values())
        self.buffer = mmap.mmap(-1, self.size + CHUNK - self.size % CHUNK, flags=mmap.MAP_PRIVATE)
        self.buffer.madvise(mmap.MADV_HUGEPAGE)

    def nested(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def flat(self):
        moments = self.optimizer.state_dict()["state"]
        named = {f"{i}.{key}": value for i in moments for key, value in moments[i].items()}
        return {f"model.{key}": value for key, value in self.model.state_dict().items()} | named

    def save(self):
        self.step += 1
        self.checkpoints.save(self.step)

    def clear(self):
        """Start each turn with no file and nothing left to flush."""
        self.checkpoints.wait()
        for path in [*self.root.glob("peer*"), *self.root.glob("tk/step-*")]:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        os.sync()

    def copy(self, inward=False):
        """The floor of a snapshot: memory copies on all cores, to or from a reused buffer."""
        at, moves = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer)), []
        for tensor in self.flat().values():
            for begin in range(0, tensor.nbytes, 2 * CHUNK):
                pair = at + begin, tensor.data_ptr() + begin
                moves.append((*pair[:: -1 if inward else 1], min(2 * CHUNK, tensor.nbytes - begin)))
            at += tensor.nbytes
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda move: ctypes.memmove(*move), moves))

    def transfer(self, call, flags):
        """The floor of a write or a read: the buffer in chunks, with a checksum of each."""
        descriptor, view = os.open(self.root / "peer-floor", flags), memoryview(self.buffer)

        def one(begin):
            call(descriptor, [view[begin : begin + CHUNK]], begin)
            xxhash.xxh3_64().update(view[begin : begin + CHUNK])

        if flags & os.O_CREAT:
            os.ftruncate(descriptor, len(view))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(0, len(view), CHUNK)))
        os.fsync(descriptor)
        os.close(descriptor)


def flush(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())


def block(root):
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    subject, path, writes = Subject(root), root / "peer", []
    stager = DefaultStager(StagingOptions(False, False, False, False))

    def setup():
        while writes:
            writes.pop().result()
        subject.clear()

    contenders = {
        "torch.save": lambda: torch.save(subject.nested(), path),
        "DCP async, reused stager": lambda: writes.append(
            dcp.async_save(subject.nested(), checkpoint_id=path, async_stager=stager)
        ),
        "tk": subject.save,
        "floor: copy to a reused buffer": subject.copy,
    }
    seconds = measure(contenders, rounds=3, setup=setup)
    report("Time that a save blocks", seconds, peer="torch.save", target=0.2)


def durable(root):
    subject, path = Subject(root), root / "peer"
    direct = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
    contenders = {
        "torch.save + fsync": lambda: (torch.save(subject.nested(), path), flush(path)),
        "safetensors + fsync": lambda: (save_file(subject.flat(), path), flush(path)),
        "DCP": lambda: dcp.save(subject.nested(), checkpoint_id=path),
        "tk": lambda: (subject.save(), subject.checkpoints.wait()),
        "floor: checksum, direct write, fsync": lambda: subject.transfer(os.pwritev, direct),
    }
    seconds = measure(contenders, rounds=3, setup=subject.clear)
    report("Time until durable", seconds, peer="torch.save + fsync", target=0.7)


def guard(root):
    """The NaN guard and the restart's fingerprint, against saves that have them patched out.

    The replica check compares the checksums that a save on several ranks takes anyway.
    """
    subject, blocked = Subject(root), {True: [], False: []}
    patches = {
        "tk_ckpt._save.guard.Guard.roles": lambda *arguments: Roles({}, [], {}, []),
        "tk_ckpt._save.snapshot.worst_value": lambda data, dtype: 0,
        "tk_ckpt._checkpointer.restart_check.RestartCheck.begin": lambda *arguments, resumed: None,
    }

    def save(guarded):
        with contextlib.ExitStack() as stack:
            for name, value in () if guarded else patches.items():
                stack.enter_context(mock.patch(name, value))
            start = time.perf_counter()
            subject.save()
            blocked[guarded].append(time.perf_counter() - start)
            subject.checkpoints.wait()

    contenders = {"no guard": lambda: save(False), "tk": lambda: save(True)}
    seconds = measure(contenders, rounds=5, setup=subject.clear)
    report("Time until durable", seconds, peer="no guard", target=1.1)
    without, with_guard = (statistics.median(blocked[guarded][1:]) for guarded in (False, True))
    seconds = {"no guard": without, "tk": with_guard}
    report("Time that a save blocks", seconds, peer="no guard", target=1.05)


def restore(root):
    subject = Subject(root)
    subject.save()
    torch.save(subject.nested(), root / "peer.pt")
    save_file(subject.flat(), root / "peer.safetensors")
    dcp.save(subject.nested(), checkpoint_id=root / "peer")
    subject.copy()
    subject.transfer(os.pwritev, os.O_WRONLY | os.O_CREAT)
    os.sync()

    def torch_load():
        saved = torch.load(root / "peer.pt")
        subject.model.load_state_dict(saved["model"])
        subject.optimizer.load_state_dict(saved["optimizer"])

    def safetensors_load():
        live = subject.flat()
        for key, tensor in load_file(root / "peer.safetensors").items():
            live[key].copy_(tensor)

    contenders = {
        "torch.load + load_state_dict": torch_load,
        "safetensors, unverified": safetensors_load,
        "DCP, unverified": lambda: dcp.load(subject.nested(), checkpoint_id=root / "peer"),
        "tk": subject.checkpoints.restore,
        "floor: read, checksum, copy in": lambda: (
            subject.transfer(os.preadv, os.O_RDONLY),
            subject.copy(inward=True),
        ),
    }
    # The round that only warms up brings every contender's file into the page cache.
    seconds = measure(contenders, rounds=3)
    report("Restore, warm cache", seconds, peer="torch.load + load_state_dict", target=0.8)


def idle(root):
    """A step that saves nothing, and one of the few that take a fingerprint."""
    torch.set_num_threads(1)
    for layers, width in [(1, 64), (4, 128), (12, 256)][: 2 if SMALL else 3]:
        idle_beside_a_step(root / str(layers), layers, width)
    with Checkpointer(root, {}, every_steps=1000, every_seconds=600, keep_every=5000) as ours:
        contenders = {"tk": lambda: ours.maybe_save(1), "floor: read the clock": time.monotonic}
        seconds = measure(contenders, calls=100_000)
    report("maybe_save with an empty state", seconds, peer="floor: read the clock")


def idle_beside_a_step(directory, layers, width, steps=64):
    blocks = (nn.TransformerEncoderLayer(width, 4, 4 * width) for _ in range(layers))
    model, batch = nn.Sequential(*blocks), torch.randn(16, 4, width)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    times = {"the step": [], "tk": []}
    with Checkpointer(directory, {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in range(steps + 1):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            middle = time.perf_counter()
            checkpoints.maybe_save(step)
            times["the step"].append(middle - start)
            times["tk"].append(time.perf_counter() - middle)
            if not step:
                checkpoints.save(step)
                checkpoints.wait()
    seconds = {name: statistics.median(values) for name, values in times.items()}
    seconds["tk, with a fingerprint"] = statistics.median(times["tk"][2**n] for n in range(7))
    report(f"maybe_save, {layers} layers of width {width}", seconds, peer="the step", target=0.01)


def scale(root):
    print("\nScaling: blocked, until durable, restore, memory that saving adds")
    for count, numbers in [(5000, 256), (50_000, 256), (100, 375_000), (100, 3_750_000)]:
        count //= 50 if SMALL else 1
        *times, added = measure_size(root / f"{count}-{numbers}", count, numbers)
        print(f"  {count:6} tensors, {count * numbers * 4 / 1e6:6.0f} MB", end="")
        print("".join(f"{duration(value):>12}" for value in times), f"{added / 1e6:8.0f} MB")


def small(root):
    """50,000 tensors of 1 kB: each in a module of its own, and as a dict."""
    model = many_layers(500 if SMALL else 50_000, 256)
    compare_small("modules", root / "modules", model, model.state_dict)
    tensors = dict(model.state_dict())
    compare_small("a dict", root / "dict", tensors, tensors.copy)


def compare_small(name, directory, value, export):
    path, steps, blocked = directory.with_suffix(".pt"), itertools.count(), []

    def save():
        start = time.perf_counter()
        checkpoints.save(next(steps))
        blocked.append(time.perf_counter() - start)
        checkpoints.wait()

    with Checkpointer(directory, {"x": value}) as checkpoints:
        contenders = {"torch.save": lambda: torch.save(export(), path), "tk": save}
        # Or a contender would pay for collecting the garbage of the one before it.
        seconds = measure(contenders, rounds=3, setup=gc.collect)
        seconds["tk, the part that blocks"] = statistics.median(blocked[1:])
        report(f"Save 50,000 small tensors in {name}", seconds, peer="torch.save", target=1)
        contenders = {"torch.load": lambda: torch.load(path), "tk": checkpoints.restore}
        seconds = measure(contenders, rounds=3, setup=gc.collect)
        report(f"Restore 50,000 small tensors in {name}", seconds, peer="torch.load", target=1)


def many_layers(count, numbers):
    model = nn.Sequential(*(nn.Module() for _ in range(count)))
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(numbers))
    return model


def measure_size(directory, count, numbers):
    model = many_layers(count, numbers)
    before, times = psutil.Process().memory_info().rss, []
    with Checkpointer(directory, {"model": model}, keep=None) as checkpoints:
        for step in range(3):
            start = time.perf_counter()
            checkpoints.save(step)
            blocked = time.perf_counter() - start
            checkpoints.wait()
            times.append((blocked, time.perf_counter() - start))
        added = psutil.Process().memory_info().rss - before
        read = measure({"tk": checkpoints.restore}, rounds=1 if count > 100 else 3)["tk"]
    shutil.rmtree(directory)
    return *map(statistics.median, zip(*times[1:], strict=True)), read, added


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    describe_machine()
    parts = {part.__name__: part for part in (block, durable, guard, restore, idle, scale, small)}
    for name in [word for word in sys.argv[1:] if word != "--small"] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
