"""Notices that are logged once."""

import mmap

from tk_data._common import logger
from tk_data._common.groups import distributed

__all__ = ["NEW_RUN", "Messages", "Once", "logger"]

NEW_RUN = "To start a new run on other data, use Checkpointer.fork and skip the loader."


class Messages:
    """Logs each message once, and only on the first of the ranks that share a loader."""

    def __init__(self, rank: int = 0) -> None:
        self._silent = rank > 0 and bool(distributed())
        self._given: set[str] = set()

    def log(self, message: str, on_any_rank: bool = False) -> None:
        if message not in self._given and (on_any_rank or not self._silent):
            self._given.add(message)
            logger.warning(message)


class Once:
    """Logs one warning among a process and the workers that it forks in every epoch."""

    def __init__(self) -> None:
        self._given = mmap.mmap(-1, 1)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Once, ()

    def log(self, message: str) -> None:
        if not self._given[0]:
            self._given[0] = 1
            logger.warning(message)
