"""Files in a real MinIO behind a proxy that misbehaves, and in stand-ins for other services."""

import itertools
import multiprocessing
import os
import random
import shutil
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from shards import checked_id, ids, shard_bytes, write_shards

import clouds
from clouds import roles  # noqa: F401
from object_store import certificate, client, tls_proxy  # noqa: F401
from ranks import run_alone, run_ranks
from tk_data import Files, Loader, Tokens
from tk_data._common import s3_retries
from tk_data._datasets.files import dataset as files_dataset
from tk_data._order import blocks
from tk_data._storage import s3

# ruff: noqa: F811
pytest.importorskip("boto3")
SUFFIXES = ["tar", "jsonl.gz", "parquet"]
TOKENS = (np.arange(3_000_000) % 50_000).astype("uint16")


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(s3_retries, "_FIRST_PAUSE", 0.0001)


def upload(bucket, paths, store=None):
    store = store or client()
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
    # Data within the budget is permuted in full, so each node would fetch all of it.
    files_dataset.BUDGET, blocks._LONGEST_WINDOW = 2**25, 1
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
    monkeypatch.setattr(s3.S3, "silence", 0.5)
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
        (403, PermissionError, "Cannot read s3://.*00.jsonl.*s3:GetObject", 1),
        ((404, "NoSuchKey"), FileNotFoundError, "s3://.*00.jsonl has been deleted", 1),
        ("flip reply", ValueError, r"00.jsonl has changed or become corrupt since", 3),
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


def upload_shards(store, bucket, folder, suffix="jsonl", counts=(2,) * 6):
    return upload(bucket, write_shards(folder / "d", suffix, list(counts)), store)


class Noisy(Tokens):
    def __getitem__(self, index):
        return super().__getitem__(index).tolist(), random.random()


def epochs(path, workers):
    dataset = Noisy(path, 100, dtype="uint16")
    loader = Loader(dataset, 2, shuffle=True, seed=0, num_workers=workers, collate_fn=list)
    while True:
        yield list(loader)


@pytest.fixture
def token_files(roles, bucket, tmp_path):
    TOKENS[:801].tofile(path := tmp_path / "a.bin")
    roles.direct.put_object(Bucket=bucket, Key="a.bin", Body=path.read_bytes())
    return path, f"s3://{bucket}/a.bin"


@pytest.mark.parametrize("workers", [0, 3])
def test_a_role_changes_no_draw_and_is_fetched_once_for_all_workers(roles, token_files, workers):
    local, remote = epochs(token_files[0], 0), epochs(token_files[1], workers)
    before, counts = random.getstate(), []
    for epoch in range(4):
        if epoch % 2 == 0:
            roles.revoke()
            faults = iter([(400, "Throttling"), 503, "reset"])
            roles.fault = lambda request, faults=faults: next(faults, None)
        assert next(remote) == next(local)
        counts.append(len(roles.issued))
    assert (counts, random.getstate() == before) == ([1, 1, 2, 2], True)


def spawned_epoch(environment, url):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("spawn", force=True)
    loader = Loader(Tokens(url, 100, dtype="uint16"), 2, num_workers=1)
    return torch.cat(list(loader))[:, 0].tolist()


@pytest.mark.parametrize("roles", ["web identity"], indirect=True)
def test_a_spawned_worker_is_handed_the_credentials(roles, token_files):
    assert run_alone(spawned_epoch, dict(os.environ), token_files[1]) == list(range(0, 800, 100))
    assert len(roles.issued) == 1


def test_a_public_bucket_needs_no_keys_and_gets_no_index(tmp_path, bucket, proxy, monkeypatch):
    url = upload_shards(client(), bucket, tmp_path)
    with monkeypatch.context() as patch:
        clouds.forget_keys(patch)
        with pytest.raises(PermissionError, match="finds no credentials"):
            Files(url)
    clouds.make_public(bucket, "PutObject")
    clouds.forget_keys(monkeypatch)
    proxy.requests.clear()
    assert ids(Files(url, indexes=f"s3://{bucket}/indexes")) == list(range(12))
    assert {(r.method, r.headers["Authorization"]) for r in proxy.requests} == {("GET", None)}


def test_ranges_from_ceph(tmp_path, minio, bucket, tls_proxy):
    url = upload_shards(client(minio), bucket, tmp_path, "parquet", [30, 20])
    clouds.imitate_ceph(tls_proxy)
    assert ids(Files(url)) == list(range(50))
    assert any("Range" in r.headers and r.received > 1 for r in tls_proxy.requests)


def test_indexes_on_google_cloud_storage(tmp_path, minio, bucket, tls_proxy, caplog):
    url = upload_shards(client(minio), bucket, tmp_path)
    clouds.imitate_google(tls_proxy)
    for machine in "ab":
        tls_proxy.requests.clear()
        assert len(Files(url, cache=tmp_path / machine, indexes=f"s3://{bucket}/indexes")) == 12
    assert ([r for r in tls_proxy.requests if r.path.endswith(".jsonl")], caplog.text) == ([], "")


def test_globs_and_ranges_of_names_on_s3_express(tmp_path, bucket, tls_proxy):
    name = clouds.imitate_express(tls_proxy, bucket)
    url = upload_shards(tls_proxy.direct, name, tmp_path)
    assert ids(Files(f"{url}/0[12].jsonl")) == [2, 3, 4, 5]
    assert ids(Files(url + "/{00..04}.jsonl")) == list(range(10))
    assert ids(Files(f"{url}*/*")) == ids(Files(url)) == list(range(12))


def turn_to(site, folder, certificate):
    """Lead a new process to the stand-in for the hub. Libraries read their settings on import."""
    os.environ.update(HF_ENDPOINT=site, HF_HUB_OFFLINE="0", HF_TOKEN="", HF_HOME=str(folder))
    os.environ.update(SSL_CERT_FILE=str(certificate), REQUESTS_CA_BUNDLE=str(certificate))
    os.environ.update(NO_PROXY="*")
    for name in list(sys.modules):
        if name.startswith(("huggingface_hub", "aiohttp")):
            del sys.modules[name]
    from huggingface_hub import constants

    assert site == constants.ENDPOINT


def first_tokens(url, *place):
    """Read in this process, in workers, and here again."""
    turn_to(*place)
    dataset, before = Tokens(url, 1000, dtype="uint16"), random.getstate()
    few = torch.utils.data.Subset(dataset, range(0, 2999, 50))
    loaders = [Loader(few, 6, num_workers=workers) for workers in (0, 2, 2, 0)]
    found = [torch.cat(list(loader))[:, 7].tolist() for loader in loaders]
    return found, random.getstate() == before


@pytest.mark.parametrize("url", ["hf://datasets/a/b/*.bin", "{}/a.bin"])
def test_the_hub_and_https_fetch_what_is_used_with_few_look_ups(tmp_path, certificate, url):
    pytest.importorskip("huggingface_hub")
    for commit, tokens in [("0", TOKENS), ("1", TOKENS[::-1])]:
        (tmp_path / commit).mkdir()
        tokens.tofile(tmp_path / commit / "a.bin")
    with clouds.Site(tmp_path, certificate) as site:

        def fault(request):
            if len(site.requests) == 40 and url.startswith("hf"):
                site.commit = "1" * 40  # Someone pushes.
            return {1: 503, 2: 429, 30: 502}.get(len(site.requests))

        site.fault = fault
        place = site.endpoint, tmp_path, certificate
        found = run_alone(first_tokens, url.format(site.endpoint), *place)
    assert found == ([TOKENS[7::50_000].tolist()] * 4, True)
    # A token file of under 32 MiB is read once for its checksum.
    assert sum(r.received for r in site.requests) - TOKENS.nbytes <= 1.1 * 4 * 60 * 2002
    assert sum(request.path.startswith("/api/") for request in site.requests) <= 2 + 4


def two_epochs(url, *place):
    turn_to(*place)
    batches, found = loader(url, cache := place[1] / "cache", num_workers=2), []
    for _ in range(2):
        shutil.rmtree(cache / "blocks")
        found.append(sorted(number for batch in batches for number in batch))
    return found


@pytest.mark.parametrize("name", ["", "@main/{00..11}.parquet", "/data/*/*.jsonl"])
def test_many_files_on_the_hub_take_few_look_ups(tmp_path, certificate, name):
    pytest.importorskip("huggingface_hub")
    paths = write_shards(tmp_path / "0", name.rpartition(".")[2] or "jsonl", [20] * 12, size=4000)
    size = sum(path.stat().st_size for path in paths)
    for path in paths if "*" in name else ():
        os.renames(path, tmp_path / "0/data" / path.stem / path.name)
    with clouds.Site(tmp_path, certificate) as site:
        place = site.endpoint, tmp_path, certificate
        assert run_alone(two_epochs, f"hf://datasets/a/b{name}", *place) == [list(range(240))] * 2
    assert sum(r.received for r in site.requests) <= 2 * 3 * size  # To index, and for each epoch.
    assert sum(request.path.startswith("/api/") for request in site.requests) <= 5
