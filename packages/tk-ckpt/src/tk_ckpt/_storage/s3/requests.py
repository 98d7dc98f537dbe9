"""Requests to a bucket, repeated until an outage is over."""

import math
from dataclasses import dataclass

from tk_ckpt._base.threads import called_off
from tk_ckpt._common.s3 import Client, has_answered

THREADS = 16  # Requests at a time. One connection to S3 carries about 100 MB/s.
_FIRST_CONTACT = 20.0  # Seconds to try a store that has never answered this process.


@dataclass
class Requests(Client):
    patience: float = 600.0  # Seconds for which one request is tried again.

    def seconds(self) -> float:
        limit = math.inf if has_answered() else _FIRST_CONTACT
        return 0 if called_off() else min(self.patience, limit)
