"""What each loader gives after a resume in mid-epoch: `compare_loading.py [LIBRARY...]`.

An unbroken shuffled epoch on 2 ranks with 2 workers is compared with three that resume from its
state. Each sample is its number and one random draw, which stands for augmentation.
"""

import copy
import io
import itertools
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow.parquet
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from ranks import CONTEXT, outcomes

SHARDS, EACH, BATCH, SAVED_AT = 12, 12, 12, 4
SAMPLES = SHARDS * EACH


def augment(number):
    return torch.tensor([int(number), torch.randint(2**20, ())])


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return augment(index)


class NumbersWithState(Numbers):
    """torchdata calls these in each worker."""

    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


def shards():
    return [range(first, first + EACH) for first in range(0, SAMPLES, EACH)]


def write_tars(folder):
    for shard in shards():
        with tarfile.open(folder / f"{shard.start:03}.tar", "w") as tar:
            for number in shard:
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = 1
                tar.addfile(member, io.BytesIO(b"x"))


def write_parquet(folder):
    for shard in shards():
        table = pyarrow.table({"number": list(shard)})
        pyarrow.parquet.write_table(table, folder / f"{shard.start:03}.parquet")


def write_mds(folder):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"number": "int"}, size_limit=400) as writer:
        for number in range(SAMPLES):
            writer.write({"number": number})


def write_chunks(folder):
    from litdata.streaming import Cache

    cache = Cache(str(folder), chunk_size=EACH)
    for number in range(SAMPLES):
        cache[number] = number
    cache.done()
    cache.merge()


class Counted:
    """The state of a loader that has none: how many batches to `skip` after a restart."""

    def __init__(self, loader, skip):
        self.loader, self.skip, self.done = loader, skip, 0

    def __iter__(self):
        for batch in self.skip(self.loader, self.done):
            self.done += 1
            yield batch

    def state_dict(self):
        return self.done

    def load_state_dict(self, done):
        self.done = done


def tk(folder, share, workers):
    from tk_data import Files, Loader

    data = Files(folder, transform=lambda row: augment(row["__key__"]), cache=folder / ".cache")
    return Loader(data, BATCH, shuffle=True, seed=0, num_workers=workers)


def accelerate(folder, share, workers):
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(split_batches=True, use_seedable_sampler=True, data_seed=0)
    accelerator = Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(DataLoader(Numbers(), BATCH, shuffle=True, num_workers=workers))
    return Counted(loader, accelerator.skip_first_batches)


def torchdata(folder, share, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    sampler = StatefulDistributedSampler(Numbers(), seed=0)
    return StatefulDataLoader(NumbersWithState(), share, sampler=sampler, num_workers=workers)


def webdataset(folder, share, workers):
    from webdataset import WebDataset, split_by_node

    urls = sorted(map(str, folder.glob("*.tar")))
    data = WebDataset(
        urls, shardshuffle=SHARDS, detshuffle=True, seed=0, nodesplitter=split_by_node
    )
    data = data.shuffle(EACH, seed=0).map(lambda row: augment(row["__key__"]))
    loader = DataLoader(data, share, num_workers=workers)
    return Counted(loader, lambda loader, done: itertools.islice(loader, done, None))


def datasets(folder, share, workers):
    from datasets import IterableDataset
    from datasets.distributed import split_dataset_by_node
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = IterableDataset.from_parquet(sorted(map(str, folder.glob("*.parquet"))))
    data = data.shuffle(seed=0, buffer_size=EACH, max_buffer_input_shards=1)
    data = split_dataset_by_node(data, dist.get_rank(), dist.get_world_size())

    def collate(rows):
        return torch.stack([augment(row["number"]) for row in rows])

    return StatefulDataLoader(data, share, num_workers=workers, collate_fn=collate)


def streaming(folder, share, workers):
    from streaming import StreamingDataLoader, StreamingDataset
    from streaming.base.util import clean_stale_shared_memory

    class Augmented(StreamingDataset):
        def __getitem__(self, index):
            return augment(super().__getitem__(index)["number"])

    clean_stale_shared_memory()
    data = Augmented(local=str(folder), shuffle=True, batch_size=share, num_canonical_nodes=1)
    return StreamingDataLoader(data, batch_size=share, num_workers=workers)


def litdata(folder, share, workers):
    from litdata import StreamingDataLoader, StreamingDataset

    data = StreamingDataset(str(folder), shuffle=True, transform=augment)
    return StreamingDataLoader(data, batch_size=share, num_workers=workers)


LIBRARIES = {
    "tk": (tk, write_tars),
    "accelerate": (accelerate, None),
    "torchdata": (torchdata, None),
    "webdataset": (webdataset, write_tars),
    "datasets": (datasets, write_parquet),
    "streaming": (streaming, write_mds),
    "litdata": (litdata, write_chunks),
}


def read_epoch(make, folder, workers, states):
    rank, size = dist.get_rank(), dist.get_world_size()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    torch.manual_seed(rank)
    loader, batches, state = make(folder, BATCH // size, workers), [], None
    if states:
        loader.load_state_dict(states[rank % len(states)])
    for batch in loader:
        batches.append(list(map(tuple, batch.tolist())))
        if len(batches) == SAVED_AT:
            state = copy.deepcopy(loader.state_dict())
    return batches, state


def attempt(make, folder, ranks, workers, states=None):
    """Return the global batches, and each rank's state."""
    ended = outcomes(read_epoch, ranks, make, folder, workers, states)
    if errors := [outcome.error for outcome in ended if outcome.error]:
        raise RuntimeError(errors[0].strip().splitlines()[-1])
    shares, states = zip(*(outcome.value for outcome in ended), strict=True)
    steps = itertools.zip_longest(*shares, fillvalue=[])
    return [sorted(itertools.chain(*step)) for step in steps], states


def verdict(expected, got):
    if got == expected:
        return "the same batches and draws"
    expected, got = ([[n for n, _ in batch] for batch in epoch] for epoch in (expected, got))
    if got == expected:
        return "the same batches, other draws"
    due, read = set(itertools.chain(*expected)), list(itertools.chain(*got))
    lost, repeated = len(due - set(read)), len(read) - len(due & set(read))
    return f"other batches; of {len(due)} samples, {lost} lost and {repeated} repeated"


def compare(name, folder):
    make, write = LIBRARIES[name]
    if write:
        [written] = outcomes(write, 1, folder, backend=None)
        assert not written.error, written.error
    whole, states = attempt(make, folder, 2, 2)
    assert sorted(number for batch in whole for number, _ in batch) == list(range(SAMPLES))
    assert attempt(make, folder, 2, 2)[0] == whole, "two unbroken epochs differ"
    for case, ranks, workers in [("unchanged", 2, 2), ("1 worker", 2, 1), ("3 ranks", 3, 2)]:
        try:
            result = verdict(whole[SAVED_AT:], attempt(make, folder, ranks, workers, states)[0])
        except RuntimeError as error:
            result = f"an error: {error}"
        print(f"{name}, {case}: {result}", flush=True)


if __name__ == "__main__":
    names = sys.argv[1:] or list(LIBRARIES)
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=home, LITDATA_DISABLE_VERSION_CHECK="1")
        CONTEXT.set_forkserver_preload(["torch", "tk_data", "pyarrow.parquet", *names])
        for name in names:
            Path(home, name).mkdir()
            compare(name, Path(home, name))
