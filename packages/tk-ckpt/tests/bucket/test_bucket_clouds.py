"""Roles, other stores than MinIO and mounted buckets, each imitated on this machine."""

import errno
import itertools
import os
import random
import time

import pytest
import torch
from bucket_support import MIB, keys, pattern, restored_step, save_steps, steps
from ckpt_support import messages

import clouds
from clouds import roles  # noqa: F401
from object_store import certificate, tls_proxy  # noqa: F401
from tk_ckpt import Checkpointer, read_checkpoint
from tk_ckpt._storage import open_store

SIZE = 5 * MIB + 400  # Two parts.
# ruff: noqa: F811


def _fail(server, *faults):
    remaining = iter(faults)
    server.fault = lambda request: next(remaining, None)


@pytest.mark.parametrize(
    "roles", ["instance", "web identity", "container", "profile"], indirect=True
)
def test_look_ups_that_fail_and_renewals_leave_the_scripts_draws_alone(roles, url, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    random.seed(5)
    expected = random.Random(5)
    _fail(roles, (400, "Throttling"), 503, "reset", (400, "Throttling"), 429)
    with Checkpointer(url, {"x": pattern(3, 400)}) as checkpoints:
        for step in (1, 2, 3):
            roles.revoke()
            _fail(roles, (400, "Throttling"), 503, "reset")
            checkpoints.save(step)
            deadline = time.monotonic() + 60
            while len(roles.issued) <= step:  # So the script draws during the renewal.
                assert (random.random(), time.monotonic() < deadline) == (expected.random(), True)
                time.sleep(0.001)
            checkpoints.wait()
    assert (restored_step(url), random.getstate() == expected.getstate()) == (3, True)


def test_credentials_are_renewed_in_time_and_outlast_a_failed_renewal(roles, url, monkeypatch):
    save_steps(url, 1)
    assert len(roles.issued) == 1
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 2000)
    roles.fault = lambda request: 503
    with messages() as told:
        save_steps(url, 2)
    assert (told, len(roles.issued), len(roles.requests) < 9) == ([], 1, True)
    roles.fault = lambda request: None
    monkeypatch.setattr(time, "time", lambda: now() + 3000)
    assert (restored_step(url), len(roles.issued)) == (2, 2)


def test_a_role_that_is_refused_or_absent_is_named(roles, url):
    roles.fault = lambda request: (403, "AccessDenied") if request.method == "POST" else 404
    with pytest.raises(PermissionError, match=r"finds no credentials|credentials \(AccessDenied"):
        Checkpointer(url, {})


@pytest.mark.parametrize("roles", ["web identity"], indirect=True)
def test_a_missing_token_file_is_not_taken_for_a_missing_checkpoint(roles, url, tmp_path):
    (tmp_path / "role").unlink()
    with pytest.raises(PermissionError, match="cannot get credentials.*/role"):
        read_checkpoint(url)


def test_a_public_run_is_read_with_no_keys_and_never_written(tls_proxy, bucket, url, monkeypatch):
    save_steps(url, 1)
    clouds.make_public(bucket, "PutObject", "DeleteObject")
    clouds.forget_keys(monkeypatch)
    tls_proxy.requests.clear()
    with clouds.Roles() as service:  # A machine with no role, on which boto3 still asks for one.
        service.fault = lambda request: 404
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        assert (read_checkpoint(url).step, steps(url), len(service.requests)) == (1, [1], 2)
        assert restored_step(url) == 1
        for place in (url, f"{url}-new"):
            with pytest.raises(PermissionError, match="finds no credentials"):
                save_steps(place, 2)
    assert {(r.method, r.headers["Authorization"]) for r in tls_proxy.requests} == {("GET", None)}


def test_ceph_holds_a_run_and_stops_the_older_job(tls_proxy, url):
    clouds.imitate_ceph(tls_proxy)
    with Checkpointer(url, {"x": pattern(1, 400)}) as older:
        older.save(1)
        older.wait()
        save_steps(url, 2, 3, size=SIZE, keep=1)
        older.save(4)
        with pytest.raises(RuntimeError, match="A newer job"):
            older.wait()
    assert (steps(url), restored_step(url, size=SIZE)) == ([3], 3)


@pytest.mark.parametrize("answer", ["Google's", 412, 501])
def test_a_store_without_a_working_if_match_is_refused_at_the_start(tls_proxy, url, answer):
    tls_proxy.fault = lambda request: answer if "If-Match" in request.headers else None
    if answer == "Google's":
        clouds.imitate_google(tls_proxy)
    with pytest.raises(OSError, match="does not honour conditional writes"):
        Checkpointer(url, {})
    assert keys(url) == []


def test_s3_express_holds_a_run_and_loses_a_failed_saves_parts(tls_proxy, bucket, url):
    name = clouds.imitate_express(tls_proxy, bucket)
    url, express = url.replace(bucket, name), tls_proxy.fault

    def uploads():
        [key] = {r.path.split("/", 2)[2] for r in tls_proxy.requests if r.method == "POST"}
        reply = tls_proxy.direct.list_multipart_uploads(Bucket=name, Prefix=key)
        return len(reply.get("Uploads", []))

    tls_proxy.fault = lambda request: 400 if "partNumber" in request.query else express(request)
    with pytest.raises(OSError, match="400 InjectedFault"):
        save_steps(url, 1, size=SIZE)
    tls_proxy.fault, before = express, uploads()
    with messages() as told:
        save_steps(url, 2, 3, keep=1)
    assert (before, uploads(), told, steps(url), restored_step(url)) == (1, 0, [], [3], 3)


def test_a_certificate_that_is_not_trusted_is_named(tls_proxy, url, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(OSError, match="certificate.*AWS_CA_BUNDLE"):
        Checkpointer(url, {})


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOSYS, errno.EPERM])
def test_a_mount_that_cannot_rename_a_folder_is_only_read(tmp_path, monkeypatch, code):
    save_steps(tmp_path / "old", 1)
    real = os.replace

    def replace(source, target):
        if source.is_dir() and any(source.iterdir()):
            raise OSError(code, os.strerror(code))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(OSError, match="new/run cannot hold .* rename a folder.*s3://"):
        Checkpointer(tmp_path / "new/run", {})
    with Checkpointer(tmp_path / "old", {"x": torch.zeros(100, dtype=torch.int32)}) as checkpoints:
        assert checkpoints.restore() == 1
        with pytest.raises(OSError, match="cannot rename a folder"):
            checkpoints.maybe_save(2)
    names = [path.name for path in itertools.chain(tmp_path.iterdir(), tmp_path.glob("old/.w*"))]
    assert names == ["old"]


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_fingerprints_are_replaced_and_outlast_later_jobs(kind, tmp_path, request):
    place = request.getfixturevalue("url") if kind == "bucket" else tmp_path
    save_steps(place, 1)
    store = open_store(place)
    assert store.read_fingerprints() is None
    for data in (b"a longer one", b"{}"):
        store.write_fingerprints(data)
    save_steps(place, 2, keep=1)
    assert (store.read_fingerprints(), steps(place)) == (b"{}", [2])
