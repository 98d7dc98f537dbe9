"""Objects in S3 and in stores that speak its protocol, through boto3 and its configuration."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Iterator

from tk_data._common.s3 import Client, address, transient_cause
from tk_data._common.s3_retries import StoreError
from tk_data._storage.retries import TRIES
from tk_data._storage.store import CHUNK, DataError, File, changed, is_hidden

_MOST_LOOK_UPS = 4  # For more names than this, one listing is cheaper than a request for each.


class S3(Client):
    silence, tries = 20.0, TRIES

    def stat(self, urls: list[str]) -> list[File | None]:
        prefix = os.path.commonprefix(urls)  # noqa: RUF071 - S3 lists by any prefix.
        if len(urls) > _MOST_LOOK_UPS and address(prefix)["Key"]:
            with contextlib.suppress(PermissionError):  # Some buckets allow reading only.
                listed = {file.url: file for file in self._files(prefix)}
                return [listed.get(url) for url in urls]
        items = (None if url.endswith("/") else self.describe(url) for url in urls)
        return [item and File(url, *item) for url, item in zip(urls, items, strict=True)]

    def glob(self, pattern: str) -> list[File]:
        files, parts = self._files(re.split(r"[*?[]", pattern)[0]), pattern.split("/")
        return [file for file in files if _matches(file.url.split("/"), parts)]

    def walk(self, folder: str) -> list[File]:
        prefix = folder.rstrip("/") + "/"
        return [file for file in self._files(prefix) if not is_hidden(file.url[len(prefix) :])]

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        # Only a whole object is checked against its checksum: Ceph sends that with a range, too.
        whole = stop - start == file.size
        query = {"ChecksumMode": "ENABLED"} if whole else {"Range": f"bytes={start}-{stop - 1}"}
        query |= address(file.url)
        try:
            reply = self.attempt("read", file.url, lambda s3: s3.get_object(**query))
        except StoreError as error:
            if error.code == "NoSuchKey":
                raise FileNotFoundError(f"{file.url} has been deleted.") from None
            raise changed(file) if error.code == "InvalidRange" else error from None
        from botocore.exceptions import FlexibleChecksumError

        with contextlib.closing(reply["Body"]) as body:
            # Stores disagree on the form of an ETag in If-Match, so compare it here.
            if reply.get("ETag", file.version).strip('"') != file.version.strip('"'):
                raise changed(file)
            if (length := reply.get("ContentLength", stop - start)) != stop - start:
                raise ConnectionError(f"the reply has {length} bytes instead of {stop - start}")
            try:
                while chunk := body.read(CHUNK):
                    yield chunk
            except FlexibleChecksumError as error:
                # Not transient: going on from here would keep the bytes that were wrong.
                raise DataError(f"{file.url} arrived corrupt: {error}") from error

    def is_transient(self, error: Exception) -> bool:
        return transient_cause(error) is not None

    def _files(self, prefix: str) -> list[File]:
        """Return the files whose URLs begin with `prefix`, and perhaps their neighbours."""
        folder, _, start = prefix.rpartition("/")
        try:
            items = self.listing(folder, deep=True, start=start).files
        except StoreError as error:
            if error.code == "NoSuchBucket":
                raise FileNotFoundError(*error.args) from None
            if not error.code:
                raise
            items = self.listing(folder, deep=True).files  # S3 Express lists only whole folders.
        return [File(f"{folder}/{name}", *item) for name, item in items.items() if name[-1] != "/"]


def _matches(names: list[str], patterns: list[str]) -> bool:
    """Match the parts of a key as `glob.glob` would those of a path."""
    if not (names and patterns):
        return not names and patterns in ([], ["**"])
    hidden = names[0].startswith(".")
    if patterns[0] == "**":
        return _matches(names, patterns[1:]) or (not hidden and _matches(names[1:], patterns))
    if hidden and not patterns[0].startswith("."):
        return False
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])
