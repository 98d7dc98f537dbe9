"""Reading one checkpoint from a bucket, and telling damage from a fault on the way."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

from tk_ckpt._base.threads import called_off
from tk_ckpt._base.url import Url
from tk_ckpt._common.s3 import Item, address, whole_size
from tk_ckpt._common.s3_retries import StoreError, TransientError
from tk_ckpt._format.manifest import DATA_FILE, MANIFEST, MAX_BYTES, DamagedError, is_sealed
from tk_ckpt._storage.protocol import File, Folder
from tk_ckpt._storage.s3.index import files_of
from tk_ckpt._storage.s3.requests import THREADS, Requests

_READS = 6  # Of bytes that fail their checksum in a new way each time.
_CHUNK = 256 << 10  # urllib3 copies what it reads, so keep that in the CPU's cache.


class S3Folder(Folder):
    """`path` may be `ROOT/step-N`, which is only a name; `files` is where the objects are."""

    path: Url
    connections = THREADS

    def __init__(
        self, requests: Requests, path: Url, listed_step: int | None, files: Url | None = None
    ) -> None:
        self._requests, self.path, self.listed_step = requests, path, listed_step
        self._files = files
        self._items: dict[str, Item] | None = None

    def real_path(self) -> Url:
        self._files = self._files or files_of(self._requests, self.path) or self.path
        return self._files

    def exists(self) -> bool:
        files = files_of(self._requests, self.path)
        self._files, self._items = files or self._files, None
        # One that the head lists exists even if all its files are lost: that is damage.
        return files is not None and (files != self.path or bool(self._listing()))

    def has_data(self) -> bool:
        return any(map(DATA_FILE.fullmatch, self._listing()))

    def read_manifest(self, limit: int | None = None) -> bytes:
        self._items, tried = None, self.real_path()
        found = self._requests.get(tried / MANIFEST, limit or MAX_BYTES + 1)
        if found is None and self.exists() and self.real_path() != tried:  # It was saved again.
            return self.read_manifest(limit)
        if found is None:
            raise DamagedError(self.path, f"{MANIFEST} is missing")
        if len(raw := found[0]) > MAX_BYTES:
            raise DamagedError(self.path, f"{MANIFEST} is over the limit of {MAX_BYTES} bytes")
        if limit is None and raw and not is_sealed(raw):
            copy = memoryview(bytearray(raw))
            file = S3File(self._requests, self.path, tried / MANIFEST, *found[1])
            file.read_again(0, copy, lambda: is_sealed(bytes(copy)))
            return bytes(copy)
        return raw

    def is_replaced(self, raw: bytes) -> bool:
        return not self.exists() or super().is_replaced(raw)

    def open(self, name: str, size: int) -> File:
        url, item = self.real_path() / name, self._listing().get(name)
        if item is None or item.size != size:  # A listing has no checksum, so ask again.
            item = self._requests.describe(url)
        if item is None:
            raise DamagedError(self.path, f"{name} is missing")
        if item.size != size:
            raise DamagedError(self.path, f"{name} has {item.size} bytes, not {size}")
        return S3File(self._requests, self.path, url, *item)

    def _listing(self) -> dict[str, Item]:
        """One request describes a thousand files."""
        items = self._items
        if items is None:
            items = self._items = self._requests.listing(self.real_path()).files
        return items


@dataclass
class S3File(File):
    """Each read is a request, but a `stream` takes one. After a fault it asks for the rest."""

    requests: Requests
    checkpoint: Url
    url: Url
    size: int
    stamp: Hashable
    end: int = 0  # Where it ends, if it is a stream.
    _body: Any = field(default=None, init=False)
    _position: int = 0

    def stream(self, end: int) -> contextlib.AbstractContextManager[File]:
        return contextlib.closing(replace(self, end=end))

    def read_into(self, offset: int, out: memoryview) -> None:
        if offset + len(out) > self.end:
            with self.stream(offset + len(out)) as stream:
                return stream.read_into(offset, out)
        if called_off():
            raise InterruptedError(f"The read of {self.url} was called off.")

        def request(s3: Any) -> None:
            try:
                if self._body is None or self._position > offset:
                    self._ask(s3, offset)
                while (done := self._position - offset) < len(out):  # Negative in a gap.
                    wanted = -done if done < 0 else len(out) - done
                    if not (chunk := self._body.read(min(wanted, _CHUNK))):
                        raise TransientError("a reply ends early")
                    self._position += len(chunk)
                    if done >= 0:
                        out[done : done + len(chunk)] = chunk
            except BaseException:
                self.close()
                raise

        try:
            if out:
                self.requests.send("read", self.url, request)
        except StoreError as error:
            if error.code not in ("NoSuchKey", "InvalidRange"):
                raise
            reason = "is missing" if error.code == "NoSuchKey" else "has been cut short"
            raise DamagedError(self.checkpoint, f"{self.url.name} {reason}") from None

    def read_again(self, offset: int, out: memoryview, is_right: Callable[[], bool]) -> bool:
        """The stored bytes are wrong only if two more reads agree on them."""
        file, earlier = replace(self, end=0), None
        for number in range(_READS):
            # Other ranges each time, so that a fault at one place in a reply cannot agree.
            cut = len(out) * number // (_READS + 1)
            file.read_into(offset, out[:cut])
            file.read_into(offset + cut, out[cut:])
            if is_right() or earlier == bytes(out):
                return is_right()
            earlier = bytes(out)
        raise OSError(
            f"Cannot read {self.url}: {_READS} reads of the same range gave different bytes, so "
            "the network or a proxy changes them. Run the same command again when it is mended."
        )

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    def _ask(self, s3: Any, begin: int) -> None:
        self.close()
        reply = s3.get_object(**address(self.url), Range=f"bytes={begin}-{self.end - 1}")
        self._body = reply["Body"]
        self._position = begin if "ContentRange" in reply else 0  # A proxy may send all of it.
        if (size := whole_size(reply)) != self.size:
            reason = f"{self.url.name} has {size} bytes, not {self.size}"
            raise DamagedError(self.checkpoint, reason)
