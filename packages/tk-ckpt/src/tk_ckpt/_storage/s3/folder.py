"""Reading one checkpoint from a bucket, and telling damage from a fault on the way."""

import contextlib
import itertools
import time
from collections.abc import Callable, Hashable
from typing import Any

from tk_ckpt._base.threads import called_off
from tk_ckpt._base.url import Url
from tk_ckpt._common.s3 import Item, StoreError, TransientError, address, whole_size
from tk_ckpt._format.manifest import DATA_FILE, MANIFEST, MAX_BYTES, DamagedError, is_sealed
from tk_ckpt._storage.protocol import File, Folder
from tk_ckpt._storage.s3.index import files_of
from tk_ckpt._storage.s3.requests import THREADS, Requests, pauses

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
            file = S3File(self._requests, self.path, tried / MANIFEST, found[1])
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
        return S3File(self._requests, self.path, url, item)

    def _listing(self) -> dict[str, Item]:
        """One request describes a thousand files."""
        items = self._items
        if items is None:
            items = self._items = self._requests.listing(self.real_path()).files
        return items


class S3File(File):
    """Each read is a request of its own, unless it is made through `stream`."""

    def __init__(self, requests: Requests, checkpoint: Url, url: Url, item: Item) -> None:
        self._requests, self._checkpoint, self._url, self._item = requests, checkpoint, url, item
        self.stamp: Hashable = item.etag

    def read_into(self, offset: int, out: memoryview) -> None:
        with self.stream(offset + len(out)) as stream:
            stream.read_into(offset, out)

    def read_again(self, offset: int, out: memoryview, is_right: Callable[[], bool]) -> bool:
        """The stored bytes are wrong only if two more reads agree on them."""
        earlier = None
        for number, pause in enumerate(itertools.islice(pauses(), _READS)):
            # Other ranges each time, so that a fault at one place in a reply cannot agree.
            cut = len(out) * number // (_READS + 1)
            S3File.read_into(self, offset, out[:cut])  # Never from a stream.
            S3File.read_into(self, offset + cut, out[cut:])
            if is_right() or earlier == bytes(out):
                return is_right()
            earlier = bytes(out)
            time.sleep(pause)
        raise OSError(
            f"Cannot read {self._url}: {_READS} reads of the same range gave different bytes, so "
            "the network or a proxy changes them. Run the same command again when it is mended."
        )

    def stream(self, end: int) -> contextlib.AbstractContextManager[File]:
        stream = _Stream(self._requests, self._checkpoint, self._url, self._item, end)
        return contextlib.closing(stream)


class _Stream(S3File):
    """One thread's reads in rising order, from one reply. After a fault it asks for the rest."""

    def __init__(self, requests: Requests, checkpoint: Url, url: Url, item: Item, end: int) -> None:
        super().__init__(requests, checkpoint, url, item)
        self._end, self._position = end, 0
        self._body: Any = None

    def read_into(self, offset: int, out: memoryview) -> None:
        if called_off():
            raise InterruptedError(f"The read of {self._url} was called off.")
        done = 0

        def request(s3: Any) -> None:
            nonlocal done
            try:
                if self._body is None or self._position > offset + done:
                    self._ask(s3, offset + done)
                while done < len(out):
                    gap = offset + done - self._position
                    chunk = self._body.read(min(gap or len(out) - done, _CHUNK))
                    if not chunk:
                        raise TransientError("a reply ends early")
                    self._position += len(chunk)
                    if not gap:
                        out[done : done + len(chunk)] = chunk
                        done += len(chunk)
            except BaseException:
                self.close()
                raise

        try:
            if out:
                self._requests.send("read", self._url, request)
        except StoreError as error:
            if error.code not in ("NoSuchKey", "InvalidRange"):
                raise
            reason = "is missing" if error.code == "NoSuchKey" else "has been cut short"
            raise DamagedError(self._checkpoint, f"{self._url.name} {reason}") from None

    def _ask(self, s3: Any, begin: int) -> None:
        self.close()
        reply = s3.get_object(**address(self._url), Range=f"bytes={begin}-{self._end - 1}")
        self._body = reply["Body"]
        self._position = begin if "ContentRange" in reply else 0  # A proxy may send all of it.
        if (size := whole_size(reply)) != self._item.size:
            reason = f"{self._url.name} has {size} bytes, not {self._item.size}"
            raise DamagedError(self._checkpoint, reason)

    def close(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()
