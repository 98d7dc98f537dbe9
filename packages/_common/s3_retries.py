"""When to try a request to S3 or another store again, and when to give up."""

import math
import secrets
import time

from . import logger

_FIRST_PAUSE, _LONGEST_PAUSE = 0.125, 20.0  # Seconds. They double, so ten tries take a minute.
_QUIET_TRIES = 3  # A healthy S3 fails a request now and then.

_last_notice = -math.inf


class TransientError(OSError):
    """A fault that another try may not meet, such as a reply that is cut short."""


class StoreError(OSError):
    """A failure that is not worth another try. `code` is S3's name for it, if S3 gave one."""

    def __init__(self, text: str, code: str = "") -> None:
        super().__init__(text)
        self.code = code


class Backoff:
    """The failed tries of one request."""

    def __init__(self) -> None:
        self._tries, self._start, self._pause = 0, time.monotonic(), _FIRST_PAUSE

    def failed(
        self, task: str, cause: object, tries: float = math.inf, seconds: float = math.inf
    ) -> None:
        """Pause before the next try, or raise if the `tries` or the `seconds` are used up."""
        global _last_notice
        self._tries += 1
        spent = (now := time.monotonic()) - self._start
        if self._tries >= tries or spent >= seconds:
            raise StoreError(
                f"Cannot {task} in {self._tries} tries and {spent:.0f} s. The last gave {cause}. "
                "Check the network and the store's address, and run the same command again."
            )
        # An outage hits many threads at once.
        if self._tries >= _QUIET_TRIES and now > _last_notice + max(60, spent / 2):
            _last_notice = now
            logger.warning("Cannot %s (%s). Trying again (%.0f s so far).", task, cause, spent)
        # Ranks must not all come back at once, and the global generator is training's.
        jitter = secrets.SystemRandom().uniform(0.75, 1.25)
        time.sleep(min(self._pause * jitter, seconds - spent))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
