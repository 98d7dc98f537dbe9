"""File-system calls that are durable, and that outlast the hiccups of a network file system."""

import contextlib
import errno
import functools
import logging
import math
import mmap
import os
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tk_ckpt._base.threads import run_all

logger = logging.getLogger("tk.ckpt")

Result = TypeVar("Result")

# What NFS, Lustre and FUSE report while a server restarts or the network drops out.
_PASSING = {
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EBUSY, errno.ESHUTDOWN),
    *(errno.ENOTCONN, errno.ECONNRESET, errno.ECONNABORTED, errno.ECONNREFUSED),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
}
_PAUSES = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 7, 15)  # Seconds before each further try.
_CHUNK = 16 << 20
_WRITERS = 4

_last_notice = -math.inf


def retry(path: Path, operation: Callable[[], Result]) -> Result:
    """Run an operation that is safe to repeat, and repeat it after errors that may pass."""
    global _last_notice
    pauses = iter(_PAUSES)
    while True:
        try:
            return operation()
        except OSError as error:
            if error.errno not in _PASSING or (pause := next(pauses, None)) is None:
                error.filename = error.filename or str(path)
                raise
            if time.monotonic() > _last_notice + 60:  # An outage hits many threads at once.
                _last_notice = time.monotonic()
                logger.warning(
                    "%s: %s. Trying again for up to %.0f s.", path, error.strerror, sum(_PAUSES)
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


def list_folder(folder: Path, only_folders: bool = False) -> list[str]:
    """Return the names in a folder; none if it does not exist."""

    def scan() -> list[str]:
        with os.scandir(folder) as items:
            return [item.name for item in items if not only_folders or item.is_dir()]

    try:
        return retry(folder, scan)
    except FileNotFoundError:
        refuse_dangling_link(folder)
        return []


def refuse_dangling_link(path: Path) -> None:
    """A link to a disk that is not mounted must not pass for a folder that is yet to be made."""
    for part in (path, *path.parents):
        if status(part) is not None:
            return
        if part.is_symlink():
            raise FileNotFoundError(
                f"{part} is a link to {part.readlink()}, which does not exist. Mount or make that "
                "folder, or remove the link."
            )


def sync_folder(folder: Path) -> None:
    def sync() -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
                raise
        finally:
            os.close(descriptor)

    retry(folder, sync)


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, durably."""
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


def write_file(
    path: Path, data: memoryview, meanwhile: Callable[[], None] = lambda: None, direct: bool = False
) -> None:
    """Write and flush a file. Direct I/O is faster, and evicts no training data from the cache."""
    # All of it is written again, since a second fsync would report success for lost pages.
    retry(path, lambda: _write_file(path, data, meanwhile, direct))


def _write_file(path: Path, data: memoryview, meanwhile: Callable[[], None], direct: bool) -> None:
    with contextlib.ExitStack() as stack:
        plain = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        stack.callback(os.close, plain)
        descriptors = [plain]
        if len(data) >= _CHUNK:
            os.ftruncate(plain, len(data))  # Writes that extend a file cannot run in parallel.
            if direct:
                with contextlib.suppress(OSError):
                    descriptors.insert(0, os.open(path, os.O_WRONLY | os.O_DIRECT))
                    stack.callback(os.close, descriptors[0])

        def write(begin: int, end: int) -> None:
            descriptor = descriptors[0]
            while begin < end:
                # A direct write takes whole pages only.
                stop = end if descriptor == plain else end - end % mmap.PAGESIZE
                if stop <= begin:
                    descriptor = plain
                    continue
                try:
                    begin += os.pwrite(descriptor, data[begin:stop], begin)
                except OSError as error:
                    if error.errno != errno.EINVAL or descriptor == plain:
                        raise
                    descriptor = plain

        jobs: list[Callable[[], None]] = [meanwhile]
        for begin in range(0, len(data), _CHUNK):
            jobs.append(functools.partial(write, begin, min(begin + _CHUNK, len(data))))
        run_all(lambda job: job(), jobs, _WRITERS if len(data) >= _CHUNK else 1)
        os.fsync(plain)
