"""Indexes in a bucket, so that a machine with an empty disk need not read every file again."""

import contextlib

from tk_data._base.messages import Once
from tk_data._storage.cache import sealed, unsealed
from tk_data._storage.s3 import S3

_MAX_BYTES = 2**31


class KeptIndexes:
    """Like the cache, it costs time and never correctness when it fails."""

    def __init__(self, prefix: str | None) -> None:
        if prefix is not None and not (isinstance(prefix, str) and prefix.startswith("s3://")):
            raise ValueError(
                f"indexes must be an s3:// URL, not {prefix!r}. To keep indexes in a folder that "
                "outlasts the machine, pass that folder as cache=."
            )
        self.prefix = prefix and prefix.rstrip("/")
        self._reads = self._writes = prefix is not None
        self._complaint = Once()

    def get(self, name: str) -> bytes | None:
        if self._reads:
            try:
                found = S3().get(f"{self.prefix}/{name}", _MAX_BYTES)
                return None if found is None else unsealed(name, found[0])
            except PermissionError:
                pass  # Without the right to list, S3 answers 403 for a missing key.
            except OSError as error:
                self._reads = False
                self._give_up(error)
        return None

    def put(self, name: str, value: bytes) -> None:
        if self._writes:
            try:
                S3().put(f"{self.prefix}/{name}", sealed(name, value))
            except OSError as error:
                self._give_up(error)

    def remove(self, name: str) -> None:
        if self._writes:
            with contextlib.suppress(OSError):
                S3().delete(f"{self.prefix}/{name}")

    def _give_up(self, error: OSError) -> None:
        self._writes = False
        self._complaint.log(
            f"Cannot keep indexes in {self.prefix}, so a machine with an empty cache will read the "
            f"files in full again. Check that the bucket exists and may be written. {error}"
        )
