"""Reading one checkpoint's files, and telling damage from an error that may pass."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Hashable
from pathlib import Path

from tk_ckpt._common.files import T, refuse_dangling_link, retry, status
from tk_ckpt._format.manifest import DATA_FILE, MANIFEST, MAX_BYTES, DamagedError
from tk_ckpt._storage.posix.files import list_folder
from tk_ckpt._storage.protocol import File, Folder


class PosixFolder(Folder):
    path: Path

    def __init__(self, path: Path, listed_step: int | None) -> None:
        self.path, self.listed_step = path, listed_step

    def exists(self) -> bool:
        return status(self.path) is not None

    def has_data(self) -> bool:
        return any(map(DATA_FILE.fullmatch, list_folder(self.path)))

    def read_manifest(self, limit: int | None = None) -> bytes:
        def read() -> bytes:
            descriptor, found = _open(self.path, MANIFEST)
            with os.fdopen(descriptor, "rb") as file:
                if found.st_size > MAX_BYTES:
                    reason = f"{MANIFEST} is over the limit of {MAX_BYTES} bytes"
                    raise DamagedError(self.path, reason)
                return file.read(limit)

        return _reading(self.path / MANIFEST, read)

    def open(self, name: str, size: int) -> File:
        return _PosixFile(self.path, name, size)


class _PosixFile(File):
    """It stays readable when a writer deletes the checkpoint, except on NFS."""

    def __init__(self, folder: Path, name: str, size: int) -> None:
        self._folder, self._name, self._size = folder, name, size
        self._path = folder / name
        self._descriptor, self.stamp = _reading(self._path, self._open)

    def _open(self) -> tuple[int, Hashable]:
        descriptor, found = _open(self._folder, self._name)
        if found.st_size != self._size:
            os.close(descriptor)
            reason = f"{self._name} has {found.st_size} bytes, not {self._size}"
            raise DamagedError(self._folder, reason)
        return descriptor, (found.st_ino, found.st_mtime_ns, found.st_ctime_ns)

    def read_into(self, offset: int, out: memoryview) -> None:
        failed = False

        def read() -> None:
            nonlocal failed
            if failed:  # A stale NFS handle stays stale. Other threads still use the number.
                fresh, _ = self._open()
                os.dup2(fresh, self._descriptor, inheritable=False)
                os.close(fresh)
            failed, done = True, 0
            while done < len(out):
                if not (count := os.preadv(self._descriptor, [out[done:]], offset + done)):
                    raise OSError(errno.EIO, "It ends early")  # Opening it again shows why.
                done += count

        _reading(self._path, read)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with contextlib.suppress(OSError):  # Nothing was written, so nothing is lost.
                os.close(descriptor)


def _reading(path: Path, operation: Callable[[], T]) -> T:
    """Like `retry`. A link to itself is damage, and so is a file system's own failed checksum."""
    try:
        return retry(path, operation)
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.EBADMSG):
            raise
        raise DamagedError(path.parent, f"{path.name} cannot be read ({error.strerror})") from error


def _open(folder: Path, name: str) -> tuple[int, os.stat_result]:
    descriptor = _open_unless_missing(folder, name)
    try:
        found = os.fstat(descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise DamagedError(folder, f"{name} is not a regular file")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, found


def _open_unless_missing(folder: Path, name: str) -> int:
    """A file is surely missing only if a second try and its folder's listing both say so."""
    for _ in range(2):
        with contextlib.suppress(FileNotFoundError):
            return os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block.
    if name not in list_folder(folder):
        raise DamagedError(folder, f"{name} is missing")
    refuse_dangling_link(folder / name)
    raise OSError(errno.ESTALE, "It is listed, but cannot be opened")
