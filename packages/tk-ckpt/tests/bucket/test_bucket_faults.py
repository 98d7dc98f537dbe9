"""A faulty network, outages, and stores or credentials that cannot hold a run."""

import itertools
import logging
import os
import random
import signal
import socket
import sys
import threading
import traceback

import numpy as np
import pytest
import torch
from bucket_support import (
    MIB,
    get,
    keys,
    leftovers,
    pattern,
    put,
    restored_step,
    s3,
    save_steps,
    split,
    steps,
    unfinished_uploads,
)
from ckpt_support import messages
from cli_support import run

from object_store import KEY, SECRET
from tk_ckpt import Checkpointer, list_checkpoints, load_weights, read_checkpoint
from tk_ckpt._common import s3_retries
from tk_ckpt._storage.s3 import requests

SIZE = 5 * MIB + 400  # Two parts.
FAULTS = [500, (503, "SlowDown"), (409, "ConditionalRequestConflict"), 404, "reset", "lose reply"]
FAULTS += ["cut", "flip reply", "flip request"]


def _generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def _first_tries(fault):
    """Spoil the first try of each request, and every third after that."""
    counts = {}

    def choose(request):
        key = request.method, request.path, str(request.query)
        counts[key] = counts.get(key, -1) + 1
        return fault if counts[key] % 3 == 0 else None

    return choose


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_passing_faults_change_nothing(proxy, url, fault):
    before, proxy.fault = _generators(), _first_tries(fault)
    with messages() as told:
        save_steps(url, 1, 2, size=SIZE, keep=1)
        assert restored_step(url, size=SIZE) == 2
    proxy.fault = lambda request: None
    assert (told, _generators() == before, run("verify", url)[0]) == ([], True, 0)
    assert (steps(url), unfinished_uploads(proxy)) == ([2], [])
    save_steps(url, 3)
    assert leftovers(url) == []


def test_a_request_that_hangs_is_made_again(proxy, url, monkeypatch):
    monkeypatch.setattr(requests.Requests, "silence", 2)
    counter, over = itertools.count(), threading.Event()

    def hang(request):
        if "manifest" in request.path and not next(counter):
            over.wait(120)
            return "reset"
        return None

    proxy.fault = hang
    save_steps(url, 1)
    over.set()
    assert restored_step(url) == 1


def test_an_outage_delays_a_save_and_a_restore_and_is_told(proxy, url):
    with Checkpointer(url, {"x": pattern(1, 400)}) as checkpoints:
        checkpoints.save(0)
        checkpoints.wait()
        for work in (lambda: checkpoints.save(1) or checkpoints.wait(), checkpoints.restore):
            s3_retries._last_notice = -1e9
            with messages() as told:
                proxy.fault = lambda request, told=told: None if told else 503
                work()
            assert [("503" in text, "Trying again" in text) for text in told] == [(True, True)]
    assert restored_step(url) == 1


def test_starting_a_save_waits_for_no_request(proxy, url):
    with Checkpointer(url, {"x": pattern(2, 400)}) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        returned, early = threading.Event(), []
        proxy.fault = lambda request: None if returned.wait(20) else early.append(request)
        checkpoints.save(2)
        returned.set()
    assert (early, restored_step(url)) == ([], 2)


@pytest.mark.parametrize("word", ["head.json", "manifest.json", "rank-", "list-type"])
@pytest.mark.parametrize("fault", [503, 404])
def test_a_lasting_outage_is_neither_damage_nor_a_new_run(proxy, url, word, fault):
    save_steps(url, 1, 2)
    before = keys(url)
    with Checkpointer(url, {"x": None}, timeout=0.1) as checkpoints:
        proxy.fault = lambda request: fault if word in f"{request.path}{request.query}" else None
        with messages() as told, pytest.raises(OSError, match=f"tries.*{fault} InjectedFault"):
            checkpoints.restore()
    proxy.fault = lambda request: None
    assert (keys(url), [text for text in told if "Trying again" not in text]) == (before, [])


def test_replies_that_are_always_changed_are_not_damage(proxy, url):
    save_steps(url, 1, 2)
    proxy.fault = lambda request: "flip reply" if "rank-" in request.path else None
    with pytest.raises(OSError, match="gave different bytes"):
        restored_step(url)


def test_a_commit_that_was_given_up_on_may_have_landed(proxy, url):
    with Checkpointer(url, state := {"x": pattern(1, 400)}, keep=None) as checkpoints:
        checkpoints.save(1)
        checkpoints.wait()
        checkpoints._store._requests.patience = 0
        proxy.fault = lambda request: "lose reply" if "head.json" in request.path else None
        state["x"] = pattern(2, 400)
        checkpoints.save(2)
        with pytest.raises(OSError, match="Cannot write"):
            checkpoints.wait()
        proxy.fault = lambda request: None
        assert restored_step(url) == 2
        checkpoints.save(3)
    assert (steps(url), leftovers(url), run("verify", url)[0]) == ([1, 2, 3], [], 0)


def test_ctrl_c_ends_a_read_that_hangs(proxy, url):
    save_steps(url, 1)
    over, answered = threading.Event(), []

    def hang(request):
        if "rank-" in request.path:
            os.kill(os.getpid(), signal.SIGINT)
            answered.append(over.wait(50))

    proxy.fault = hang
    with pytest.raises(KeyboardInterrupt):
        restored_step(url)
    assert answered == []
    over.set()


def _refusal(caplog, place, kind, cause):
    """Check that every way in fails at once with the cause, and with no secret."""
    caplog.set_level(logging.DEBUG, "tk")
    uses = [lambda: Checkpointer(place, {}), lambda: read_checkpoint(place)]
    uses += [lambda: list_checkpoints(place), lambda: load_weights(torch.nn.Linear(1, 1), place)]
    status, said = run("ls", place)
    assert (status, cause in said) == (2, True), said
    for use in uses:
        with pytest.raises(kind, match=cause) as caught:
            use()
        assert not isinstance(caught.value, FileNotFoundError)
        error = caught.value
        while error:
            said += "".join(traceback.format_exception_only(error))
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    assert [word for word in (KEY, SECRET, "hush") if word in said + caplog.text] == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "finds no credentials"),
        ({"AWS_ACCESS_KEY_ID": "hush"}, "does not know the access key"),
        ({"AWS_SECRET_ACCESS_KEY": "hush"}, "secret key does not belong"),
        ({"AWS_SESSION_TOKEN": "hush"}, "session token is invalid"),
        ({"AWS_PROFILE": "typo"}, "typo"),
    ],
)
def test_bad_credentials_are_named_at_the_start(url, monkeypatch, caplog, settings, cause):
    for name, value in settings.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)
    _refusal(caplog, url, OSError, cause)


def test_other_mistakes_are_named_at_the_start(proxy, url, monkeypatch, caplog):
    _refusal(caplog, "s3://no-such-bucket/run", OSError, "bucket does not exist")
    for place in ("s3://key:hush/hush@bucket/a", "s3://bucket/a?X-Amz-Signature=hush", "s3://"):
        _refusal(caplog, place, ValueError, "form s3://bucket/prefix")
    _refusal(caplog, f"{url}/../a", ValueError, "Choose another")
    for place in ("gs://bucket/a", "s3a://bucket/a", "simplecache::s3://bucket/a"):
        _refusal(caplog, place, ValueError, "does not support")
    proxy.fault = lambda request: (400, "ExpiredToken")
    _refusal(caplog, url, PermissionError, "have expired")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://a:hush@127.0.0.1:{unused.getsockname()[1]}")
        monkeypatch.setattr(requests, "_FIRST_CONTACT", 0.01)
        _refusal(caplog, url, OSError, "EndpointConnectionError")
    monkeypatch.setitem(sys.modules, "boto3", None)
    _refusal(caplog, url, ImportError, "pip install boto3")


def test_credentials_that_expire_are_read_again_from_their_file(proxy, url, tmp_path, monkeypatch):
    def issue(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    issue(KEY)
    with Checkpointer(url, {"x": pattern(1, 400)}) as checkpoints:
        faults = iter([(400, "ExpiredToken")])
        proxy.fault = lambda request: next(faults, None)
        checkpoints.save(1)
    assert restored_step(url) == 1
    issue("unknown")
    faults = iter([(400, "ExpiredToken")])
    with pytest.raises(PermissionError, match="does not know the access key"):
        restored_step(url)


def test_without_write_permission_a_job_can_only_read(proxy, url):
    save_steps(url, 1)
    proxy.fault = lambda request: None if request.method == "GET" else (403, "AccessDenied")
    with pytest.raises(PermissionError, match="s3:PutObject"):
        Checkpointer(f"{url}/new", {})
    with messages() as told, Checkpointer(url, {"x": None}, every_steps=1000) as checkpoints:
        assert checkpoints.restore() == read_checkpoint(url).step == 1
        assert ["its first save will fail" in text for text in told] == [True]
        with pytest.raises(PermissionError, match="s3:PutObject"):
            checkpoints.maybe_save(2)


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_a_condition_is_refused(proxy, url, header):
    proxy.signs = True
    proxy.fault = lambda request: request.headers.__delitem__(header)
    with pytest.raises(OSError, match="does not honour conditional writes"):
        Checkpointer(url, {})
    assert keys(url) == []


def test_a_lost_or_corrupt_head_is_never_a_new_run(url, caplog):
    save_steps(url, 1)
    rescued, head = read_checkpoint(url).path, get(f"{url}/head.json")
    for bad in (b"", b"[" * 10**5, head[:-9], head.replace(b'"serial": 2', b'"serial": 3')):
        put(f"{url}/head.json", bad)
        with pytest.raises(OSError, match=r"head\.json is corrupt"):
            Checkpointer(url, {})
    assert restored_step(f"{url}-new", fallback=rescued) == 1
    s3().delete_object(**split(f"{url}/head.json"))
    _refusal(caplog, url, OSError, "head.json has been deleted")
