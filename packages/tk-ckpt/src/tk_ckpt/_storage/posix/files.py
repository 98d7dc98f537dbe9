"""Listing a folder, and writing a large file fast."""

import contextlib
import errno
import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

from tk_ckpt._base.threads import run_all
from tk_ckpt._common.files import fsync, refuse_dangling_link, retry
from tk_ckpt._common.files import make_folder as make_folder
from tk_ckpt._common.files import sync_folder as sync_folder

_CHUNK = 16 << 20
_WRITERS = 4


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
        fsync(plain)
