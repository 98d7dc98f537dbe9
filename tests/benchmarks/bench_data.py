"""tk's Loader beside DataLoader and a floor.

Parts: tensors, images, small, generators, start, weights, tokens, mix, stream, seeded. All run by
default.
"""

import itertools
import random
import sys
import tempfile
import time
import tracemalloc

import numpy as np
import torch
from harness import describe_machine, duration, measure, report
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from tk_data import Loader, Mix, Stream, Tokens
from tk_seed import seeded


def epoch_of(batches):
    def run():
        for _ in batches:
            pass

    return run


def reseed(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def tensors():
    x, y = torch.randn(60_000, 784), torch.arange(60_000)
    dataset = TensorDataset(x, y)

    def floor():
        for rows in torch.randperm(len(x)).split(256):
            x.index_select(0, rows), y.index_select(0, rows)

    contenders = {
        "DataLoader": epoch_of(DataLoader(dataset, 256, shuffle=True)),
        "tk": epoch_of(Loader(dataset, 256, shuffle=True, seed=0)),
        "floor: one index_select a column": floor,
    }
    title = "A shuffled epoch of a 60,000 x 784 TensorDataset, batch 256, no workers"
    report(title, measure(contenders), peer="DataLoader", target=0.25)


class Images:
    def __init__(self, length):
        self.length, self.pictures = length, torch.randn(16, 3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.pictures[index % 16].flip(2), index % 1000


class SlotFiller:
    """Stacks batches into a ring, heedless of whether the caller still reads them."""

    def __init__(self, images):
        self.images, self.ring = images, torch.zeros(6, 64, 3, 224, 224).share_memory_()

    def __len__(self):
        return len(self.images) // 64

    def __getitem__(self, batch):
        for row, place in enumerate(self.ring[batch % 6]):
            place.copy_(self.images[batch * 64 + row][0])
        return batch % 6


def images():
    dataset = Images(64 * 60)
    persistent = {"num_workers": 2, "persistent_workers": True}
    contenders = {
        "DataLoader, persistent workers": epoch_of(DataLoader(dataset, 64, **persistent)),
        "tk": epoch_of(Loader(dataset, 64, num_workers=2)),
        "floor: persistent workers, a ring, no seeding": epoch_of(
            DataLoader(SlotFiller(dataset), None, **persistent)
        ),
    }
    title = "An epoch of 60 batches of 64 float images, 3 x 224 x 224, 2 workers"
    report(title, measure(contenders, rounds=3), peer="DataLoader, persistent workers", target=0.5)


class Small:
    def __init__(self):
        self.rows = torch.randn(20_000, 16)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], index


class SmallReseeding(Small):
    def __getitem__(self, index):
        reseed(index)
        return self.rows[index], index


def small():
    dataset, words = Small(), np.array(random.getstate()[1], np.uint32)

    def set_states():
        for _ in range(len(dataset)):
            random.setstate((3, tuple(words.tolist()), None))

    contenders = {
        "DataLoader": epoch_of(DataLoader(dataset, 256, shuffle=True)),
        "tk": epoch_of(Loader(dataset, 256, shuffle=True, seed=0)),
        "of tk's: random.setstate": set_states,
        "DataLoader, three stock seed calls a sample": epoch_of(
            DataLoader(SmallReseeding(), 256, shuffle=True)
        ),
    }
    seconds = {name: total / len(dataset) for name, total in measure(contenders).items()}
    report("A sample of 16 floats and a label, batch 256, no workers", seconds, peer="DataLoader")


class Records(Small):
    """Like `Small`, but it also holds records for the search to skip, and generators to seed."""

    def __init__(self, records, pairs):
        super().__init__()
        self.records = [{"path": str(n), "boxes": [n]} for n in range(records)]
        self.generators = [(random.Random(), np.random.default_rng()) for _ in range(pairs)]


def generators():
    contenders = {
        "no generator": epoch_of(Loader(Records(0, 0), 256)),
        "tk": epoch_of(Loader(Records(0, 1), 256)),
    }
    seconds = {name: total / 20_000 for name, total in measure(contenders).items()}
    report("A small sample, with two generators of the dataset's", seconds, peer="no generator")

    loaders = {"no records": Loader(Records(0, 0), 256), "tk": Loader(Records(10**6, 0), 256)}
    contenders = {name: lambda loader=loader: iter(loader) for name, loader in loaders.items()}
    first = time.perf_counter()
    contenders["tk"]()
    print(f"\nThe first scan of 1,000,000 records: {duration(time.perf_counter() - first)}")
    title = "Starting a later iteration over a dataset of 1,000,000 records"
    report(title, measure(contenders, calls=50), peer="no records")


def start():
    def first_batch(length, resume):
        loader = Loader(range(length), 256, shuffle=True, seed=0)
        if resume:
            middle = length // 512
            loader.load_state_dict({**loader.state_dict(), "batch": middle, "step": middle})
        next(iter(loader))

    print("\nFrom making a shuffled Loader to its first batch of 256 (target: under 0.5 s)")
    for length, resume in itertools.product([10**6, 10**10], [False, True]):
        seconds = measure({"tk": lambda case=(length, resume): first_batch(*case)})["tk"]
        tracemalloc.start()
        first_batch(length, resume)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        case = f"{length:,} samples{', resumed at the middle' if resume else ''}"
        verdict = "met" if seconds < 0.5 else "MISSED"
        print(f"  {case:52}{duration(seconds):>12}{peak / 2**20:8.2f} MiB  {verdict}")
    stock = DataLoader(range(10**7), 256, shuffle=True)
    seconds = measure({"stock": lambda: next(iter(stock))}, rounds=1)["stock"]
    print(f"  {'DataLoader, 10,000,000 samples':52}{duration(seconds):>12}")


def weights():
    values = torch.rand(10**7, dtype=torch.float64)
    contenders = {
        "WeightedRandomSampler": lambda: next(iter(WeightedRandomSampler(values, len(values)))),
        "tk": lambda: next(iter(Loader(range(len(values)), 256, weights=values, seed=0))),
    }
    title = "From 10,000,000 weights to the first batch"
    report(title, measure(contenders, rounds=1), peer="WeightedRandomSampler", target=0.5)


def tokens():
    with tempfile.NamedTemporaryFile(suffix=".bin") as file:
        np.random.default_rng(0).integers(0, 50_000, 2**24, np.uint16).tofile(file.name)
        dataset, mapped = Tokens(file.name, 1024, dtype="uint16"), np.memmap(file.name, np.uint16)

        def floor():
            for starts in (torch.randperm(len(dataset)) * 1024).split(64):
                rows = np.stack([mapped[start : start + 1025] for start in starts.tolist()])
                torch.from_numpy(rows.astype(np.int64))

        peer = "floor: slices of a memmap"
        seconds = measure({peer: floor, "tk": epoch_of(Loader(dataset, 64, shuffle=True, seed=0))})
    report("A shuffled epoch of 16,383 samples of 1,024 tokens, batch 64", seconds, peer=peer)


def mix():
    def first_batch():
        data = Mix({"a": (range(7 * 10**9), 0.7), "b": (range(3 * 10**9), 0.3)})
        next(iter(Loader(data, 1024, shuffle=True, seed=0)))

    seconds = measure({"tk": first_batch})["tk"]
    verdict = "met" if seconds < 1 else "MISSED"
    print(f"\nFirst batch of a mix of 10^10 samples: {duration(seconds)}; under 1 s: {verdict}")


class Rows(IterableDataset):
    def __init__(self, lane=0, lanes=1, epoch=0):
        self.numbers = range(lane, 256 * 80, lanes)

    def __iter__(self):
        return (torch.full((16,), number) for number in self.numbers)


def stream():
    contenders = {
        "DataLoader": epoch_of(DataLoader(Rows(), 256)),
        "tk": lambda: epoch_of(Loader(Stream(Rows, lanes=8), 256).steps(80))(),
    }
    report("80 batches of 256 small samples, no workers", measure(contenders), peer="DataLoader")


def seeded_block():
    def ours():
        with seeded(0, 12, 3):
            pass

    def stock():
        python, numpy = random.getstate(), np.random.get_state()
        with torch.random.fork_rng():
            reseed(7)
        random.setstate(python)
        np.random.set_state(numpy)

    peer = "stock calls: save, seed with 32 bits, restore"
    seconds = measure({peer: stock, "tk": ours}, calls=500)
    report("Entering and leaving `seeded`", seconds, peer=peer)


PARTS = {
    "tensors": tensors,
    "images": images,
    "small": small,
    "generators": generators,
    "start": start,
    "weights": weights,
    "tokens": tokens,
    "mix": mix,
    "stream": stream,
    "seeded": seeded_block,
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"Unknown parts {sorted(unknown)}; choose from {list(PARTS)}.")
    describe_machine()
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
