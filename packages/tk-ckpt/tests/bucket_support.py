"""What the tests of object storage share. They reach the bucket with an ordinary client."""

import json
import os

import pytest
import torch
from ckpt_support import restore

from object_store import client
from tk_ckpt import Checkpointer, list_checkpoints
from tk_ckpt._common import s3_retries
from tk_ckpt._storage.s3 import upload

MIB = 1 << 20


def split(url):
    bucket, _, key = str(url).removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


_clients = {}


def s3():
    key = os.getpid(), os.environ["AWS_ENDPOINT_URL"]
    if key not in _clients:
        _clients[key] = client()
    return _clients[key]


def keys(url):
    """Return all keys below a URL, relative to it."""
    bucket, prefix = split(f"{url}/").values()
    pages = s3().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return [item["Key"][len(prefix) :] for page in pages for item in page.get("Contents", ())]


def get(url):
    return s3().get_object(**split(url))["Body"].read()


def put(url, data):
    s3().put_object(**split(url), Body=data)


def download(url, folder):
    for key in keys(url):
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(get(f"{url}/{key}"))


def upload_folder(folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            put(f"{url}/{path.relative_to(folder)}", path.read_bytes())


def steps(place):
    return [checkpoint.step for checkpoint in list_checkpoints(place)]


def leftovers(url):
    """Return the keys that belong to no checkpoint in the head."""
    head = json.loads(get(f"{url}/head.json"))
    kept = {*head["checkpoints"], *(folder for group in head["superseded"] for folder in group)}
    stray = [key for key in keys(url) if key.rpartition("/")[0] not in kept]
    return [key for key in stray if key not in ("head.json", "fingerprints.json")] + [
        key for key in keys(url) if key.endswith(".uploading")
    ]


def unfinished_uploads(proxy):
    """MinIO lists uploads only by their exact key, so ask for each that the proxy has seen."""
    paths = {r.path for r in proxy.requests if r.method == "POST" and "uploads" in r.query}
    places = [split(path.lstrip("/")) for path in paths]
    replies = [s3().list_multipart_uploads(Bucket=p["Bucket"], Prefix=p["Key"]) for p in places]
    return [item["Key"] for reply in replies for item in reply.get("Uploads", ())]


def pattern(step, size):
    """Bytes that tell the step, and that differ along the tensor."""
    return torch.arange(size // 4, dtype=torch.int32) * 7 + step


def save_steps(place, *numbers, size=400, **options):
    state = {}
    with Checkpointer(place, state, **options) as checkpoints:
        for step in numbers:
            state["x"] = pattern(step, size)
            checkpoints.save(step)


def restored_step(place, *args, size=400, **options):
    state = {"x": torch.zeros(size // 4, dtype=torch.int32)}
    step = restore(place, state, *args, **options)
    assert not step or torch.equal(state["x"], pattern(step, size))
    return step


def shrink(patch=setattr):
    """Make parts as small as S3 allows, and pauses short."""
    patch(upload, "_SMALLEST_PART", 5 * MIB)
    patch(s3_retries, "_FIRST_PAUSE", 0.002)
    patch(s3_retries, "_LONGEST_PAUSE", 0.05)
    patch(s3_retries, "_last_notice", -1e9)


@pytest.fixture
def url(bucket, monkeypatch, tmp_path):
    """A run's URL. Nothing may appear in the working folder, such as one named `s3:`."""
    shrink(monkeypatch.setattr)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    yield f"s3://{bucket}/runs/é 1+%20&"
    assert not list(here.iterdir())
