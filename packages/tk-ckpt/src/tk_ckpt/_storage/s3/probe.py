"""Finding out at the start whether a store can hold a run."""

import re
import secrets

from tk_ckpt._base.url import Url
from tk_ckpt._common.s3_retries import StoreError
from tk_ckpt._storage.s3.requests import Requests

PROBE = re.compile(r"probe-[0-9a-f]{16}")


def if_match(etag: str, quote: str) -> dict[str, str]:
    return {"IfMatch": quote + etag.strip('"') + quote}


def probe(requests: Requests, root: Url) -> str:
    """Raise unless conditional writes work. Return the quote to put around an ETag."""
    # A running job may tidy the object away in the middle, so one failure proves nothing.
    for quote in ['"', ""] * 3:  # Ceph and DigitalOcean Spaces take only the bare ETag.
        if _honours_conditions(requests, root / f"probe-{secrets.token_hex(8)}", quote):
            return quote
    raise OSError(
        f"The store of {root} does not honour conditional writes (If-Match and If-None-Match), so "
        "two jobs could ruin each other's checkpoints. Use a store that does, such as Amazon S3 or "
        "MinIO of 2025 or later, or a folder on a disk or a network file system."
    )


def _honours_conditions(requests: Requests, url: Url, quote: str) -> bool:
    def writes(**condition: str) -> bool:
        return requests.put(url, b"tk-ckpt", **condition) is not None

    try:
        writes(IfNoneMatch="*")  # It may report a refusal, if the reply to its first try is lost.
        item = requests.describe(url)
        honoured = item is not None and writes(**if_match(item.etag, quote))
        honoured = honoured and not (writes(IfNoneMatch="*") or writes(**if_match("0" * 32, quote)))
    except StoreError as error:
        if error.code != "NotImplemented":
            raise
        honoured = False
    requests.delete(url)
    return honoured
