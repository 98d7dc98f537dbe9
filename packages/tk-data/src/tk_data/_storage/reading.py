"""Reads bytes from any store, and tries again after a slow or broken reply."""

import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tk_data._base.waiting import Wait
from tk_data._storage.local import Local
from tk_data._storage.s3 import S3
from tk_data._storage.store import DataError, File, Store
from tk_data._storage.urls import Urls

T = TypeVar("T")

# The pauses double, so a store may be down for about a minute.
_TRIES = 10
_FIRST_PAUSE_SECONDS = 0.125


def store_of(url: str) -> Store:
    if "://" not in url:
        return Local()
    return S3() if url.startswith("s3://") else Urls()


def read(file: File, start: int, stop: int) -> bytes:
    return b"".join(chunks(file, start, stop))


def chunks(file: File, start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of bytes in pieces. After a broken reply, go on from where it broke."""
    tries = _Tries(file.url)
    while start < stop:
        try:
            for chunk in store_of(file.url).chunks(file, start, stop):
                start += len(chunk)
                tries.succeeded()
                yield chunk
            if start < stop:
                raise ConnectionError(f"the reply ended {stop - start} bytes early")
        except Exception as error:
            tries.failed(error, f"read bytes {start} to {stop} of {file.url}")


def retried(url: str, request: Callable[[], T]) -> T:
    tries = _Tries(url)
    while True:
        try:
            return request()
        except Exception as error:
            tries.failed(error, f"look up {url}")


class _Tries:
    def __init__(self, url: str) -> None:
        self._store, self._failures, self._latest = store_of(url), 0, ""
        self.succeeded()

    def succeeded(self) -> None:
        self._failures, self._wait = 0, Wait(lambda: self._latest)

    def failed(self, error: Exception, task: str) -> None:
        """Pause before the next try, or raise if there is to be none."""
        if isinstance(error, DataError | ImportError | FileNotFoundError | PermissionError):
            raise error
        cause = f"{type(error).__name__}: {error}"
        if not self._store.is_transient(error):
            raise OSError(f"Cannot {task}: {cause}") from error
        self._failures += 1
        if self._failures >= _TRIES:
            raise OSError(f"Cannot {task} in {_TRIES} tries. The last gave {cause}") from error
        self._latest = f"a try to {task} to succeed; the last gave {cause}"
        pause = _FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1)
        # Ranks must not all come back at once, and the global generators belong to the sample.
        pause *= 0.75 + os.urandom(1)[0] / 512
        for _ in range(steps := int(pause) + 1):
            time.sleep(pause / steps)
            self._wait.tick()
