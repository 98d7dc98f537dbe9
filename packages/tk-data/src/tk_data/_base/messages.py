"""The package's logger, and warnings that point at the user's own line."""

import inspect
import logging
import mmap
import traceback
import warnings

import torch.distributed as dist

from tk_data._base.references import TK_PACKAGES, package

logger = logging.getLogger("tk.data")


class Messages:
    """Gives each kind of warning once, and only on the first of the ranks that share a loader."""

    def __init__(self, rank: int = 0) -> None:
        self._silent = rank > 0 and dist.is_available() and dist.is_initialized()
        self._given: set[str] = set()

    def warn(self, kind: str, message: str) -> None:
        """Report a fault in the script."""
        if self._is_new(kind):
            warnings.warn(message, stacklevel=_levels_to_caller())

    def log(self, message: str, on_any_rank: bool = False) -> None:
        """Report a difference between the script and a saved state."""
        if self._is_new(message, on_any_rank):
            logger.warning(message)

    def _is_new(self, kind: str, on_any_rank: bool = False) -> bool:
        new = kind not in self._given
        self._given.add(kind)
        return new and (on_any_rank or not self._silent)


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


def _levels_to_caller() -> int:
    for level, (frame, _) in enumerate(traceback.walk_stack(inspect.currentframe())):
        if package(frame.f_globals.get("__name__")) not in {*TK_PACKAGES, "contextlib"}:
            return level
    return 1
