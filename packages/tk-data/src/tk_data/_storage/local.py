"""Files on a disk or a network file system, read within the limit on open files."""

import contextlib
import glob
import io
import os
import resource
import stat
import weakref
from collections.abc import Iterator
from pathlib import Path

from tk_data._common.files import TRANSIENT_ERRORS
from tk_data._storage.store import CHUNK, File, changed, is_hidden


class Local:
    def stat(self, urls: list[str]) -> list[File | None]:
        return [_stat(url) for url in urls]

    def glob(self, pattern: str) -> list[File]:
        # Path.glob would match hidden files, and would not follow links under `**`.
        paths = glob.glob(pattern, recursive=True)  # noqa: PTH207
        return [file for file in self.stat(paths) if file]

    def walk(self, folder: str) -> list[File]:
        if not Path(folder).is_dir():
            return []
        paths = []
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            folders[:] = [name for name in folders if not is_hidden(name)]
            paths += [f"{parent}/{name}" for name in names if not is_hidden(name)]
        return [file for file in self.stat(paths) if file]

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        with Path(file.url).open("rb", buffering=0) as opened:
            opened.seek(start)
            while start < stop:
                if not (chunk := opened.read(min(CHUNK, stop - start))):
                    raise changed(file)
                start += len(chunk)
                yield chunk

    def is_transient(self, error: Exception) -> bool:
        return getattr(error, "errno", None) in TRANSIENT_ERRORS


def _stat(name: str) -> File | None:
    path = Path(name).absolute()
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if path.is_symlink():
            raise FileNotFoundError(f"{path} links to {path.readlink()}, which is gone.") from None
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return File(str(path), status.st_size, version_of(status))


def version_of(status: os.stat_result) -> str:
    # `cp -p` and rsync put the modification time back, but nothing can do that to ctime.
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"


def _raise(error: OSError) -> None:
    raise error


class Descriptor(io.FileIO):
    """Closes when it is dropped. Any thread or forked process may read it."""

    # A C function, in which no Ctrl-C can be lost. It also spares the warning of an unclosed file.
    __del__ = io.FileIO.close

    def may_stay_open(self) -> bool:
        """All datasets together leave half of the process's descriptors to the rest of it."""
        return not 0 < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 <= self.fileno()

    def read_at(self, size: int, start: int) -> bytes:
        return os.pread(self.fileno(), size, start)

    def will_need(self, start: int, size: int) -> None:
        """Ask the kernel to read a range in the background."""
        with contextlib.suppress(OSError, AttributeError):  # macOS has no such call.
            os.posix_fadvise(self.fileno(), start, size, os.POSIX_FADV_WILLNEED)


# The process's one descriptor of each file that is in use.
shared: weakref.WeakValueDictionary[File, Descriptor] = weakref.WeakValueDictionary()


def open_shared(file: File) -> Descriptor:
    return shared.get(file) or shared.setdefault(file, Descriptor(file.url))


def read_and_close(path: str, size: int, start: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)
