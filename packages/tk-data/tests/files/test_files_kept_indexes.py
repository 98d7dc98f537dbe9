"""`Files(indexes=)` against a real MinIO. Each new cache stands for a new machine."""

import itertools
import pickle

import pytest
import torch.distributed as dist
from shards import ids, write_shards

from object_store import client
from ranks import run_ranks
from tk_data import Files
from tk_data._common import s3_retries

pytest.importorskip("boto3")


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(s3_retries, "_FIRST_PAUSE", 0.0001)


class Job:
    def __init__(self, folder, bucket, proxy):
        self.folder, self.bucket, self.proxy = folder, bucket, proxy
        self.machines = itertools.count()

    def upload(self, suffix, counts):
        for path in write_shards(self.folder / "d", suffix, counts):
            client().put_object(Bucket=self.bucket, Key=f"d/{path.name}", Body=path.read_bytes())

    def start(self, **options):
        """Return the dataset, and how many files it has read to be built."""
        self.proxy.requests.clear()
        cache = self.folder / f"cache-{next(self.machines)}"
        defaults = {"cache": cache, "indexes": f"s3://{self.bucket}/d/indexes/"}
        dataset = Files(f"s3://{self.bucket}/d", **defaults | options)
        return dataset, len(self.shards_read())

    def shards_read(self):
        paths = {request.path for request in self.proxy.requests if request.method == "GET"}
        return {path for path in paths if "/d/" in path and "/indexes/" not in path}

    def kept(self):
        listing = client().list_objects_v2(Bucket=self.bucket, Prefix="d/indexes/")
        return [item["Key"] for item in listing.get("Contents", ())]


@pytest.fixture
def job(tmp_path, bucket, proxy):
    return Job(tmp_path, bucket, proxy)


@pytest.mark.parametrize("suffix", ["tar", "jsonl.gz", "parquet"])
def test_a_new_machine_reads_only_the_files_that_have_changed(job, caplog, suffix):
    job.upload(suffix, [30, 20, 10])
    assert job.start()[1] == 3
    dataset, read = job.start()
    assert (read, ids(pickle.loads(pickle.dumps(dataset)))) == (0, list(range(60)))
    job.upload(suffix, [30, 20, 11])
    dataset, read = job.start()
    assert ids(dataset) == list(range(61))
    assert read == 1
    assert not caplog.messages


def test_indexes_that_were_cached_without_the_option_reach_the_bucket(job, tmp_path):
    job.upload("tar", [5, 6])
    job.start(cache=tmp_path / "cache", indexes=None)
    job.start(cache=tmp_path / "cache")
    assert job.start()[1] == 0


def test_a_damaged_index_is_made_again(job):
    job.upload("tar", [5, 6, 7])
    job.start()
    first, second, _ = job.kept()
    client().put_object(Bucket=job.bucket, Key=first, Body=b"")
    client().copy_object(Bucket=job.bucket, Key=second, CopySource=f"{job.bucket}/{job.kept()[2]}")
    dataset, read = job.start()
    assert (read, ids(dataset)) == (2, list(range(18)))
    assert job.start()[1] == 0


@pytest.mark.parametrize("fault", [403, 503, "cut", "flip reply"])
def test_a_prefix_that_fails_costs_only_time_and_is_told_once(job, caplog, fault):
    job.upload("tar", [5, 6, 7])
    job.start()
    job.proxy.fault = lambda request: fault if "/indexes/" in request.path else None
    dataset, read = job.start()
    assert (read, ids(dataset)) == (3, list(range(18)))
    assert caplog.text.count("Cannot keep indexes") == (fault != "flip reply")


def test_the_right_to_read_is_enough_for_the_indexes_that_are_there(job, caplog):
    job.upload("tar", [5, 6, 7])
    job.start()
    job.upload("tar", [4])
    job.proxy.fault = lambda request: 403 if request.method == "PUT" else None
    assert job.start()[1] == 1
    assert "Cannot keep indexes" in caplog.text


def length(bucket, root):
    cache = root / f"node-{dist.get_rank()}"
    dataset = Files(f"s3://{bucket}/d", cache=cache, indexes=f"s3://{bucket}/d/indexes")
    dist.barrier()  # Rank 0 holds the store, through which the others get its indexes.
    return len(dataset)


def test_ranks_share_the_requests(job, tmp_path):
    job.upload("tar", [3] * 9)
    job.start()
    job.proxy.requests.clear()
    assert run_ranks(length, 3, job.bucket, tmp_path) == [27] * 3
    assert not job.shards_read()
    assert sum("/indexes/" in request.path for request in job.proxy.requests) == 9


def test_a_folder_is_refused_with_the_way_to_use_one(tmp_path):
    with pytest.raises(ValueError, match=r"s3:// URL, not .*cache="):
        Files(write_shards(tmp_path, "tar", [1]), indexes=tmp_path)
