"""Waits that Ctrl-C can interrupt, and that say in the log what they are waiting for."""

import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from . import PACKAGE, logger

T = TypeVar("T")

FIRST_NOTICE = 60.0  # Seconds. Each later notice comes after twice as long.
POLL = 0.1  # Seconds between the ticks of a wait.
# A longer gap between two ticks means that the whole job was suspended, which is nobody's delay.
_LONGEST_GAP = 10.0

# No lock guards these: a fork or Ctrl-C could leave it held.
_watched: dict["weakref.ref[threading.Lock]", "Wait"] = {}
_watcher: threading.Thread | None = None


class Wait:
    """One wait, from now on. Poll with `until`, call `tick` yourself, or block inside `watched`.

    Args:
        describe: Completes "Still waiting for ...", or returns None if another rank will say it.
            It is called only when a notice is due, so it may be slow. A subclass may override the
            method of that name instead.
    """

    def __init__(self, describe: Callable[[], str | None] = lambda: None) -> None:
        self._describe, self._due, self._pid = describe, FIRST_NOTICE, os.getpid()
        self._last_tick = time.monotonic(), 0.0  # When it was, and how long the wait had lasted.

    @property
    def seconds(self) -> float:
        when, seconds = self._last_tick
        return seconds + min(time.monotonic() - when, _LONGEST_GAP)

    def tick(self) -> bool:
        """Log a notice if one is due, and tell whether it was. Call it a few times a second."""
        seconds = self.seconds
        self._last_tick = time.monotonic(), seconds
        if seconds < self._due:
            return False
        self._due = 2 * seconds
        self.report()
        return True

    def describe(self) -> str | None:
        return self._describe()

    def report(self) -> None:
        if what := self.describe():
            logger.warning("Still waiting after %.0f s for %s.", self.seconds, what)

    def until(self, is_done: Callable[[], object], limit: float = math.inf) -> bool:
        """Poll until the wait has lasted `limit` seconds, and return whether it is over."""
        while not is_done():
            self.tick()
            if (seconds := self.seconds) > limit:
                return False
            time.sleep(min(seconds / 20, POLL))  # So polling adds at most a twentieth to a wait.
        return True

    def watched(self) -> "threading.Lock":
        """Return a context for a call that blocks. While it is entered, a thread calls `tick`."""
        global _watcher
        # A lock is left in C code. Ctrl-C could skip an `__exit__` in Python, and the wait would
        # then be reported for ever.
        inside = threading.Lock()
        _watched[weakref.ref(inside, _watched.pop)] = self
        if (watcher := _watcher) is None or not watcher.is_alive():  # A fork copies no thread.
            _watcher = threading.Thread(target=_watch, name=f"{PACKAGE} waits", daemon=True)
            _start(_watcher)
        return inside


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Start a call that is deaf to Ctrl-C, on a thread that Python does not wait for at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    if not _start(threading.Thread(target=run, name=f"{PACKAGE} call", daemon=True)):
        run()
    return future


def _start(thread: threading.Thread) -> bool:
    try:
        thread.start()
    except RuntimeError as error:  # From Python 3.12, no thread starts in an exit handler.
        if "interpreter shutdown" not in str(error):
            raise
        return False
    return True


def _watch() -> None:
    """Tick the waits that block, and end when there are none."""
    global _watcher
    while True:
        time.sleep(min(POLL, FIRST_NOTICE / 20))
        _tick_all()
        if not _watched:
            _watcher = None
            if not _watched:  # Or one began just now, and counts on this thread.
                return


def _tick_all() -> None:
    for reference, wait in _watched.copy().items():
        if (inside := reference()) and inside.locked() and wait._pid == os.getpid():
            wait.tick()
