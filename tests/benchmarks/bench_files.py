"""tk's Files beside webdataset, streaming datasets and a floor, on generated shards.

Parts: epoch, resume, fetches, latency, memory, shuffle. All run by default; `fetches` and `latency`
need `minio` on PATH.
"""

import contextlib
import io
import itertools
import json
import logging
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
from harness import describe_machine, report

import object_store
from ranks import run_alone, run_ranks
from tk_data import Files, Loader

SHARDS, EACH, BATCH = 20, 1000, 96


def write(folder, suffix, shards=SHARDS, each=EACH, size=2000):
    """Write samples of a number and 2 KB of Python's own source."""
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    text = "".join(path.read_text(errors="ignore") for path in sources)
    folder.mkdir(exist_ok=True)
    for shard in range(shards):
        numbers, path = range(shard * each, (shard + 1) * each), folder / f"{shard:03}.{suffix}"
        starts = [number * size % (len(text) - size) for number in numbers]
        rows = [{"id": n, "txt": text[s : s + size]} for n, s in zip(numbers, starts, strict=True)]
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=250)
        elif suffix == "jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
                for row, name in itertools.product(rows, ["id", "txt"]):
                    info, data = tarfile.TarInfo(f"{row['id']:08}.{name}"), str(row[name]).encode()
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return sorted(map(str, folder.glob(f"*.{suffix}")))


def numbers(samples):
    return [int(sample["id"]) for sample in samples]


def ours(paths, cache, batch=BATCH, **options):
    dataset = Files(paths, cache=cache)
    return Loader(dataset, batch, shuffle=True, seed=0, collate_fn=numbers, pad=False, **options)


def by_webdataset(paths):
    import webdataset

    shards = webdataset.WebDataset(paths, shardshuffle=len(paths), detshuffle=True, seed=0)
    return shards.compose(webdataset.detshuffle(1000, seed=0))


def by_datasets(paths, cache):
    import datasets

    datasets.disable_progress_bars()
    kind = "json" if paths[0].endswith("jsonl") else "parquet"
    options = {"data_files": paths, "split": "train", "streaming": True, "cache_dir": str(cache)}
    return datasets.load_dataset(kind, **options).shuffle(seed=0, buffer_size=1000)


def floor(paths):
    """Read in order, with no shuffle, batches, seeds or checks."""
    for path in paths:
        if path.endswith("parquet"):
            yield from pyarrow.parquet.ParquetFile(path).read(use_threads=False).to_pylist()
        elif path.endswith("jsonl"):
            yield from map(json.loads, Path(path).read_bytes().splitlines())
        else:
            data, at, sample = Path(path).read_bytes(), 0, {}
            while data[at]:
                name, size = data[at + 9 : at + 12].rstrip(b"\0"), int(data[at + 124 : at + 135], 8)
                sample[name.decode()] = data[at + 512 : at + 512 + size]
                at += 512 + -(-size // 512) * 512
                if len(sample) == 2:
                    yield sample
                    sample = {}


def cpu_seconds(contenders, rounds=3):
    """Like `measure`, in CPU time of all threads. A contender is its setup and its function."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, (setup, function) in contenders.items():
            prepared = setup()
            start = time.process_time()
            function(prepared)
            seconds[name].append(time.process_time() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def epoch(root):
    for suffix in "tar", "parquet", "jsonl":
        epoch_of(root, suffix)


def epoch_of(root, suffix):
    paths, cache = write(root / suffix, suffix), root / "cache"

    def check(seen):
        assert sorted(seen) == list(range(SHARDS * EACH))

    def run_ours(_):
        check(itertools.chain.from_iterable(ours(paths, cache)))

    def emptied(folder):
        return lambda: shutil.rmtree(folder, ignore_errors=True)

    peer = "webdataset" if suffix == "tar" else "datasets"
    make = by_webdataset if suffix == "tar" else lambda paths: by_datasets(paths, root / "hf")
    contenders = {
        peer: (lambda: make(paths), lambda samples: check(numbers(samples))),
        "tk, the first time: with indexing": (emptied(cache), run_ours),
        "tk, with the index and no cached blocks": (emptied(cache / "blocks"), run_ours),
        "tk": (lambda: None, run_ours),
        "floor": (lambda: floor(paths), lambda samples: check(numbers(samples))),
    }
    title = f"CPU time of a shuffled epoch of {SHARDS * EACH:,} samples in {suffix}"
    report(title, cpu_seconds(contenders), peer=peer, target=0.25 if suffix == "tar" else 0.6)


def resume(root):
    paths, cache = write(root / "tar", "tar"), root / "cache"

    def after(part):
        loader = ours(paths, cache)
        for _ in loader.steps(round(part * len(loader))):
            pass
        state, expected = loader.state_dict(), next(iter(loader))

        def first_batch(_):
            resumed = ours(paths, cache)
            resumed.load_state_dict(state)
            assert next(iter(resumed)) == expected

        return lambda: None, first_batch

    late = SHARDS * EACH * 9 // 10
    contenders = {
        "webdataset": (
            lambda: by_webdataset(paths),
            lambda samples: list(itertools.islice(samples, late, late + BATCH)),
        ),
        "tk": after(0.9),
        "tk, at 10%": after(0.1),
    }
    title = "CPU time from building the dataset to the first batch, resumed at 90%"
    report(title, cpu_seconds(contenders), peer="webdataset", target=0.05)


@contextlib.contextmanager
def in_minio(paths):
    """Upload the files, and give their URL and the proxy through which they are then read."""
    before = dict(os.environ)
    with object_store.running_minio() as endpoint, object_store.Proxy(endpoint) as proxy:
        try:
            wanted = object_store.environment(endpoint)
            os.environ.clear()
            os.environ.update(wanted)
            (store := object_store.client()).create_bucket(Bucket="shards")
            for path in map(Path, paths):
                store.put_object(Bucket="shards", Key=path.name, Body=path.read_bytes())
            os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
            yield "s3://shards", proxy
        finally:
            os.environ.clear()
            os.environ.update(before)


def epoch_on_a_rank(url, root, shared):
    cache = root / ("node" if shared else f"node-{dist.get_rank()}")
    return sum(map(len, ours(url, cache, num_workers=2)))


def fetches(root):
    print("\nBytes fetched from MinIO for each byte of data: 3 ranks with 2 workers each")
    for suffix in "tar", "parquet":
        paths = write(root / suffix, suffix)
        size = sum(Path(path).stat().st_size for path in paths)
        with in_minio(paths) as (url, proxy):
            for name, shared, part in [
                ("one cache, the first time: with indexing", True, ""),
                ("a cache each, the first time: with indexing", False, ""),
                ("a cache each, with the index and no blocks", False, "blocks"),
            ]:
                for cache in root.glob("node*"):
                    shutil.rmtree(cache / part)
                proxy.requests.clear()
                assert sum(run_ranks(epoch_on_a_rank, 3, url, root, shared)) == SHARDS * EACH
                ratio = sum(request.received for request in proxy.requests) / size
                print(f"  {suffix + ', ' + name:60}{ratio:6.2f}", flush=True)
            print(f"  target, at most 1.2 an epoch: {'met' if ratio <= 1.2 else 'MISSED'}")


def waits(url, cache, workers, ahead):
    if not ahead:
        Files._read_ahead = lambda *_, **__: None
    loader, waited = ours(url, cache, num_workers=workers), []
    shutil.rmtree(cache / "blocks", ignore_errors=True)
    start = time.perf_counter()
    for _ in loader:
        waited.append(time.perf_counter() - start)
        time.sleep(0.05)
        start = time.perf_counter()
    return waited


def latency(root):
    print("\nA loop of 50 ms steps, 100 ms added to each request, no cached blocks")
    with in_minio(write(root / "tar", "tar")) as (url, proxy):
        Files(url, cache=root / "cache")
        proxy.fault = lambda request: time.sleep(0.1)
        for name, workers, ahead in [
            ("no workers, without reading ahead", 0, False),
            ("no workers", 0, True),
            ("2 workers", 2, True),
        ]:
            first, *rest = run_alone(waits, url, root / "cache", workers, ahead)
            share = sum(rest) / (sum(rest) + 0.05 * len(rest))
            verdict = f"; target, under 5%: {'met' if share < 0.05 else 'MISSED'}" * ahead
            print(f"  {name:36}first batch {first:.2f} s, then waits {share:.1%}{verdict}")


def growth_in_an_epoch(paths, cache):
    import psutil

    process = psutil.Process()
    before, peak = process.memory_info().rss, 0
    for step, _ in enumerate(ours(paths, cache)):
        if step % 20 == 0:
            peak = max(peak, process.memory_info().rss)
    return peak - before


def memory(root):
    print("\nPeak growth of resident memory while indexing and reading an epoch")
    for suffix in "tar", "parquet":
        paths = write(root / suffix, suffix)
        for copy, path in itertools.product(range(9), paths):
            os.link(path, f"{path}.{copy}.{suffix}")
        for files in paths, root / suffix:
            grown = run_alone(growth_in_an_epoch, files, root / "cache")
            count = SHARDS * EACH * (1 if files is paths else 10)
            print(f"  {suffix}, {count:7,} samples: {grown / 1e6:.0f} MB", flush=True)


def shuffle(root):
    shards, each, batch, classes = 512, 64, 768, 1000
    paths, total = write(root / "sorted", "tar", shards, each, size=1), shards * each
    steps = 20
    orders = {
        "a global permutation": torch.randperm(total)[: steps * batch].tolist(),
        "tk": itertools.chain(*ours(paths, root / "cache", batch).steps(steps)),
        "webdataset, buffer of 1,000": numbers(
            itertools.islice(by_webdataset(paths), 2000, 2000 + steps * batch)
        ),
    }
    print(f"\nClasses in a batch of {batch}, from {shards} shards sorted into {classes:,} classes")
    for name, order in orders.items():
        labels = np.array(list(order)).reshape(steps, batch) * classes // total
        print(f"  {name:52}{np.mean([len(np.unique(row)) for row in labels]):6.0f}")


PARTS = {part.__name__: part for part in (epoch, resume, fetches, latency, memory, shuffle)}

if __name__ == "__main__":
    describe_machine()
    logging.getLogger("datasets").setLevel(logging.ERROR)
    pyarrow.set_cpu_count(1)
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder))
