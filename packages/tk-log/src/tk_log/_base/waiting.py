"""Waits that say in the log what they wait for: after a minute, then at doubling intervals."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable

logger = logging.getLogger("tk.log")

_PATIENCE = 60.0  # Seconds.

_blocking: set["Wait"] = set()  # No lock guards these: a fork or Ctrl-C could leave it held.
_watcher: threading.Thread | None = None


class Wait:
    """One wait. Use `until` for what can be polled, and a `with` block for a call that blocks.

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

    def __enter__(self) -> None:
        global _watcher
        try:
            _blocking.add(self)
            if (watcher := _watcher) is None or not watcher.is_alive():
                watcher = _watcher = threading.Thread(target=_watch, name="tk-log", daemon=True)
                watcher.start()
        except BaseException:
            _blocking.discard(self)
            raise

    def __exit__(self, *exception: object) -> None:
        _blocking.discard(self)

    def _speak_if_due(self) -> float:
        elapsed = time.monotonic() - self._start
        if elapsed >= self._due and self._process == os.getpid():
            self._due = 2 * elapsed
            if what := self._describe():
                logger.warning("Still waiting after %.0f s for %s", elapsed, what)
        return elapsed


def _watch() -> None:
    """Speak for the calls that block, and end when there are none."""
    global _watcher
    while True:
        time.sleep(_PATIENCE / 60)
        for wait in list(_blocking):
            wait._speak_if_due()
        if not _blocking:
            _watcher = None
            if not _blocking:  # Or one began just now, and counts on this thread.
                return
