"""Finding out at the start whether a store can hold a run."""

import re
import secrets

from tk_ckpt._base.url import Url
from tk_ckpt._storage.s3.client import StoreError
from tk_ckpt._storage.s3.requests import Requests

PROBE = re.compile(r"probe-[0-9a-f]{16}")

_WRONG_ETAG = f'"{"0" * 32}"'


def check_writes(requests: Requests, root: Url) -> None:
    """Raise unless objects can be written and deleted, and conditional writes are refused."""
    # A running job may tidy the object away in the middle, so one failure proves nothing.
    if not any(_honours_conditions(requests, root) for _ in range(3)):
        raise OSError(
            f"The store of {root} does not honour conditional writes (If-Match and "
            "If-None-Match), so two jobs could ruin each other's checkpoints. Use a store that "
            "does, such as Amazon S3 or MinIO of 2025 or later, or a mounted folder."
        )


def _honours_conditions(requests: Requests, root: Url) -> bool:
    url = root / f"probe-{secrets.token_hex(8)}"
    try:
        requests.put(url, b"tk-ckpt", IfNoneMatch="*")
        conditions = [{"IfNoneMatch": "*"}, {"IfMatch": _WRONG_ETAG}]
        honoured = all(requests.put(url, b"", **condition) is None for condition in conditions)
    except StoreError as error:
        if error.code != "NotImplemented":
            raise
        honoured = False
    requests.delete(url)
    return honoured
