"""Reading from many local files at once, within the limit on open files."""

import contextlib
import functools
import io
import os
import resource
from collections.abc import Callable


class _Descriptor(io.FileIO):
    # A C function, in which no Ctrl-C can be lost. It also spares the warning of an unclosed file.
    __del__ = io.FileIO.close


class OpenFile:
    """Reads at any offset, from any thread or forked process. It closes when it is dropped."""

    def __init__(self, path: str) -> None:
        self._path, self._kept = path, _Descriptor(path)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if 0 < most // 2 <= self._kept.fileno():  # The other half is for the rest of the program.
            self._kept.close()

    def read(self, start: int, size: int) -> bytes:
        """Return fewer bytes than `size` only at the end of the file."""
        opened = _Descriptor(self._path) if self._kept.closed else self._kept
        return os.pread(opened.fileno(), size, start)

    def reader(self) -> Callable[[int, int], bytes]:
        """Return a faster `read`, which takes the size first. Keep this object while using it."""
        if self._kept.closed:
            return lambda size, start: self.read(start, size)
        return functools.partial(os.pread, self._kept.fileno())

    def size(self) -> int:
        opened = _Descriptor(self._path) if self._kept.closed else self._kept
        return os.fstat(opened.fileno()).st_size

    def will_need(self, start: int, size: int) -> None:
        """Ask the kernel to read a range in the background."""
        if hasattr(os, "posix_fadvise") and not self._kept.closed:
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._kept.fileno(), start, size, os.POSIX_FADV_WILLNEED)
