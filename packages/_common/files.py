"""File-system calls that are durable, and that outlast the hiccups of a network file system."""

import contextlib
import ctypes
import errno
import math
import os
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from . import PACKAGE, logger

T = TypeVar("T")

# What NFS, Lustre and FUSE report while a server restarts or the network drops out.
TRANSIENT_ERRORS = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ESHUTDOWN),
    *(errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED, errno.ECONNREFUSED),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 7, 15)  # Seconds before each further try.
_MFD_CLOEXEC = 1

_last_notice = -math.inf


def retry(path: Path, operation: Callable[[], T]) -> T:
    """Run an operation that is safe to repeat, and repeat it after a transient error."""
    global _last_notice
    pauses = iter(PAUSES)
    while True:
        try:
            return operation()
        except OSError as error:
            if error.errno not in TRANSIENT_ERRORS or (pause := next(pauses, None)) is None:
                if error.errno and error.filename is None:
                    error.filename = str(path)
                raise
            if time.monotonic() > _last_notice + 60:  # An outage hits many threads at once.
                _last_notice = time.monotonic()
                logger.warning(
                    "%s: %s. Trying again for up to %.0f s.", path, error.strerror, sum(PAUSES)
                )
        time.sleep(pause)


def status(path: Path) -> os.stat_result | None:
    """Return None if nothing is there. `Path.exists` can take an I/O error for that, too."""
    try:
        return retry(path, path.stat)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(path: Path) -> bool:
    found = status(path)
    return found is not None and stat.S_ISDIR(found.st_mode)


def refuse_dangling_link(path: Path) -> None:
    """A link to a disk that is not mounted must not pass for a folder that is yet to be made."""
    for part in (path, *path.parents):
        if status(part) is not None:
            return
        if os.path.islink(part):  # noqa: PTH114 (unlike Path's, it bears a transient error)
            raise FileNotFoundError(
                f"{part} is a link to {part.readlink()}, which does not exist. Mount or make that "
                "folder, or remove the link."
            )


def fsync(descriptor: int) -> None:
    """Flush to disk, on a file system that can."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def sync_folder(folder: Path) -> None:
    """Flush the names in a folder to disk."""

    def sync() -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fsync(descriptor)
        finally:
            os.close(descriptor)

    with contextlib.suppress(PermissionError):  # A parent may allow writing and not listing.
        retry(folder, sync)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents durably. Other processes may be doing the same."""
    if is_folder(folder):
        return
    refuse_dangling_link(folder)
    make_folder(folder.parent)
    try:
        retry(folder, lambda: folder.mkdir(exist_ok=True))
    except FileExistsError:
        raise NotADirectoryError(f"{folder} is a file, and not a folder.") from None
    sync_folder(folder.parent)


def rename(source: Path, target: Path) -> None:
    try:
        retry(source, lambda: source.replace(target))
    except FileNotFoundError:
        # A rename can take effect and yet report an error. The second try then finds no source.
        if status(source) is not None or status(target) is None:
            raise


def replace_file(path: Path, data: bytes, writer: int = 0) -> None:
    """Replace a small file atomically and durably. Processes that may race differ in `writer`."""
    partial = path.with_name(f".{path.name}.{writer}.partial")

    def write() -> None:
        # All of it is written again, since a second fsync would report success for lost pages.
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            fsync(file.fileno())
        partial.replace(path)

    try:
        retry(path, write)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    sync_folder(path.parent)


def nameless_file() -> int:
    """Return the descriptor of a file for child processes to share, in memory where possible."""
    # A memfd does not count against the size of /dev/shm. conda's Python lacks os.memfd_create.
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    if create and (descriptor := create(PACKAGE.encode(), _MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
