"""Trying a request to any store again after a slow or broken reply."""

from collections.abc import Callable
from typing import TypeVar

from tk_data._common.s3_retries import Backoff, StoreError
from tk_data._storage.store import DataError, Store

T = TypeVar("T")

TRIES = 10


def retry(store: Store, url: str, request: Callable[[], T]) -> T:
    tries = Tries(store)
    while True:
        try:
            return request()
        except Exception as error:
            tries.failed(error, f"look up {url}")


class Tries:
    def __init__(self, store: Store) -> None:
        self._store, self._backoff = store, Backoff()

    def succeeded(self) -> None:
        self._backoff = Backoff()

    def failed(self, error: Exception, task: str) -> None:
        """Pause before the next try, or raise if there is to be none."""
        final = StoreError, DataError, ImportError, FileNotFoundError, PermissionError
        if isinstance(error, final):
            raise error
        cause = f"{type(error).__name__}: {error}".removeprefix("TransientError: ")
        if not self._store.is_transient(error):
            raise StoreError(f"Cannot {task}: {cause}") from error
        self._backoff.failed(task, cause, TRIES)
