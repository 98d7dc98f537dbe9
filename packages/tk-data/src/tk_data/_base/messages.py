"""Notices that are logged once, refusals of a state, and context for the user's errors."""

import contextlib
import mmap
from collections.abc import Callable, Iterator

from tk_data._common import logger as logger
from tk_data._common.groups import distributed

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


def check_unchanged(what: str, saved: object, now: object, fix: str = "Use the same data.") -> None:
    """Refuse a state. `what` has braces in the place of the saved value."""
    if saved != now:
        raise ValueError(
            f"The state was saved with {what.replace('{}', str(saved), 1)}, but this Loader has "
            f"{now}. {fix} {NEW_RUN}"
        )


def add_context(error: Exception, doing: str) -> None:
    """Say in the error's message what was being done, and keep its type and traceback."""
    note, args = f"while {doing}", error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({note})"
        error.args = (error.errno, error.strerror)
    else:
        error.args = (f"{error} ({note})",)
    with contextlib.suppress(Exception):
        if note in str(error):
            return
    error.args = args  # This type builds its message in its own way.
    error.add_note(f"Raised {note}.")


@contextlib.contextmanager
def error_context(doing: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        add_context(error, doing())
        raise
