import multiprocessing
import random
import time

import numpy as np
import psutil
import torch

from tk_data import Loader


def draws():
    """One Gaussian from each generator, which leaves a second one cached in each."""
    return random.gauss(0, 1), np.random.randn(), torch.randn(1, dtype=torch.float64).item()


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Noisy:
    """A sample is its index and what it drew."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, *draws()


class Large:
    """Samples big enough that batches stay in the workers' shared memory."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((10_000,), float(index))


def on_each_rank(world_size, *args, **options):
    return [Loader(*args, rank=r, world_size=world_size, **options) for r in range(world_size)]


def global_batches(loaders):
    """Join the ranks' shares of one epoch, for loaders with `collate_fn=list`."""
    ranks = [list(loader) for loader in loaders]
    return [
        [sample for rank in ranks if step < len(rank) for sample in rank[step]]
        for step in range(len(ranks[0]))
    ]


def order(loader):
    return torch.cat(list(loader)).tolist()


def worker_pids():
    return [child.pid for child in multiprocessing.active_children() if child.name == "tk-loader"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)


class Drawing(Noisy):
    """Like `Noisy`, but with draws that are exact in JSON."""

    def __getitem__(self, index):
        return [index, random.getrandbits(16), np.random.randint(2**16), int(torch.rand(1) * 2**16)]


def _rotated(seed, epoch):
    indices = np.roll(np.arange(11), seed + epoch)
    return [indices[:2], indices[2:7], indices[7:]]


# The loaders whose states, and the batches that follow them, are in the folder `samples`.
SAMPLE_LOADERS = {
    "in order": {},
    "shuffle": {"shuffle": True, "drop_last": True},
    "weights": {"weights": range(11)},
    "batches": {"batches": _rotated},
    "micro-batches": {"shuffle": True, "micro_batch_size": 2},
}
