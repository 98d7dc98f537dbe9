"""What a Checkpointer costs at 8, 64 and 1,024 simulated ranks, or at the sizes given, from 8 up.

Each rank is a thread that runs tk's real save and restore on real files. Queues stand in for gloo.
The state is that of FSDP2 with Adam: 291 sharded tensors with two moments and a step each, and
four generators for each rank. The shards are tiny, so the figures show overhead, not bandwidth.

All ranks save, and to fit in one process they share one model. Rank 0 and a seeded sample of the
others restore, each into a model of its own. The rest repeat a sampled rank's messages with their
own host names, and read nothing. The garbage collector is off, as it would walk all ranks' objects.
"""

import collections
import contextlib
import functools
import gc
import os
import queue
import random
import resource
import sys
import tempfile
import threading
import time
from concurrent.futures import CancelledError, Future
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
from tk_ckpt._base.threads import Task
from tk_ckpt._job.messages import Sections
from tk_ckpt._state.capture import capture

TENSORS = 291  # As in a Llama of 32 layers.
GENERATORS = 4  # `RandomState` has a tensor each for Python, NumPy, torch and the GPU.
NODE = 8
SAMPLE = 7  # The ranks besides rank 0 that really restore.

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
        self.store = str
        self.wait = lambda *arguments, **options: lambda: None


class Transcript:
    """One rank's reports at the meetings of a restore, for other ranks to repeat."""

    def __init__(self):
        self._reports = [Future() for _ in range(20)]

    @contextlib.contextmanager
    def recording(self, ranks):
        meet, reports = ranks.meet, iter(self._reports)

        def meet_and_record(work=lambda: None, *arguments, **options):
            next(reports).set_result(report := work())
            return meet(lambda: report, *arguments, **options)

        with mock.patch.object(ranks, "meet", meet_and_record):
            yield
        next(reports).cancel()

    def repeat(self, ranks):
        ranks.begin("restore", -1, 0)
        with contextlib.suppress(CancelledError):
            for future in self._reports:
                if isinstance(report := future.result(), Sections):
                    report = Sections(report, node=host_name())
                ranks.meet(lambda report=report: report)


def host_name():
    return f"node {here.rank // NODE}"


def shard(shape, *mesh_and_placements):
    rows = shape[0] // dist.get_world_size()
    return (rows, shape[1]), (rows * here.rank, 0)


def generators(seed):
    return [torch.Generator().manual_seed(seed) for _ in range(GENERATORS)]


def sharded_training(mesh, value):
    shards = (torch.full((1 + index % 4, 4), value) for index in range(TENSORS))
    model = nn.ParameterList(DTensor.from_local(one, mesh, [Shard(0)]) for one in shards)
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model:
        moments = {name: parameter.detach().clone() for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(value), **moments}
    return {"model": model, "optimizer": optimizer}


@contextlib.contextmanager
def simulation(training):
    make_task, open_file, shared = Task.__init__, os.open, capture(training)

    def task(self, function, *arguments, **options):
        make_task(self, counting_time(function, here.rank), *arguments, **options)

    def capturing(state):
        if here.rank == 0:
            return capture(state)
        own = capture({"generators": state["generators"]})
        return own._replace(
            entries=shared.entries | own.entries, tensors=shared.tensors | own.tensors
        )

    def opening(path, *arguments, **options):
        count("files")
        return open_file(path, *arguments, **options)

    patches = {
        "os.open": opening,
        "os.fsync": lambda descriptor: None,
        "socket.gethostname": host_name,
        "torch.distributed.get_rank": lambda group=None: here.rank,
        "torch.distributed.PrefixStore": lambda *names: names,
        "torch.distributed.ProcessGroupGloo": Gloo,
        "tk_ckpt._base.tensors.shard_shape_and_offset": shard,
        "tk_ckpt._base.threads.Task.__init__": task,
        "tk_ckpt._checkpointer.checkpointer.capture": capturing,
        "tk_ckpt._job.ranks.Rendezvous": NobodyIsLate,
        "tk_ckpt._job.signals.Listener.open": lambda self: None,
        "tk_ckpt._job.watchdog.Watchdog.open": lambda self: None,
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
    mesh = DeviceMesh("cpu", range(size))
    training, ranks, states = sharded_training(mesh, 1.0), {}, {}
    sample, transcript = random.Random(0).sample(range(1, size), SAMPLE), Transcript()
    fresh = {rank: sharded_training(mesh, 0.0) for rank in [0, *sample]}

    def make(rank):
        states[rank] = dict(training) if rank == 0 else dict.fromkeys(training)
        states[rank]["generators"] = generators(rank)
        ranks[rank] = Checkpointer(directory, states[rank], timeout=None)

    def save(rank):
        ranks[rank].save(1)
        ranks[rank].wait()

    def restore(rank):
        own = ranks[rank]._session.ranks
        if rank not in fresh:
            transcript.repeat(own)
            return
        states[rank].update(fresh[rank], generators=generators(size))
        with transcript.recording(own) if rank == sample[0] else contextlib.nullcontext():
            assert ranks[rank].restore() == 1
        assert [one.initial_seed() for one in states[rank]["generators"]] == [rank] * GENERATORS

    def vote(rank):
        ranks[rank]._session.ranks.begin("maybe_save", 0, 0)

    with simulation(training):
        yield "Sockets of a rank, at most", max(on_all_ranks(size, make)["sockets"].values())
        yield "Hops in a row for a vote", max(on_all_ranks(size, vote)["hops"].values())
        yield "Rank 0's CPU time in a save (s)", on_all_ranks(size, save)["seconds"][0]
        [manifest] = directory.glob("step-*/manifest.json")
        yield "The manifest (MB)", manifest.stat().st_size / 1e6
        restored = on_all_ranks(size, restore)
        yield "Rank 0's CPU time in a restore (s)", restored["seconds"][0]
        yield "Another rank's, at most (s)", max(restored["seconds"][rank] for rank in sample)
        yield "Bytes that rank 0 sends in a restore (MB)", restored["bytes"][0] / 1e6
        yield "Files that a rank opens in a restore, at most", max(restored["files"].values())
        assert all(p.to_local().eq(1).all() for one in fresh.values() for p in one["model"])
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
