"""Files in a real MinIO, behind a proxy that counts and misbehaves."""

import itertools
import shutil
import threading
import time

import pytest
import torch.distributed as dist
from shards import checked_id, ids, shard_bytes, write_shards

from object_store import client
from ranks import run_ranks
from tk_data import Files, Loader
from tk_data._storage import retries, s3

pytest.importorskip("boto3")
SUFFIXES = ["tar", "jsonl.gz", "parquet"]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.0001)


def upload(bucket, paths):
    store = client()
    for path in paths:
        store.put_object(Bucket=bucket, Key=f"d/{path.name}", Body=path.read_bytes())
    return f"s3://{bucket}/d"


def loader(paths, cache=None, size=12, **options):
    dataset = Files(paths, transform=checked_id, cache=cache)
    return Loader(dataset, size, shuffle=True, seed=0, collate_fn=list, **options)


def is_read(request):
    return request.method == "GET" and "list-type" not in request.query


def fetched(proxy):
    total = sum(request.received for request in proxy.requests if is_read(request))
    proxy.requests.clear()
    return total


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_run_moves_from_a_bucket_to_a_disk(tmp_path, bucket, proxy, suffix):
    paths = write_shards(tmp_path / "d", suffix, [100, 0, 80], size=900)
    first = loader(upload(bucket, paths), num_workers=2)
    seen = list(first.steps(6))
    # Indexing leaves the blocks in the cache. It fetches a Parquet footer twice.
    assert fetched(proxy) <= 1.06 * sum(path.stat().st_size for path in paths)
    second = loader(tmp_path / "d")
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == list(loader(paths))


def epoch_with_an_empty_cache(url, root):
    batches = loader(url, cache := root / f"cache-{dist.get_rank()}", 96, num_workers=2)
    shutil.rmtree(cache / "blocks", ignore_errors=True)
    return [number for batch in batches for number in batch]


def test_three_nodes_fetch_each_byte_about_once_to_index_and_once_an_epoch(tmp_path, bucket, proxy):
    paths = write_shards(tmp_path / "d", "tar", [96] * 12, size=900)
    shares = run_ranks(epoch_with_an_empty_cache, 3, upload(bucket, paths), tmp_path)
    assert sorted(itertools.chain(*shares)) == list(range(1152))
    size = sum(path.stat().st_size for path in paths)
    reads = [request for request in proxy.requests if is_read(request)]
    assert sum(r.received for r in reads if "Range" not in r.headers) == size
    assert 0.9 * size < sum(r.received for r in reads if "Range" in r.headers) <= 1.2 * size


def test_only_the_chosen_columns_are_fetched(tmp_path, bucket, proxy):
    (path,) = write_shards(tmp_path, "parquet", [100], size=2000)
    assert list(Files(upload(bucket, [path]), columns=["id"])) == [{"id": n} for n in range(100)]
    assert fetched(proxy) < path.stat().st_size / 8


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_broken_replies_are_retried(tmp_path, bucket, proxy, suffix):
    paths = write_shards(tmp_path / "d", suffix, [100, 80], size=900)
    url = upload(bucket, paths)
    faults = itertools.cycle([503, "reset", None, "cut", 500, None, 408, None])
    proxy.fault = lambda request: next(faults)
    Files(url, cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache" / "blocks")
    dataset = Files(url, cache=tmp_path / "cache")
    faults = itertools.cycle(["flip reply", 429, None, "cut", None, None])
    assert ids(dataset) == list(range(180))


@pytest.mark.parametrize("suffix", ["jsonl", "tar", "parquet"])
def test_a_byte_that_flips_during_indexing_is_not_kept(tmp_path, bucket, proxy, suffix):
    url, faults = upload(bucket, write_shards(tmp_path, suffix, [1], 20_000)), iter(["flip reply"])

    def fault(request):
        return next(faults, None) if is_read(request) and "Range" not in request.headers else None

    proxy.fault = fault
    assert ids(Files(url)) == [0]


def test_a_reply_that_stalls_is_retried(tmp_path, bucket, proxy, monkeypatch):
    url, retried = upload(bucket, write_shards(tmp_path, "jsonl", [3])), threading.Event()
    monkeypatch.setattr(s3, "_TIMEOUT_SECONDS", 0.5)
    s3._make_client.cache_clear()
    stalled = []

    def fault(request):
        if is_read(request):
            stalled.append(request)
            retried.set() if len(stalled) > 1 else retried.wait(60)

    proxy.fault = fault
    assert ids(Files(url)) == [0, 1, 2]
    assert retried.is_set()


@pytest.mark.parametrize(
    ("fault", "error", "message", "tries"),
    [
        (503, OSError, r"read bytes 0 to \d+ of s3://.*00.jsonl in 10 tries.*InjectedFault", 10),
        (403, PermissionError, "Cannot access s3://.*00.jsonl", 1),
        (404, FileNotFoundError, "Cannot access s3://.*00.jsonl", 1),
        ("flip reply", ValueError, r"00.jsonl has changed or become corrupt .* bytes 0 to", 3),
    ],
)
def test_a_lasting_fault_is_named(tmp_path, bucket, proxy, fault, error, message, tries):
    url = upload(bucket, write_shards(tmp_path, "jsonl", [3]))
    batches = loader(url, tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache" / "blocks")
    proxy.requests.clear()
    proxy.fault = lambda request: fault
    with pytest.raises(error, match=message):
        batches.dataset[0]
    assert len(proxy.requests) == tries
    with pytest.raises(error, match=message):
        list(batches)
    proxy.fault = lambda request: None
    assert sorted(next(iter(batches))) == [0, 1, 2]


def test_an_object_that_is_replaced(tmp_path, bucket):
    (path,) = write_shards(tmp_path, "jsonl", [2])
    before = loader(upload(bucket, [path]), tmp_path / "cache")
    path.write_bytes(shard_bytes("jsonl", [1, 0]))
    after = loader(upload(bucket, [path]), tmp_path / "cache")
    with pytest.raises(ValueError, match="contents of s3://.*00.jsonl differ"):
        after.load_state_dict(before.state_dict())
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(ValueError, match="s3://.*00.jsonl has changed"):
        list(before)


def test_a_bucket_that_may_not_be_listed(tmp_path, bucket, proxy):
    url = upload(bucket, write_shards(tmp_path, "jsonl", [1] * 6))
    proxy.fault = lambda request: 403 if "list-type" in request.query else None
    assert ids(Files(url + "/{00..05}.jsonl")) == list(range(6))


def test_blocks_are_fetched_before_they_are_needed(tmp_path, bucket, proxy):
    url = upload(bucket, write_shards(tmp_path, "jsonl", [12] * 8))
    batches = Loader(Files(url, transform=checked_id, cache=tmp_path / "cache"), 12)
    shutil.rmtree(tmp_path / "cache" / "blocks")
    remaining = iter(batches)
    assert next(remaining).tolist() == list(range(12))
    deadline = time.monotonic() + 120
    while any(thread.name == "tk-files-fetch" for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    proxy.fault = lambda request: 403
    assert [number for batch in remaining for number in batch.tolist()] == list(range(12, 96))
