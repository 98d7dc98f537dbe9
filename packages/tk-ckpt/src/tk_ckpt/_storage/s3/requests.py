"""Requests to a bucket, repeated until an outage is over."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tk_ckpt._base.threads import called_off
from tk_ckpt._common.s3 import Client, T, TransientError, has_answered

logger = logging.getLogger("tk.ckpt")

THREADS = 16  # Requests at a time. One connection to S3 carries about 100 MB/s.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # Seconds. Each pause is up to twice the last.
_FIRST_CONTACT = 20.0  # Seconds to try a store that has never answered this process.
_QUIET_TRIES = 3  # A healthy S3 fails a request now and then.

_last_notice = -math.inf


def pauses() -> Iterator[float]:
    """Yield the seconds to sleep before each further try, with jitter to spread the ranks."""
    longest = _FIRST_PAUSE
    while True:
        yield secrets.SystemRandom().uniform(longest / 2, longest)
        longest = min(2 * longest, _LONGEST_PAUSE)


@dataclass
class Requests(Client):
    patience: float = 600.0  # Seconds for which one request is tried again.

    def send(self, action: str, url: str, request: Callable[[Any], T]) -> T:
        global _last_notice
        start, notice, tries, waits = time.monotonic(), 0.0, 0, pauses()
        while True:
            try:
                return self.attempt(action, url, request)
            except TransientError as error:
                text, now, tries = f"Cannot {action} {url} ({error})", time.monotonic(), tries + 1
            limit = min(self.patience, math.inf if has_answered() else _FIRST_CONTACT)
            if now - start >= limit or called_off():
                raise OSError(
                    f"{text}, after {tries} tries in {now - start:.0f} s. Check the network and "
                    "AWS_ENDPOINT_URL, and run the same command again."
                )
            # An outage hits many threads at once.
            if tries >= _QUIET_TRIES and now - start >= notice and now > _last_notice + 60:
                _last_notice, notice = now, max(60, 2 * (now - start))
                logger.warning("%s. Trying again (%.0f s so far).", text, now - start)
            time.sleep(min(next(waits), start + limit - now))
