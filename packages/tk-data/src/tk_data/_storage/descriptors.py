"""Reading from many local files at once, within the limit on open files."""

import contextlib
import io
import os
import resource
import weakref

from tk_data._storage.store import File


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
