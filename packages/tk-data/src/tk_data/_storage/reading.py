"""Reads bytes from any store, and tries again after a slow or broken reply."""

import io
from collections.abc import Iterable, Iterator

from tk_data._storage.local import Local
from tk_data._storage.retries import Tries
from tk_data._storage.s3 import S3
from tk_data._storage.store import File, Store
from tk_data._storage.urls import Urls


def store_of(url: str) -> Store:
    if "://" not in url:
        return Local()
    return S3() if url.startswith("s3://") else Urls()


def read(file: File, start: int, stop: int) -> bytes:
    return b"".join(chunks(file, start, stop))


def chunks(file: File, start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of bytes in pieces. After a broken reply, go on from where it broke."""
    tries = Tries(store := store_of(file.url))
    while start < stop:
        try:
            for chunk in store.chunks(file, start, stop):
                start += len(chunk)
                tries.succeeded()
                yield chunk
            if start < stop:
                raise ConnectionError(f"the reply ended {stop - start} bytes early")
        except Exception as error:
            tries.failed(error, f"read bytes {start} to {stop} of {file.url}")


class Stream(io.RawIOBase):
    """A file object over pieces of bytes. It reads less than is asked only at their end."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self._pieces, self._rest, self.position = iter(pieces), memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        taken = [self._rest[:size]]
        self._rest, size = self._rest[size:], size - len(taken[0])
        while size and (piece := next(self._pieces, None)) is not None:
            taken.append(memoryview(piece)[:size])
            self._rest, size = memoryview(piece)[size:], size - len(taken[-1])
        self.position += len(data := b"".join(taken))
        return data
