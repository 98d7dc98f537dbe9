"""Indexes in a bucket, so that a machine with an empty disk need not read every file again."""

from typing import Any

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
        self._failed: set[str] = set()  # The actions that are not tried again.
        self._complaint = Once()

    def get(self, name: str) -> bytes | None:
        found = self._try("get", name, _MAX_BYTES)
        return unsealed(name, found[0]) if found else None

    def put(self, name: str, value: bytes) -> None:
        self._try("put", name, sealed(name, value))

    def remove(self, name: str) -> None:
        self._try("delete", name)

    def _try(self, action: str, name: str, *arguments: Any) -> Any:
        try:
            if self.prefix and not self._failed & {action, "get"}:
                return getattr(S3(), action)(f"{self.prefix}/{name}", *arguments)
        except OSError as error:
            # Without the right to list, S3 answers 403 for a missing key.
            if not (action == "get" and isinstance(error, PermissionError)):
                self._failed.add(action)
                self._complaint.log(
                    f"Cannot keep indexes in {self.prefix}, so a machine with an empty cache will "
                    f"read all files again. Check that the bucket may be written. {error}"
                )
        return None
