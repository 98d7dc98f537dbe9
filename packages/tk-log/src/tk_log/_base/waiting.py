"""Waits that say in the log what they wait for: after a minute, then at doubling intervals."""

import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager

logger = logging.getLogger("tk.log")

_PATIENCE = 60.0  # Seconds.

# No lock guards these: a fork or Ctrl-C could leave it held.
_blocking: dict["weakref.ref[threading.Lock]", "Wait"] = {}
_watcher: threading.Thread | None = None


class Wait:
    """One wait, for something that can be polled.

    Args:
        describe: Returns what is waited for, or None if another rank will say it.
    """

    def __init__(self, describe: Callable[[], str | None]) -> None:
        self._describe = describe
        self._start = time.monotonic()
        self._due = _PATIENCE
        self._process = os.getpid()

    def until(self, is_done: Callable[[], bool], limit: float = math.inf) -> bool:
        """Poll for at most `limit` seconds, and return whether the wait is over."""
        while not is_done():
            elapsed = self._speak_if_due()
            if elapsed > limit:
                return False
            time.sleep(min(elapsed / 20, 0.1))  # So polling adds a twentieth to a wait, at most.
        return True

    def _speak_if_due(self) -> float:
        elapsed = time.monotonic() - self._start
        if elapsed >= self._due and self._process == os.getpid():
            self._due = 2 * elapsed
            if what := self._describe():
                logger.warning("Still waiting after %.0f s for %s", elapsed, what)
        return elapsed


def blocking(describe: Callable[[], str | None]) -> AbstractContextManager[object]:
    """Return a context for a call that blocks, during which a thread speaks for the wait."""
    global _watcher
    # A lock is left in C code. Ctrl-C could skip an `__exit__` in Python, and the wait would stay.
    inside = threading.Lock()
    _blocking[weakref.ref(inside, _blocking.pop)] = Wait(describe)
    if (watcher := _watcher) is None or not watcher.is_alive():
        watcher = _watcher = threading.Thread(target=_watch, name="tk-log", daemon=True)
        watcher.start()
    return inside


def _is_held(lock: "threading.Lock | None") -> bool:
    return lock is not None and lock.locked()


def _watch() -> None:
    """Speak for the calls that block, and end when there are none."""
    global _watcher
    while True:
        time.sleep(_PATIENCE / 60)
        for inside, wait in _blocking.copy().items():
            if _is_held(inside()):
                wait._speak_if_due()
        if not _blocking:
            _watcher = None
            if not _blocking:  # Or one began just now, and counts on this thread.
                return
