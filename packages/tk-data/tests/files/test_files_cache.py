"""Whatever happens to the cache costs time and never correctness."""

import contextlib
import copy
import errno
import fcntl
import gc
import os
import pickle
import random
import resource
import shutil
import signal

import pytest
import torch.distributed as dist
from shards import checked_id, flip, ids, shard_bytes, write_shards

from ranks import outcomes, run_alone, run_ranks
from tk_data import Files, Loader
from tk_data._datasets.files import catalog, rows
from tk_data._storage import cache, sharing

SUFFIXES = ["tar", "jsonl.gz", "parquet"]


def epoch(paths, folder, **options):
    dataset = Files(paths, transform=checked_id, cache=folder)
    return Loader(dataset, 16, shuffle=True, seed=0, collate_fn=list, **options)


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_of(folder):
    total = 0
    for path in entries(folder):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def spoil(path, rng):
    size, way = path.stat().st_size, rng.randrange(5)
    if way == 0:
        path.unlink()
    elif way == 1:
        os.truncate(path, rng.randrange(size + 1))
    elif way == 2:
        path.write_bytes(bytes(size))  # What a power cut leaves.
    elif way == 3:
        path.rename(path.with_suffix(".partial"))
    elif size:
        flip(path, rng.randrange(size))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cache_that_is_spoiled_between_and_during_runs(tmp_path, suffix):
    paths, folder = write_shards(tmp_path, suffix, [90, 60, 10], size=900), tmp_path / "cache"
    expected, rng = list(epoch(paths, folder)), random.Random(0)
    assert sorted(i for batch in expected for i in batch) == list(range(160))
    for _ in range(4):
        for path in entries(folder):
            spoil(path, rng)
        seen = []
        for batch in epoch(paths, folder):
            seen.append(batch)
            with contextlib.suppress(OSError, IndexError):  # It races with reading ahead.
                spoil(rng.choice(entries(folder)), rng)
            if len(seen) == 8:
                shutil.rmtree(folder / "blocks", ignore_errors=True)
        assert seen == expected


def test_entries_under_each_others_names(tmp_path):
    paths, folder = write_shards(tmp_path, "jsonl.gz", [5, 5]), tmp_path / "cache"
    Files(paths, cache=folder)
    for part in "indexes", "blocks":
        a, b = entries(folder / part)
        a.rename(folder / "x"), b.rename(a), (folder / "x").rename(b)
        assert ids(Files(paths, cache=folder)) == list(range(10))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fault", ["no folder", "disk full", "no locks"])
def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch, caplog, suffix, fault):
    paths, folder = write_shards(tmp_path, suffix, [90, 60], size=900), tmp_path / "cache"
    expected = list(epoch(paths, tmp_path / "sound"))
    assert not caplog.text
    write = os.write

    def write_only_at_the_start(file, data):
        return fail(errno.ENOSPC) if os.lseek(file, 0, os.SEEK_CUR) else write(file, data)

    def fail(number):
        raise OSError(number, os.strerror(number))

    if fault == "no folder":  # Permissions would not stop root.
        folder.touch()
    elif fault == "disk full":  # In the middle of a block.
        monkeypatch.setattr("tk_data._datasets.files.records.CHUNK", 5000)
        monkeypatch.setattr(os, "write", write_only_at_the_start)
    else:
        monkeypatch.setattr(fcntl, "flock", lambda *_: fail(errno.ENOSYS))
    assert list(epoch(paths, folder)) == expected
    told = fault == "no folder" or (fault == "disk full" and suffix != "tar")
    assert caplog.text.count(f"Cannot write to the data cache in {folder}") == told
    assert not list(folder.rglob("*.partial"))


def test_the_cache_keeps_to_its_limit_with_workers_and_spares_other_files(tmp_path, monkeypatch):
    monkeypatch.setenv("TK_DATA_CACHE_GB", "0.0003")
    paths, folder = write_shards(tmp_path, "jsonl.gz", [20] * 60, size=1000), tmp_path / "cache"
    (folder / "blocks").mkdir(parents=True)
    (folder / "blocks" / "mine.txt").touch()
    (abandoned := folder / "blocks" / f"{'0' * 32}.partial").write_bytes(bytes(50_000))
    seen, sizes = [], []
    for batch in epoch(paths, folder, num_workers=2):
        seen += batch
        sizes.append(size_of(folder))
    assert sorted(seen) == list(range(1200))
    assert 200_000 < size_of(folder) <= 300_000
    # A listing is not atomic, so it may count an entry and its successor, for each worker.
    assert max(sizes) <= 300_000 + 4 * 21_000
    assert (folder / "blocks" / "mine.txt").exists()
    assert not abandoned.exists()


def test_the_cache_is_for_its_owner_alone(tmp_path):
    paths, new, old = write_shards(tmp_path, "jsonl.gz", [5]), tmp_path / "new", tmp_path / "old"
    umask = os.umask(0)
    try:
        (old / "blocks").mkdir(parents=True)  # As release 0.2.0 left it.
        Files(paths, cache=new), Files(paths, cache=old)
    finally:
        os.umask(umask)
    assert len(entries(new)) == len(entries(old)) == 2
    assert not any(path.stat().st_mode & 0o077 for path in [new, *new.rglob("*"), *old.rglob("*")])


def test_a_bad_limit_or_folder_is_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="cache must be the path of a local folder"):
        Files(tmp_path, cache="s3://bucket/cache")
    monkeypatch.setenv("TK_DATA_CACHE_GB", "50GB")
    with pytest.raises(ValueError, match="TK_DATA_CACHE_GB must be a number.* '50GB'"):
        Files(tmp_path)


def test_a_suspended_writer_is_not_waited_for(tmp_path, monkeypatch):
    paths, folder = write_shards(tmp_path, "jsonl.gz", [5]), tmp_path / "cache"
    Files(paths, cache=folder)
    monkeypatch.setattr(cache, "_STALLED_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        for path in entries(folder):
            held = stack.enter_context(path.rename(path.with_suffix(".partial")).open("r+b"))
            fcntl.flock(held, fcntl.LOCK_EX)
        assert ids(Files(paths, cache=folder)) == list(range(5))


def test_a_file_that_is_replaced_with_its_size_and_time_kept(tmp_path):
    (path,) = write_shards(tmp_path, "jsonl", [2])
    assert ids(Files(path)) == [0, 1]
    before = path.stat()
    path.write_bytes(shard_bytes("jsonl", [1, 0]))
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The clock is coarse.
        path.touch()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(Files(path)) == [1, 0]


def test_copies_read_the_same(tmp_path):
    dataset = Files(write_shards(tmp_path, "jsonl.gz", [3, 4]))
    assert ids(dataset) == ids(copy.deepcopy(dataset)) == ids(pickle.loads(pickle.dumps(dataset)))


def read_with_few_descriptors(paths):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    return ids(Files(paths))


def test_more_blocks_than_a_process_may_have_open(tmp_path):
    paths = write_shards(tmp_path, "jsonl", [1] * 100)
    assert run_alone(read_with_few_descriptors, paths) == list(range(100))


def test_finished_blocks_are_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_ROUND_READS", 20)
    dataset = Files(write_shards(tmp_path, "jsonl.gz", [10] * 30))
    assert ids(dataset) == list(range(300))
    still_open = {*dataset._rows.current, *dataset._rows.previous}
    assert {28, 29} <= still_open <= {25, 26, 27, 28, 29}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_unpacking_leaves_nothing_for_the_garbage_collector(tmp_path, suffix):
    """Training scripts often turn it off."""
    paths, folder = write_shards(tmp_path, suffix, [2] * 4), tmp_path / "cache"
    ids(Files(paths, cache=folder))  # For the imports.
    dataset = Files(paths, cache=folder)
    shutil.rmtree(folder)
    gc.collect()
    gc.disable()
    try:
        assert ids(dataset) == list(range(8))
        assert gc.collect() == 0
    finally:
        gc.enable()


@contextlib.contextmanager
def recording(before=lambda indexed: None):
    """Give the list of the files that get indexed."""
    indexed, index = [], catalog.Catalog._index

    def recorded(self, file, tick):
        before(indexed)
        indexed.append(os.path.basename(file.url))  # noqa: PTH119
        return index(self, file, tick)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalog.Catalog, "_index", recorded)
        yield indexed


def die_at_the_third_file(paths):
    with recording(lambda indexed: len(indexed) == 2 and os.kill(os.getpid(), signal.SIGKILL)):
        Files(paths)


def test_a_kill_loses_one_files_indexing_and_progress_is_shown(tmp_path, monkeypatch, capsys):
    paths = write_shards(tmp_path, "tar", [2] * 4)
    assert outcomes(die_at_the_third_file, 1, paths, backend=None)[0].exit_code == -signal.SIGKILL
    monkeypatch.setattr(sharing, "_FIRST_PROGRESS_SECONDS", 0)
    with recording() as indexed:
        assert ids(Files(paths)) == list(range(8))
        [first] = capsys.readouterr().err.splitlines()
        Files(paths)
    assert indexed == ["02.tar", "03.tar"]
    assert first.startswith("Indexed 2 of 4 files in")
    assert first.endswith(f"at 100% of {paths[2]}")
    assert not capsys.readouterr().err


def index_on_ranks(root):
    rank, results = dist.get_rank(), {}
    own = root / f"cache-{rank}"

    def case(name, folder, before=lambda indexed: None):
        dist.barrier()
        with recording(before) as indexed:
            try:
                results[name] = indexed, ids(Files(root / name, cache=folder))
            except ValueError as error:
                results[name] = indexed, str(error)

    def meet(indexed):  # So that no rank does all the work before another has begun.
        return indexed or dist.barrier()

    case("apart", own, meet)
    case("together", root / "cache", meet)
    case("bad", own)
    if rank == 1:  # Not a collective.
        results["alone"] = ids(Files(root / "alone", cache=own))
    if rank == 0:
        Files(root / "cached on one", cache=own)
    case("cached on one", own)
    return results


def test_ranks_share_the_indexing(tmp_path):
    for name in "apart", "together", "bad", "alone", "cached on one":
        write_shards(tmp_path / name, "jsonl", [2] * 9)
    (tmp_path / "bad" / "04.jsonl").write_text("{}\nno\n")
    Files(tmp_path / "cached on one", cache=tmp_path / "cache-0")  # As in an earlier attempt.
    results = run_ranks(index_on_ranks, 3, tmp_path)
    assert all(result["cached on one"] == ([], list(range(18))) for result in results)
    for name in "apart", "together":
        assert sorted(n for r in results for n in r[name][0]) == [f"0{n}.jsonl" for n in range(9)]
        assert all(result[name][1] == list(range(18)) for result in results)
    assert all(result[name][0] for result in results for name in ("apart", "together"))
    assert all("Line 2 of" in result["bad"][1] for result in results)
    assert results[1]["alone"] == list(range(18))
    with recording() as indexed:  # Each rank has cached what the others found.
        Files(tmp_path / "apart", cache=tmp_path / "cache-2")
    assert not indexed
