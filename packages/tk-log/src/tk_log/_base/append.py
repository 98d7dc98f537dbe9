"""Files that grow by whole records, wherever a kill or an error falls."""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tk_log._common import logger
from tk_log._common.files import (
    TRANSIENT_ERRORS,
    fsync,
    make_folder,
    replace_file,
    retry,
    status,
    sync_folder,
)

T = TypeVar("T")


class AppendFile:
    """A file that grows by whole records.

    It has no buffer, so a kill loses nothing and a forked worker has nothing to write twice.
    """

    def __init__(self, path: Path) -> None:
        self._path, is_new = path, not status(path)
        self._file = retry(path, self._open)
        self._is_stale = False  # Whether the path must be opened again.
        self._is_synced = False  # A killed writer may have left data in the page cache.
        if is_new:
            sync_folder(path.parent)

    def __enter__(self) -> "AppendFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def write(self, data: bytes) -> None:
        """Append all of `data`, or none of it."""
        self._is_synced = False
        written = 0

        def write(file: io.FileIO) -> None:
            nonlocal written
            while written < len(data):
                written += file.write(data[written:])

        try:
            self._retrying(write)
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(self._path.stat().st_size - written)
            raise

    def truncate(self, size: int) -> None:
        self._retrying(lambda file: file.truncate(size))
        self._is_synced = False
        self.sync()

    def sync(self) -> None:
        if not self._is_synced:
            try:
                fsync(self._file.fileno())
            except OSError:
                # Linux now counts the pages as written, so a second fsync would do nothing.
                self._write_again()
            self._is_synced = True

    def put_back_if_replaced(self) -> None:
        """Make sure that the path still names this file, or further rows would go nowhere."""
        found, ours = status(self._path), self._retrying(lambda file: os.fstat(file.fileno()))
        if not found or not os.path.samestat(found, ours):
            logger.warning("%s was deleted or replaced while in use; writing it again.", self._path)
            self._write_again()

    def close(self) -> None:
        try:
            self.sync()
        finally:
            self._file.close()

    def _open(self) -> io.FileIO:
        return self._path.open("a+b", buffering=0)

    def _retrying(self, action: Callable[[io.FileIO], T]) -> T:
        def attempt() -> T:
            if self._is_stale:
                stale, self._file = self._file, self._open()
                self._is_stale = False
                with contextlib.suppress(OSError):
                    stale.close()
            try:
                return action(self._file)
            except OSError as error:
                self._is_stale = error.errno in TRANSIENT_ERRORS
                raise

        return retry(self._path, attempt)

    def _write_again(self) -> None:
        def read(file: io.FileIO) -> bytes:
            file.seek(0)
            return file.readall()

        data = self._retrying(read)
        make_folder(self._path.parent)
        replace_file(self._path, data)
        self._is_stale = True


def set_aside(path: Path, data: bytes) -> int:
    """Append `data` durably, and return the offset at which it starts.

    The caller removes it from its old place afterwards. If a kill came between the two, some or
    all of it is here already, and is not written twice.
    """
    with AppendFile(path) as file, retry(path, lambda: path.open("rb")) as reader:
        size = reader.seek(0, os.SEEK_END)
        reader.seek(max(0, size - len(data) - 1))
        end = reader.read() if size > len(data) else b"\n" + reader.read()
        first_line = data[: data.find(b"\n") + 1]
        for newline in (end.find(b"\n" + first_line), end.rfind(b"\n")):
            done = end[newline + 1 :]
            if newline >= 0 and data.startswith(done):
                file.write(data[len(done) :])
                return size - len(done)
        file.write(b"\n" + data)
        return size + 1
