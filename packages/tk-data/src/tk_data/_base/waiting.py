"""Long waits say what they are waiting for."""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator

from tk_data._base.messages import logger

_FIRST_REPORT_SECONDS = 60.0
POLL_SECONDS = 0.2
# A longer gap between two polls means that the whole job was suspended, which is nobody's delay.
_LONGEST_POLL_SECONDS = 10.0


class Wait:
    """Logs a warning after a minute, and again each time that the wait has doubled."""

    def __init__(self, describe: Callable[[], str]) -> None:
        self.seconds, self.reports = 0.0, 0
        self._describe, self._last = describe, time.monotonic()

    def tick(self) -> bool:
        """Call this after each poll that found nothing. Tell whether it logged."""
        now = time.monotonic()
        self.seconds += min(now - self._last, _LONGEST_POLL_SECONDS)
        self._last = now
        if self.seconds < _FIRST_REPORT_SECONDS * 2**self.reports:
            return False
        self.reports += 1
        logger.warning("Waited %.0f s so far for %s.", self.seconds, self._describe())
        return True


@contextlib.contextmanager
def watched(current: Callable[[], int | None], describe: Callable[[int], str]) -> Iterator[None]:
    """Report, from another thread, when `current()` names the same task for long."""
    stop: queue.SimpleQueue[None] = queue.SimpleQueue()

    def watch() -> None:
        task, wait = None, None
        while True:
            with contextlib.suppress(queue.Empty):
                return stop.get(timeout=_FIRST_REPORT_SECONDS / 30)
            if (now := current()) != task:
                task, wait = now, None if now is None else Wait(functools.partial(describe, now))
            elif wait:
                wait.tick()

    thread = threading.Thread(target=watch, name="tk-loader-watch", daemon=True)
    try:
        thread.start()
        yield
    finally:
        stop.put(None)
        join(thread, 1)


def join(thread: threading.Thread, seconds: float) -> None:
    # The garbage collector may call this in any thread, and Ctrl-C before the thread has started.
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds)
