"""Trying a request again after a slow or broken reply."""

import os
import time
from collections.abc import Callable

from tk_data._common.s3 import StoreError, T
from tk_data._common.waiting import Wait
from tk_data._storage.store import DataError, Store

# The pauses double, so a store may be down for about a minute.
_TRIES = 10
_FIRST_PAUSE_SECONDS = 0.125


def retry(store: Store, url: str, request: Callable[[], T]) -> T:
    tries = Tries(store)
    while True:
        try:
            return request()
        except Exception as error:
            tries.failed(error, f"look up {url}")


class Tries:
    def __init__(self, store: Store) -> None:
        self._store, self._latest = store, [""]
        self.succeeded()

    def succeeded(self) -> None:
        latest = self._latest  # Not through `self`, or each read would leave a cycle behind.
        self._failures, self._wait = 0, Wait(lambda: latest[0])

    def failed(self, error: Exception, task: str) -> None:
        """Pause before the next try, or raise if there is to be none."""
        final = StoreError, DataError, ImportError, FileNotFoundError, PermissionError
        if isinstance(error, final):
            raise error
        cause = f"{type(error).__name__}: {error}".removeprefix("TransientError: ")
        if not self._store.is_transient(error):
            raise StoreError(f"Cannot {task}: {cause}") from error
        self._failures += 1
        if self._failures >= _TRIES:
            raise StoreError(f"Cannot {task} in {_TRIES} tries. The last gave {cause}") from error
        self._latest[0] = f"a try to {task} to succeed; the last gave {cause}"
        pause = _FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1)
        # Ranks must not all come back at once, and the global generators belong to the sample.
        pause *= 0.75 + os.urandom(1)[0] / 512
        end = time.monotonic() + pause
        self._wait.until(lambda: time.monotonic() >= end)
