"""What a Checkpointer costs at 8, 64 and 1,024 simulated ranks, or at the sizes given.

Each rank is a thread that runs tk's real save and restore on real files. Queues stand in for gloo.
The state is that of FSDP2 with Adam: 291 sharded tensors with two moments and a step each, and a
generator for each rank. The shards are tiny, so the figures show overhead and not bandwidth.

To fit in one process, the ranks share one model and one parsed manifest, and only rank 0 loads what
it has read into that model. The garbage collector is off, as it would walk all ranks' objects.
"""

import collections
import contextlib
import functools
import gc
import os
import queue
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from harness import describe_machine
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from tk_ckpt import Checkpointer
from tk_ckpt._base.tensors import Box
from tk_ckpt._base.threads import Task
from tk_ckpt._base.tree import leaves
from tk_ckpt._format.manifest import Manifest
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._restore.plan import Plan
from tk_ckpt._state.capture import capture
from tk_ckpt._storage.posix.folder import PosixFolder

TENSORS = 291  # As in a Llama of 32 layers.
NODE = 8

here = threading.local()  # Its `rank`, which a rank's helper threads inherit.
counts = collections.defaultdict(collections.Counter)  # By what is counted, and then by rank.
queues = {}


def count(what, amount=1):
    counts[what][here.rank] += amount


def counting_time(function, rank):
    def run():
        here.rank, start = rank, time.thread_time()
        try:
            return function()
        finally:
            count("seconds", time.thread_time() - start)

    return run


def work(wait=lambda: None):
    return SimpleNamespace(wait=lambda *timeout: wait(), is_completed=lambda: True)


class Gloo:
    """A group that counts its sockets, its bytes, and the longest chain of messages."""

    def __init__(self, store, rank, size, timeout):
        self._name, self._rank, self._size = store, rank, size
        count("sockets", size)  # One for each other member, and one that listens.

    def _queue(self, sender, receiver):
        return queues.setdefault((self._name, sender, receiver), queue.SimpleQueue())

    def send(self, tensors, peer, tag):
        count("bytes", tensors[0].nbytes)
        self._queue(self._rank, peer).put((tensors[0].clone(), counts["hops"][here.rank] + 1))
        return work()

    def recv(self, tensors, peer, tag):
        def receive():
            tensor, hops = self._queue(peer, self._rank).get(timeout=3000)
            counts["hops"][here.rank] = max(counts["hops"][here.rank], hops)
            tensors[0].copy_(tensor)

        return work() if tag else work(receive)  # Any other tag is for hanging up.

    def allreduce(self, tensors, options):
        for _ in range(2 * (self._size - 1)):  # gloo's ring.
            other = torch.empty_like(tensors[0])
            self.send(tensors, (self._rank + 1) % self._size, 0)
            self.recv([other], (self._rank - 1) % self._size, 0).wait()
            torch.maximum(tensors[0], other, out=tensors[0])
        return work()


class NobodyIsLate:
    def __init__(self, *arguments):
        self.store, self.gather = str, lambda doing: None
        self.wait = lambda *arguments, **options: lambda: None


class ReadingPlan:
    """Asks the source for what a `Plan` would, and loads nothing."""

    def __init__(self, state, source):
        for name in state:
            for leaf in stored_in(source.value, name, here.rank * (name == "generator")):
                size, start = shard(leaf.shape) if leaf.record.sharding else (None, None)
                source.request(leaf, size and Box(start, size))
        self.load_what_can_fail = self.load_the_rest = self.devices = list


@functools.cache
def stored_in(value_of, name, rank):
    return [leaf for _, leaf in leaves(value_of(name, rank)) if isinstance(leaf, Stored)]


def shard(shape, *mesh_and_placements):
    rows = shape[0] // dist.get_world_size()
    return (rows, shape[1]), (rows * here.rank, 0)


def sharded_training(size):
    mesh = DeviceMesh("cpu", range(size))
    shards = (torch.ones(1 + index % 4, 4) for index in range(TENSORS))
    model = nn.ParameterList(DTensor.from_local(one, mesh, [Shard(0)]) for one in shards)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model:
        moments = {name: torch.ones_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


@contextlib.contextmanager
def simulation(training):
    make_task, open_file, shared = Task.__init__, os.open, capture(training)
    read_manifest, turn = functools.cache(PosixFolder.read_manifest), threading.Lock()
    folder, parse = functools.cache(PosixFolder), functools.cache(Manifest)

    def task(self, function, *arguments, **options):
        make_task(self, counting_time(function, here.rank), *arguments, **options)

    def capturing(state, baseline):
        if here.rank == 0:
            return capture(state, baseline)
        own = capture({"generator": state["generator"]})
        return own._replace(
            entries=shared.entries | own.entries, tensors=shared.tensors | own.tensors
        )

    def planning(state, skip, source, *arguments, **options):
        if here.rank == 0:
            return Plan(state, skip, source, *arguments, **options)
        with turn:
            return ReadingPlan(state, source)

    def opening(path, *arguments, **options):
        count("files")
        return open_file(path, *arguments, **options)

    def open_folder(path):
        def read():
            count("files")
            with turn:
                return read_manifest(folder(path, None))

        other = PosixFolder(path, None)
        other.read_manifest = read
        return other

    def manifest(*arguments, **options):
        with turn:
            return parse(*arguments, **options)

    planning.warn = Plan.warn
    patches = {
        "os.open": opening,
        "os.fsync": lambda descriptor: None,
        "socket.gethostname": lambda: f"node {here.rank // NODE}",
        "torch.distributed.get_rank": lambda group=None: here.rank,
        "torch.distributed.PrefixStore": lambda *names: names,
        "torch.distributed.ProcessGroupGloo": Gloo,
        "tk_ckpt._base.tensors.shard_shape_and_offset": shard,
        "tk_ckpt._base.threads.Task.__init__": task,
        "tk_ckpt._checkpointer.capture": capturing,
        "tk_ckpt._job.ranks.RollCall": NobodyIsLate,
        "tk_ckpt._job.signals.Listener.open": lambda self: None,
        "tk_ckpt._job.watchdog.Watchdog.open": lambda self: None,
        "tk_ckpt._restore.search.Manifest": manifest,
        "tk_ckpt._restore.search.Plan": planning,
        "tk_ckpt._restore.search.open_folder": open_folder,
    }
    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        stack.callback(setattr, Task.wait, "__defaults__", Task.wait.__defaults__)
        Task.wait.__defaults__ = (60,)  # Thousands of threads must not poll.
        yield


def on_all_ranks(size, function):
    """Return the counts of one call on each rank."""
    counts.clear()
    calls = [counting_time(functools.partial(function, rank), rank) for rank in range(size)]
    threads = [threading.Thread(target=call) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return {what: by_rank.copy() for what, by_rank in counts.items()}


def measure(size, directory):
    training, ranks = sharded_training(size), {}

    def make(rank):
        state = dict(training) if rank == 0 else dict.fromkeys(training)
        state["generator"] = torch.Generator().manual_seed(rank)
        ranks[rank] = Checkpointer(directory, state, timeout=None)

    def save(rank):
        ranks[rank].save(1)
        ranks[rank].wait()

    def restore(rank):
        assert ranks[rank].restore() == 1

    def vote(rank):
        ranks[rank].maybe_save(0)
        ranks[rank]._session.ranks.tally()

    with simulation(training):
        yield "Sockets of a rank, at most", max(on_all_ranks(size, make)["sockets"].values())
        yield "Hops in a row for a vote", max(on_all_ranks(size, vote)["hops"].values())
        yield "Rank 0's CPU time in a save (s)", on_all_ranks(size, save)["seconds"][0]
        [manifest] = directory.glob("step-*/manifest.json")
        yield "The manifest (MB)", manifest.stat().st_size / 1e6
        restored = on_all_ranks(size, restore)
        yield "Rank 0's CPU time in a restore (s)", restored["seconds"][0]
        yield "Bytes that rank 0 sends in a restore (MB)", restored["bytes"][0] / 1e6
        yield "Files that a rank opens in a restore, at most", max(restored["files"].values())
        on_all_ranks(size, lambda rank: ranks.pop(rank).__exit__(None))


def stop(failure):
    """One rank's error would leave the others waiting."""
    threading.__excepthook__(failure)
    os._exit(1)


if __name__ == "__main__":
    describe_machine()
    gc.disable()
    sys.setswitchinterval(1)  # Or threads that wait for the interpreter lock would keep waking.
    threading.excepthook = stop
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for size in map(int, sys.argv[1:] or (8, 64, 1024)):
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        with tempfile.TemporaryDirectory() as directory:
            print(f"\n{size} simulated ranks")
            for what, figure in measure(size, Path(directory)):
                print(f"  {what:48}{figure:8.3g}", flush=True)
        dist.destroy_process_group()
        gc.collect()
