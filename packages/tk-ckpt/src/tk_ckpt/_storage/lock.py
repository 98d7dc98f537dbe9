"""One writer per folder.

`flock` binds an open file, not a process. So unlike `lockf` it holds against a second writer in
this process, and survives other code opening the file. Forked children must let go of it.
"""

import contextlib
import errno
import fcntl
import functools
import logging
import os
import socket
from pathlib import Path

logger = logging.getLogger("tk.ckpt")

_held: dict["Lock", int] = {}


@functools.cache
def _release_in_children() -> None:
    def close_all() -> None:
        while _held:
            os.close(_held.popitem()[1])

    os.register_at_fork(after_in_child=close_all)


class Lock:
    """Held until `release`, or until the process ends in any way."""

    def __init__(self, directory: Path) -> None:
        _release_in_children()
        descriptor = _held[self] = os.open(directory / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip()
            self.release()
            raise RuntimeError(
                f"Another live job ({holder or 'unknown'}) holds the lock on {directory} and is "
                "writing checkpoints there. Stop it, leave its `with` block, or use another folder."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                self.release()
                raise
            logger.warning("%s has no file locks, so a second job would go unnoticed.", directory)
        with contextlib.suppress(OSError):  # The note only serves the message above.
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())

    def release(self) -> None:
        if (descriptor := _held.pop(self, None)) is not None:
            with contextlib.suppress(OSError):  # A child that was just forked may still share it.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
