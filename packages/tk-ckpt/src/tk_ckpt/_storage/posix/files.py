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
        fast = plain
        if len(data) >= _CHUNK:
            os.ftruncate(plain, len(data))  # Writes that extend a file cannot run in parallel.
            if direct:
                with contextlib.suppress(OSError):
                    fast = os.open(path, os.O_WRONLY | os.O_DIRECT)
                    stack.callback(os.close, fast)

        def write(begin: int, end: int) -> None:
            try:  # A direct write takes whole pages only, and some file systems refuse it.
                if fast != plain:
                    begin += os.pwrite(fast, data[begin : end - end % mmap.PAGESIZE], begin)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
            while begin < end:
                begin += os.pwrite(plain, data[begin:end], begin)

        jobs: list[Callable[[], None]] = [meanwhile]
        for begin in range(0, len(data), _CHUNK):
            jobs.append(functools.partial(write, begin, min(begin + _CHUNK, len(data))))
        run_all(lambda job: job(), jobs, _WRITERS if len(data) >= _CHUNK else 1)
        fsync(plain)
