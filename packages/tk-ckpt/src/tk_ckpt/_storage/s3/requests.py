"""Requests to a bucket, repeated until an outage is over."""

import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tk_ckpt._base.threads import called_off
from tk_ckpt._base.url import Url
from tk_ckpt._storage.s3.client import (
    GarbledError,
    StoreError,
    client,
    lasting_error,
    passing_cause,
)

logger = logging.getLogger("tk.ckpt")

Result = TypeVar("Result")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0  # Seconds. Each pause is up to twice the last.
_FIRST_CONTACT = 20.0  # Seconds to try a store that has never answered this process.
_QUIET_TRIES = 3  # A healthy S3 fails a request now and then.

_jitter = secrets.SystemRandom()
_last_notice = -math.inf


class Item(NamedTuple):
    """An object, as a listing shows it."""

    size: int
    etag: str


class Listing(NamedTuple):
    files: dict[str, Item]
    folders: list[str]


def pauses() -> Iterator[float]:
    """Yield the seconds to sleep before each further try, with jitter to spread the ranks."""
    longest = _FIRST_PAUSE
    while True:
        yield _jitter.uniform(longest / 2, longest)
        longest = min(2 * longest, _LONGEST_PAUSE)


def address(url: Url) -> dict[str, str]:
    return {"Bucket": url.bucket, "Key": url.key}


@dataclass
class Requests:
    """It holds no connection, so it can be pickled, or used after a fork."""

    patience: float = 600.0  # Seconds for which one request is tried again.

    def send(self, action: str, url: Url, request: Callable[[Any], Result]) -> Result:
        """Call `request` with a boto3 client. It must be safe to repeat."""
        global _last_notice
        start, notice = time.monotonic(), 0.0
        for tries, pause in enumerate(pauses(), 1):
            connection = client()
            try:
                result = request(connection.s3)
            except Exception as error:
                if (cause := passing_cause(error)) is None:
                    failure = lasting_error(error, action, url)
                    connection.has_connected |= isinstance(failure, StoreError)
                    if connection.has_connected and connection is not client():
                        continue  # The credentials have expired, and their file may have new ones.
                    break
            else:
                connection.has_connected = True
                return result
            now, text = time.monotonic(), f"Cannot {action} {url} at {connection.host} ({cause})"
            limit = min(self.patience, math.inf if connection.has_connected else _FIRST_CONTACT)
            if now - start >= limit or called_off():
                raise OSError(
                    f"{text}, after {tries} tries in {now - start:.0f} s. Check the network and "
                    "AWS_ENDPOINT_URL, and run the same command again."
                )
            # An outage hits many threads at once.
            if tries >= _QUIET_TRIES and now - start >= notice and now > _last_notice + 60:
                _last_notice, notice = now, max(60, 2 * (now - start))
                logger.warning("%s. Trying again (%.0f s so far).", text, now - start)
            time.sleep(min(pause, start + limit - now))
        raise failure  # Outside the `except`, so that boto3's own error is not attached.

    def get(self, url: Url, limit: int) -> tuple[bytes, Item] | None:
        """Return an object's first `limit` bytes, and describe it. None if it is surely missing."""

        def request(s3: Any) -> tuple[bytes, Item]:
            reply = s3.get_object(**address(url), Range=f"bytes=0-{limit - 1}")
            with contextlib.closing(reply["Body"]) as body:
                return body.read(), Item(whole_size(reply), reply["ETag"])

        try:
            return self.send("read", url, request)
        except StoreError as error:
            if error.code not in ("NoSuchKey", "InvalidRange"):  # An empty object has no range.
                raise
            return None if error.code == "NoSuchKey" else (b"", Item(0, ""))

    def stat(self, url: Url) -> Item | None:
        """Describe an object. A HEAD would not do, as its errors do not say what is missing."""
        found = self.get(url, 1)
        return None if found is None else found[1]

    def put(self, url: Url, data: bytes, **conditions: str) -> str | None:
        """Write an object and return its ETag, or None if a condition does not hold."""

        def request(s3: Any) -> str:
            return str(s3.put_object(**address(url), Body=data, **conditions)["ETag"])

        try:
            return self.send("write", url, request)
        except StoreError as error:
            if not conditions or error.code not in ("PreconditionFailed", "NoSuchKey"):
                raise
            return None

    def delete(self, url: Url) -> None:
        # One key at a time: a bulk delete needs a checksum, and stores disagree on which.
        self.send("delete", url, lambda s3: s3.delete_object(**address(url)))

    def list(self, folder: Url, *, deep: bool = False) -> Listing:
        """Return what is in a folder, by names relative to it. With `deep`, all files below it."""
        prefix, listing = f"{folder.key}/".lstrip("/"), Listing({}, [])
        query = {"Bucket": folder.bucket, "Prefix": prefix} | ({} if deep else {"Delimiter": "/"})

        def request(s3: Any) -> tuple[Listing, str | None]:
            try:
                page = s3.list_objects_v2(**query)
                files = {
                    item["Key"].removeprefix(prefix): Item(item["Size"], item["ETag"])
                    for item in page.get("Contents", ())
                }
                folders = [
                    item["Prefix"][len(prefix) : -1] for item in page.get("CommonPrefixes", ())
                ]
                more = page["NextContinuationToken"] if page["IsTruncated"] else None
            except (KeyError, ValueError):
                raise GarbledError("a listing is garbled") from None
            files.pop("", None)  # Consoles make an empty object to show a folder.
            return Listing(files, folders), more

        while True:
            page, more = self.send("list", folder, request)
            listing.files.update(page.files)
            listing.folders.extend(page.folders)
            if more is None:
                return listing
            query["ContinuationToken"] = more


def whole_size(reply: dict[str, Any]) -> int:
    """Return the size of the object of which a reply holds a range."""
    return int(reply.get("ContentRange", "").rpartition("/")[2] or reply["ContentLength"])
