"""Waits that say what they are waiting for."""

import logging
import math
from collections.abc import Callable
from time import monotonic

logger = logging.getLogger("tk.ckpt")

FIRST_NOTICE = 60.0  # Seconds. Each later notice comes after twice as long.


class Wait:
    """One wait, from now on. Call `check` several times a second while it lasts.

    `what` completes the sentence "Waiting for ...". It is called only when there is something
    to say, so it may be slow.
    """

    def __init__(self, what: Callable[[], str], timeout: float = math.inf) -> None:
        self._what, self._timeout = what, timeout
        self._start, self._notice = monotonic(), FIRST_NOTICE

    @property
    def elapsed(self) -> float:
        return monotonic() - self._start

    def check(self) -> None:
        """Log a notice if one is due, or raise TimeoutError."""
        elapsed = self.elapsed
        if elapsed >= self._timeout:
            raise TimeoutError(
                f"Gave up after {self._timeout:g} s of waiting for {self._what()}. If that can "
                "take so long, give the Checkpointer a larger timeout."
            )
        if elapsed >= self._notice:
            self._notice = 2 * elapsed
            logger.warning("Waiting for %s (%.0f s so far).", self._what(), elapsed)
