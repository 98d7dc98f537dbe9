"""The lock that keeps a second job out of a run folder.

It is `flock` on a file, since `lockf` ends when any code of the process closes that file, as
`copytree` does. The job may also delete the file, so on Linux the folder itself is marked too.
"""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import platform
import struct
import sys
from pathlib import Path

from tk_log._base.files import retrying, status
from tk_log._base.text import printable
from tk_log._base.waiting import Wait
from tk_log._format.folder import LOCK

logger = logging.getLogger("tk.log")

_WAIT_SECONDS = 110.0  # NFS keeps a dead node's locks for its lease, usually 90 s.
_RANGE = struct.Struct("hhqqi4x")  # Linux's struct flock: type, whence, start, length, pid.
_MARK = 1  # The byte of the folder that is ours. A Checkpointer in the same folder takes byte 0.

_locks: dict[Path, "Lock"] = {}


@functools.cache
def _forget_in_children() -> None:
    def forget() -> None:  # Or a loader's worker would hold the lock after its job is killed.
        while _locks:
            _locks.popitem()[1]._close()

    os.register_at_fork(after_in_child=forget)


class Lock:
    """Held from `acquire` until `release`, or until the process ends in any way."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: int | None = None
        self._folder: int | None = None

    def acquire(self) -> None:
        """Take the lock, or take it again if its file has been deleted or replaced."""
        _forget_in_children()
        if (earlier := _locks.get(self._directory, self)) is not self:
            earlier.release()  # Left by a Run that Ctrl-C caught starting or closing.
        _locks[self._directory] = self
        path = self._directory / LOCK
        if _is_same(self._file, path):
            return
        attempt = functools.partial(retrying, path, self._try)
        if not attempt():
            logger.warning("Waiting up to %.0f s for %s", _WAIT_SECONDS, self._describe())
            if not Wait(self._describe).until(attempt, _WAIT_SECONDS):
                raise RuntimeError(
                    f"Another live job is writing to {self._directory}: {self._holder()} still "
                    f"holds its lock after {_WAIT_SECONDS:.0f} s. Stop that job, or use another "
                    "folder. To look at a running job, use read_metrics or `tk-log show`."
                )
        assert self._file is not None
        with contextlib.suppress(OSError):  # The note is only for another job's messages.
            os.ftruncate(self._file, 0)
            os.pwrite(self._file, f"process {os.getpid()} on {platform.node()}\n".encode(), 0)

    def release(self) -> None:
        # Unlocked by name, as a child that was forked just now still shares the descriptors.
        with contextlib.suppress(OSError):
            if self._file is not None:
                fcntl.flock(self._file, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):
            if self._folder is not None:
                self._mark(fcntl.F_OFD_SETLK, fcntl.F_UNLCK)
        self._close()
        if _locks.get(self._directory) is self:
            del _locks[self._directory]

    def _try(self) -> bool:
        path = self._directory / LOCK
        self._file = _reopened(self._file, path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            logger.warning("Cannot lock %s (%s): start no second job in it.", path.parent, error)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Some file systems cannot lock a folder.
                self._folder = _reopened(self._folder, self._directory, os.O_RDONLY)
                # A folder takes only shared locks, so ask whether another job has one.
                if self._mark(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
                    fcntl.flock(self._file, fcntl.LOCK_UN)
                    return False
                self._mark(fcntl.F_OFD_SETLK, fcntl.F_RDLCK)
        return True

    def _mark(self, command: int, kind: int) -> int:
        assert self._folder is not None
        answer = fcntl.fcntl(self._folder, command, _RANGE.pack(kind, os.SEEK_SET, _MARK, 1, 0))
        return int(_RANGE.unpack(answer)[0])

    def _describe(self) -> str:
        return f"the lock on {self._directory}, which {self._holder()} holds."

    def _holder(self) -> str:
        note = b""
        with contextlib.suppress(OSError), (self._directory / LOCK).open("rb") as file:
            note = file.read(200).strip()
        return printable(note.decode(errors="replace")) or "another job"

    def _close(self) -> None:
        descriptors, self._file, self._folder = (self._file, self._folder), None, None
        for descriptor in descriptors:
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)


def _is_same(descriptor: int | None, path: Path) -> bool:
    with contextlib.suppress(OSError):
        if descriptor is not None and (found := status(path)):
            return os.path.samestat(found, os.fstat(descriptor))
    return False


def _reopened(descriptor: int | None, path: Path, flags: int) -> int:
    """Return `descriptor` if `path` still names its file, else a new one in its place."""
    if descriptor is not None and _is_same(descriptor, path):
        return descriptor
    new = os.open(path, flags, 0o666)
    if descriptor is None:
        return new
    os.dup2(new, descriptor, inheritable=False)
    os.close(new)
    return descriptor
