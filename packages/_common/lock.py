"""One writer per folder.

The lock is `flock` on a file. Unlike `lockf`, it holds against a second writer in this process, and
survives other code opening the file, as `copytree` does. The job might also delete that file, so
one byte of the folder itself is locked too, and `acquire` makes the file again.
"""

import contextlib
import errno
import fcntl
import functools
import os
import socket
import struct
import sys
from pathlib import Path

from . import logger
from .files import retry, status
from .text import printable
from .waiting import Wait

PATIENCE = 120.0  # Seconds. NFS keeps the locks of a dead node for its lease, some 90 s.
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length, pid.

_open_locks: set["Lock"] = set()


class LockedError(RuntimeError):
    """Another live job writes there."""


@functools.cache
def _close_in_children() -> None:
    """A loader's worker would otherwise keep the lock of a job that has been killed."""

    def close_all() -> None:
        for lock in list(_open_locks):
            lock.close()

    os.register_at_fork(after_in_child=close_all)


class Lock:
    """Held until `release`, or until the process ends in any way.

    Args:
        name: The lock's file in `directory`.
        byte: The byte of the folder to lock. tk-ckpt takes 0 and tk-log 1, so they can share one.
    """

    def __init__(self, directory: Path, name: str, byte: int) -> None:
        self._directory, self._file, self._byte = directory, directory / name, byte
        self._descriptors: dict[Path, int] = {}
        self._held = False

    def acquire(self, wait: bool = True) -> bool:
        """Take or renew the lock, and tell whether another writer may have had it meanwhile."""
        _close_in_children()
        _open_locks.add(self)
        if self._held and self._is_current(self._file):
            return False
        attempt = functools.partial(retry, self._file, self._try)
        if not attempt():
            if wait:
                logger.warning("Waiting up to %.0f s for %s.", PATIENCE, self._describe())
            if not (wait and Wait(self._describe).until(attempt, PATIENCE)):
                holder = self._holder()
                self.release()
                raise LockedError(
                    f"Another live job ({holder}) holds the lock on {self._directory} and is "
                    "writing there. Stop it, or use another folder."
                )
        with contextlib.suppress(OSError):  # The note only serves others' messages.
            note = f"process {os.getpid()} on {socket.gethostname()}\n"
            os.ftruncate(self._descriptors[self._file], 0)
            os.pwrite(self._descriptors[self._file], note.encode(), 0)
        self._held = True
        return True

    def rivals(self) -> list["Lock"]:
        """Return this process's other locks on the folder, for which it would wait in vain."""
        found = status(self._directory)
        return [lock for lock in _open_locks - {self} if lock._is_same(lock._directory, found)]

    def release(self) -> None:
        with contextlib.suppress(OSError, KeyError):  # A child that was just forked shares them.
            fcntl.flock(self._descriptors[self._file], fcntl.LOCK_UN)
        with contextlib.suppress(OSError, KeyError):
            self._lock_byte(fcntl.F_UNLCK)
        self.close()

    def close(self) -> None:
        self._held = False
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self._descriptors.popitem()[1])
        _open_locks.discard(self)

    def _describe(self) -> str:
        return f"the lock on {self._directory}, which another job holds ({self._holder()})"

    def _holder(self) -> str:
        with contextlib.suppress(OSError):
            if note := os.pread(self._descriptors[self._file], 200, 0).strip():
                return printable(note.decode(errors="replace"))
        return "unknown"

    def _try(self) -> bool:
        file = self._open(self._file, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):  # SMB answers with the second.
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            if not self._held:
                logger.warning(
                    "%s has no file locks, so a second job would go unnoticed.", self._directory
                )
        with contextlib.suppress(OSError):  # Not every file system can lock a folder.
            self._open(self._directory, os.O_RDONLY)
            if not self._lock_byte(fcntl.F_RDLCK):
                fcntl.flock(file, fcntl.LOCK_UN)  # The holder will want its file back.
                return False
        return True

    def _lock_byte(self, kind: int) -> bool:
        """Lock or unlock our byte of the folder, unless someone else has locked it.

        A folder takes only shared locks, so this asks first. The caller's `flock` keeps two jobs
        from asking at once.
        """
        if sys.platform == "linux":

            def call(command: int, kind: int) -> int:
                request = _FLOCK.pack(kind, os.SEEK_SET, self._byte, 1, 0)
                answer = fcntl.fcntl(self._descriptors[self._directory], command, request)
                return int(_FLOCK.unpack(answer)[0])

            if call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
                return False
            call(fcntl.F_OFD_SETLK, kind)
        return True

    def _open(self, path: Path, flags: int) -> int:
        """Return a descriptor of what `path` names now; the same as before if possible."""
        if not self._is_current(path):
            old, self._descriptors[path] = self._descriptors.get(path), os.open(path, flags, 0o666)
            if old is not None:
                with contextlib.suppress(OSError):
                    os.close(old)
        return self._descriptors[path]

    def _is_current(self, path: Path) -> bool:
        return self._is_same(path, status(path))

    def _is_same(self, path: Path, found: os.stat_result | None) -> bool:
        try:
            return found is not None and os.path.samestat(found, os.fstat(self._descriptors[path]))
        except (KeyError, OSError):
            return False
