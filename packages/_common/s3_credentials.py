"""Finding and renewing S3 credentials, once for a process and all of its loader's workers.

Each look-up takes a new botocore session. An old one never looks again after a failure, and holds
locks and sockets that a forked worker must not use.
"""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import json
import math
import os
import random
import sys
import threading
import time
from multiprocessing import context, reduction
from typing import Any, NamedTuple

from .extras import require
from .files import nameless_file

_SEARCHES = 8  # Look-ups that must find nothing before the machine is taken to have no role.
_RECHECK_SECONDS = 60  # Between look-ups, while the only credentials on offer are past their time.

_known: dict[str, "Credentials"] = {}
_locks: dict[int, threading.Lock] = {}
_shared: list[int] = []  # The descriptor of a file in memory that holds the newest credentials.


class Credentials(NamedTuple):
    keys: tuple[str | None, ...]  # The access key, the secret key and the token. Empty if none.
    expires: float
    looked_up: float
    searches_left: int = 0

    @property
    def may_change(self) -> bool:
        """Whether a later look-up may give others, with nobody's help."""
        return self.expires < math.inf or self.searches_left > 0

    @property
    def is_due(self) -> bool:
        life = self.expires - self.looked_up
        return time.time() > self.looked_up + (life / 2 if life > 0 else _RECHECK_SECONDS)


class Handover:
    """As an attribute of a dataset, it gives a spawned worker what a forked one inherits."""

    def __init__(self, descriptor: Any = None) -> None:
        if descriptor is not None:
            _shared[:] = [descriptor.detach()]

    def __reduce__(self) -> tuple[Any, ...]:
        spawning = _shared and context.get_spawning_popen() is not None
        return Handover, (reduction.DupFd(_shared[0]),) if spawning else ()


def settings() -> str:
    """Return a digest of the environment variables that configure boto3."""
    found = [(name, os.environ.get(name)) for name in sorted(os.environ) if name.startswith("AWS_")]
    return hashlib.sha256(ascii(found).encode()).hexdigest()


def process_lock() -> threading.Lock:
    return _locks.setdefault(os.getpid(), threading.Lock())  # A fork may copy one that is held.


def current(key: str, rejected: Credentials | None) -> Credentials:
    """Return credentials for these `settings`, from a later look-up than any that were rejected."""
    if (known := _known.get(key)) and known != rejected and not known.is_due:
        return known
    with process_lock(), contextlib.ExitStack() as stack:
        if not _shared:
            _shared.append(nameless_file())
        fcntl.lockf(file := _shared[0], fcntl.LOCK_EX)  # A worker that is killed releases it.
        stack.callback(fcntl.lockf, file, fcntl.LOCK_UN)
        if shared := json.loads(os.pread(file, 1 << 20, 0).partition(b"\n")[0] or "{}").get(key):
            known = Credentials(tuple(shared[0]), *shared[1:])
        if known is None or known == rejected or known.is_due:
            try:
                known = _look_up(known)
            except Exception:
                if known is None or known == rejected:
                    raise
                known = known._replace(looked_up=time.time())  # They serve until they are rejected.
            os.pwrite(file, json.dumps({key: known}).encode() + b"\n", 0)
        _known[key] = known
        return known


def module(name: str) -> Any:
    return require(name, "s3", "An s3:// URL", "boto3")


def new_session() -> Any:
    session = module("botocore.session").get_session()
    isolate_random("botocore")
    session.register_component("data_loader", _api_descriptions())
    # botocore's own retries leave out a body that breaks midway. This also holds for STS.
    retries = {"mode": "standard", "total_max_attempts": 1}
    config = module("botocore.config").Config
    session.set_default_client_config(config(retries=retries, connect_timeout=10, read_timeout=10))
    return session


def isolate_random(*libraries: str) -> None:
    """Give libraries a `random` module of their own, since the global one is training's state.

    They draw in whichever thread makes a request, so restoring the state afterwards would race.
    """
    for name, loaded in sys.modules.copy().items():
        if name.partition(".")[0] in libraries and getattr(loaded, "random", None) is random:
            vars(loaded)["random"] = _own_random()


@functools.cache
def _own_random() -> Any:
    spec: Any = importlib.util.find_spec("random")
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


@functools.cache
def _api_descriptions() -> Any:
    """Parsing S3's API takes most of the time to make a client, so workers inherit the result."""
    return module("botocore.loaders").create_loader()


def _look_up(old: Credentials | None) -> Credentials:
    session, left = new_session(), old.searches_left if old else _SEARCHES
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        left = 0
    if old and not old.keys and not left:  # Outside a cloud, asking for a role takes two seconds.
        session.get_component("credential_provider").remove("iam-role")
    if (found := session.get_credentials()) is None:
        # botocore gives the same answer for a metadata service that is busy as for none at all.
        old = old or Credentials((), math.inf, 0)
        return old._replace(looked_up=time.time(), searches_left=max(left - 1, 0))
    keys = tuple(found.get_frozen_credentials()[:3])
    expiry = getattr(found, "_expiry_time", None)  # botocore has no public name for it.
    return Credentials(keys, expiry.timestamp() if expiry else math.inf, time.time())
