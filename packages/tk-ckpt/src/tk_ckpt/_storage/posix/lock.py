"""One writer per folder.

The lock is `flock` on the file `.lock`. Unlike `lockf`, it holds against a second writer in this
process, and survives other code opening the file, as `copytree` does. The job might also delete
that file, so one byte of the folder itself is locked too, and each save makes the file again.
"""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import socket
import struct
import sys
import time
from pathlib import Path

from tk_ckpt._base.waiting import Wait
from tk_ckpt._storage.posix.files import retry, status
from tk_ckpt._storage.protocol import LockedError

logger = logging.getLogger("tk.ckpt")

_PATIENCE = 120.0  # Seconds. NFS keeps the locks of a dead node for its lease, some 90 s.
_FOLDER_BYTE = 0  # tk-log locks byte 1, so that a Run can share the folder.
_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length, pid.

_open_locks: set["Lock"] = set()


@functools.cache
def _close_in_children() -> None:
    """A loader's worker would otherwise keep the lock of a job that has been killed."""

    def close_all() -> None:
        for lock in list(_open_locks):
            lock.close()

    os.register_at_fork(after_in_child=close_all)


class Lock:
    """Held until `release`, or until the process ends in any way."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._file = directory, directory / ".lock"
        self._descriptors: dict[Path, int] = {}
        self._held = False

    def acquire(self, wait: bool) -> bool:
        """Take or renew the lock, and tell whether another writer may have had it meanwhile."""
        _close_in_children()
        _open_locks.add(self)
        before = self._held and self._is_current(self._file)
        if not retry(self._file, self._try):
            self._wait_for_holder(wait)
        if not before:
            with contextlib.suppress(OSError):  # The note only serves others' messages.
                os.ftruncate(self._descriptors[self._file], 0)
                note = f"process {os.getpid()} on {socket.gethostname()}\n"
                os.write(self._descriptors[self._file], note.encode())
        self._held = True
        return not before

    def release(self) -> None:
        with contextlib.suppress(OSError, KeyError):  # A child that was just forked shares them.
            fcntl.flock(self._descriptors[self._file], fcntl.LOCK_UN)
        with contextlib.suppress(OSError, KeyError):
            _lock_byte(self._descriptors[self._directory], fcntl.F_UNLCK)
        self.close()

    def close(self) -> None:
        self._held = False
        while self._descriptors:
            with contextlib.suppress(OSError):
                os.close(self._descriptors.popitem()[1])
        _open_locks.discard(self)

    def _wait_for_holder(self, wait: bool) -> None:
        if any(other._held and other._is_at(self._directory) for other in _open_locks - {self}):
            self.release()
            raise LockedError(
                f"Another live job (process {os.getpid()}, this one) holds the lock on "
                f"{self._directory}. Leave the `with` block of the earlier Checkpointer first."
            )
        if wait:
            logger.warning("Waiting up to %.0f s for %s.", _PATIENCE, self._describe())
            waiting = Wait(self._describe)
            while waiting.elapsed < _PATIENCE:
                time.sleep(0.1)
                if retry(self._file, self._try):
                    return
                waiting.check()
        holder = self._holder()
        self.release()
        raise LockedError(
            f"Another live job ({holder}) holds the lock on {self._directory} and is writing "
            "checkpoints there. Stop it, or use another folder."
        )

    def _describe(self) -> str:
        return f"the lock on {self._directory}, which another job holds ({self._holder()})"

    def _holder(self) -> str:
        with contextlib.suppress(OSError):
            if note := os.pread(self._descriptors[self._file], 200, 0).strip():
                return repr(note.decode(errors="replace"))[1:-1]
        return "unknown"

    def _try(self) -> bool:
        file = self._open(self._file, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            if not self._held:
                logger.warning(
                    "%s has no file locks, so a second job would go unnoticed.", self._directory
                )
        folder = self._open(self._directory, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Not every file system can lock a folder.
            if not _lock_byte(folder, fcntl.F_RDLCK):
                fcntl.flock(file, fcntl.LOCK_UN)  # The holder will want its file back.
                return False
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

    def _is_at(self, directory: Path) -> bool:
        return self._is_same(self._directory, status(directory))

    def _is_same(self, path: Path, found: os.stat_result | None) -> bool:
        try:
            return found is not None and os.path.samestat(found, os.fstat(self._descriptors[path]))
        except (KeyError, OSError):
            return False


def _lock_byte(folder: int, kind: int) -> bool:
    """Lock or unlock our byte of a folder, unless someone else has locked it.

    A folder takes only shared locks, so this asks first. The caller's `flock` keeps two jobs
    from asking at once.
    """
    if sys.platform == "linux":

        def call(command: int, kind: int) -> int:
            request = _FLOCK.pack(kind, os.SEEK_SET, _FOLDER_BYTE, 1, 0)
            return int(_FLOCK.unpack(fcntl.fcntl(folder, command, request))[0])

        if call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK) != fcntl.F_UNLCK:
            return False
        call(fcntl.F_OFD_SETLK, kind)
    return True
