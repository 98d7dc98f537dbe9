"""Waits that say what they are waiting for, and that end."""

import logging
import math
import sys
import threading
from collections.abc import Callable
from time import monotonic

logger = logging.getLogger("tk.ckpt")

FIRST_NOTICE = 60.0  # Seconds. Each later notice comes after twice as long.
POLL = 0.1  # Seconds between the checks of a wait.
_GRACE_AFTER_INTERRUPT = 5.0

last_check = -math.inf  # When any wait was last under way.


class Wait:
    """One wait, from now on. Call `check` every `POLL` seconds while it lasts.

    `what` completes the sentence "Waiting for ...". It and `muted` are called only when there is
    something to say, so they may be slow.
    """

    def __init__(
        self,
        what: Callable[[], str],
        timeout: float = math.inf,
        muted: Callable[[], bool] = lambda: False,
    ) -> None:
        self._what, self._timeout, self._muted = what, timeout, muted
        self._start, self._notice = monotonic(), FIRST_NOTICE

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    def check(self) -> None:
        """Log a notice if one is due, or raise TimeoutError."""
        global last_check
        last_check, elapsed = monotonic(), self.elapsed
        if elapsed >= self._timeout:
            raise TimeoutError(
                f"Gave up after {self._timeout:g} s of waiting for {self._what()}. If that can "
                "take so long, give the Checkpointer a larger timeout."
            )
        if elapsed >= self._notice:
            self._notice = 2 * elapsed
            if not self._muted():
                logger.warning("Waiting for %s (%.0f s so far).", self._what(), elapsed)


class Hurry:
    """Passes Ctrl-C on to the waits of background threads, which Python does not interrupt."""

    def __init__(self) -> None:
        self.exempt = False  # Set while the script saves in answer to Ctrl-C.
        self._deadline = math.inf

    def start(self) -> None:
        self._deadline = min(self._deadline, monotonic() + _GRACE_AFTER_INTERRUPT)

    def check(self) -> None:
        """Raise InterruptedError a few seconds after Ctrl-C has begun to end the script."""
        # A script without a `with` block tells nobody, but Python keeps what ended it.
        ended_by = getattr(sys, "last_type", None)
        if ended_by is KeyboardInterrupt and not threading.main_thread().is_alive():
            self.start()
        if monotonic() >= self._deadline and not self.exempt:
            raise InterruptedError("it was still under way some seconds after Ctrl-C")
