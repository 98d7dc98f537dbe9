"""tk's Files beside webdataset, streaming datasets and a floor, on generated shards.

Parts: epoch, resume, fetches, latency, memory, shuffle, scale, budget. All run by default;
`fetches`, `latency` and `budget` need `minio` on PATH.
"""

import contextlib
import gzip
import io
import itertools
import json
import logging
import os
import resource
import shutil
import statistics
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import torch.distributed as dist
from harness import describe_machine, duration, report

import object_store
from ranks import run_alone, run_ranks
from tk_data import Files, Loader, Mix, Tokens
from tk_data._datasets.files import dataset as files_module
from tk_data._order import blocks as blocks_module
from tk_data._order.blocks import BUDGET, Blocks, Laned
from tk_data._storage.local import Local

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
        elif suffix.startswith("jsonl"):
            lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
            path.write_bytes(gzip.compress(lines, 1) if suffix.endswith("gz") else lines)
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
        state, expected = loader.state_dict(), next(loader.steps())

        def first_batch(_):
            resumed = ours(paths, cache)
            resumed.load_state_dict(state)
            assert next(resumed.steps()) == expected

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
    # So that these few small blocks get the 32 lanes that terabytes of plain files do.
    files_module.BUDGET, blocks_module._LONGEST_WINDOW = 2**27, 4
    cache = root / ("node" if shared else f"node-{dist.get_rank()}")
    return sum(map(len, ours(url, cache, num_workers=2)))


def fetches(root):
    print("\nBytes fetched from MinIO for each byte of data: 3 ranks with 2 workers each")
    for suffix in "tar", "parquet":
        paths = write(root / suffix, suffix, 200, SHARDS * EACH // 200)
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

    logging.getLogger("tk.data").setLevel(logging.ERROR)  # The files are copies.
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


def classes_in_micro_batches(labels):
    labels = np.asarray(labels)
    return np.mean([len(set(row)) for row in labels[: len(labels) // 32 * 32].reshape(-1, 32)])


def shuffle(root):
    print("\nClasses in a micro-batch of 32, from files of one class each, in batches of 256")
    table, total = {}, 40_000
    for count in 10, 100, 1000:
        each, paths = total // count, write(root / str(count), "tar", count, total // count, 1)
        orders = {
            "a full shuffle": torch.randperm(total),
            "webdataset, buffer of 1,000": numbers(by_webdataset(paths)),
            "tk, on these files": list(itertools.chain(*ours(paths, root / "cache", 256))),
        }
        # The order follows from the blocks' counts and sizes alone, so no terabytes are written.
        for name, blocks, size in [
            ("plain files of 1 GB", 125, 8e6),
            ("compressed files of 250 MB", 1, 250e6),
            ("compressed files of 1 GB", 1, 1e9),
        ]:
            sizes = np.full(count * blocks, int(size))
            chosen = Blocks(np.full(len(sizes), 1000), sizes).within(BUDGET)
            for label, layout in ("tk", chosen), ("release 0.2.0", chosen.as_released()):
                length = len(sizes) * 1000
                if layout.lanes:
                    order = Laned(layout, 256, 0, 0).at(0, min(length, total))[0]
                else:
                    order = next(iter(Loader(range(length), length, shuffle=True, seed=0))).numpy()
                orders[f"{label}, {name}"] = order // (1000 * blocks) * each
        for name, order in orders.items():
            table.setdefault(name, []).append(classes_in_micro_batches(np.asarray(order) // each))
    print(f"  {'Files':52}{10:8}{100:8}{1000:8}")
    for name, row in table.items():
        print(f"  {name:52}" + "".join(f"{value:8.1f}" for value in row))


def first_batch_and_epoch(make, whole):
    """Return the CPU time to the first batch and to the end, and the growth of peak memory."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    batches = iter(Loader(make(), BATCH, shuffle=True, seed=0))
    next(batches)
    first = time.process_time() - start
    samples = BATCH * (1 + sum(1 for _ in itertools.islice(batches, None if whole else 100)))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return first, time.process_time() - start, samples, grown / 1e3


def one_source(paths, cache, whole=True):
    return first_batch_and_epoch(lambda: Files(paths, cache=cache), whole)


def many_sources(paths, cache, whole=True):
    def make():
        return Mix({path: (Files(path, cache=cache), 1) for path in paths})

    return first_batch_and_epoch(make, whole)


def beside_read_table(path, cache):
    """Return the CPU time to the first batch, over that of `read_table`, with all imports done."""

    def first_batch(_):
        next(iter(Loader(Files(path, cache=cache), BATCH, shuffle=True, seed=0)))

    seconds = cpu_seconds(
        {
            "tk": (lambda: shutil.rmtree(cache, ignore_errors=True), first_batch),
            "pyarrow": (lambda: path, pyarrow.parquet.read_table),
        }
    )
    return seconds["tk"] / seconds["pyarrow"]


def scale(root):
    print("\nThe usual size and ten times that: CPU time, and growth of memory")
    print(f"  {'':52}{'first batch':>12}{'epoch':>12}{'a sample':>12}{'MB':>6}")

    def show(name, function, paths, cached=False, whole=True):
        if not cached:
            shutil.rmtree(root / "cache", ignore_errors=True)
        first, end, samples, grown = run_alone(function, paths, root / "cache", whole)
        times = duration(first), duration(end) * whole, duration((end - first) / samples)
        print(f"  {name:52}{times[0]:>12}{times[1]:>12}{times[2]:>12}{grown:6.0f}", flush=True)
        return first

    for count in 300, 3000:
        paths = write(root / f"files-{count}", "jsonl", count, 20, 200)
        for cached in False, True:
            state = ", cached" * cached
            one = show(f"one Files of {count:,} files{state}", one_source, paths, cached)
            mix = show(f"a Mix of {count:,} Files{state}", many_sources, paths, cached)
            print(f"    starts in {mix / one:.2f} of the time; the target is 1.5")
    for groups in 250, 2500:
        table = pyarrow.table({"id": range(20 * groups), "txt": ["text" * 25] * 20 * groups})
        pyarrow.parquet.write_table(table, path := root / f"{groups}.parquet", row_group_size=20)
        show(f"Parquet with {groups:,} row groups", one_source, path)
    for rows in 10**5, 10**6:
        table = pyarrow.table({"id": range(rows), "txt": [f"{n:0100}" for n in range(rows)]})
        pyarrow.parquet.write_table(table, path := root / f"{rows}.parquet")
        show(f"one row group of {rows:,} rows", one_source, path, whole=False)
        print(
            f"    {beside_read_table(path, root / 'cache'):.1f} times read_table; the target is 5"
        )
    for last in 99_998, 999_998:
        start = time.process_time()
        with contextlib.suppress(FileNotFoundError):
            Files(f"{root}/{{0..{last}}}.tar")
        name = f"the error for {last + 1:,} missing names"
        print(f"  {name:52}{duration(time.process_time() - start):>12}")


def past_the_cache(paths, cache):
    logging.getLogger("tk.data").setLevel(logging.ERROR)
    size, fetched, chunks = sum(Path(path).stat().st_size for path in paths), [], Local.chunks
    os.environ["TK_DATA_CACHE_GB"] = str(len(paths) * 100 * 2000 / 4 / 1e9)
    starts = range(0, len(paths), 4)
    mix = Mix({str(n): (Files(paths[n : n + 4], cache=cache), 1) for n in starts})
    Local.chunks = lambda self, file, *span: fetched.append(file.size) or chunks(self, file, *span)
    grown = first_batch_and_epoch(lambda: mix, True)[3]
    return sum(fetched) / size, grown


def threads_of_tokens(url, count):
    mix = Mix({str(n): (Tokens(f"{url}/{n}.npy", 64), 1) for n in range(count)})
    return max(threading.active_count() for _ in Loader(mix, BATCH, shuffle=True, seed=0).steps(3))


def budget(root):
    print("\nOne budget for a process")
    for count in 16, 160:
        paths = write(root / str(count), "jsonl.gz", 4 * count, 100)
        ratio, grown = run_alone(past_the_cache, paths, root / f"cache-{count}")
        print(f"  a Mix of {count} Files, 4 times the cache: fetches {ratio:.2f}, {grown:.0f} MB")
    for number in range(300):
        np.save(root / f"{number}.npy", np.arange(number, number + 9999, dtype="uint16"))
    with in_minio(root.glob("*.npy")) as (url, _):
        for count in 30, 300:
            threads = run_alone(threads_of_tokens, url, count)
            print(f"  a Mix of {count} Tokens in a bucket: {threads} threads in the process")


PARTS = {p.__name__: p for p in (epoch, resume, fetches, latency, memory, shuffle, scale, budget)}

if __name__ == "__main__":
    describe_machine()
    logging.getLogger("datasets").setLevel(logging.ERROR)
    pyarrow.set_cpu_count(1)
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            PARTS[name](Path(folder))
