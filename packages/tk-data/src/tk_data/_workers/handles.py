"""Files and connections that a dataset opened before its workers were forked.

A forked process shares each open file's offset with its parent, so one worker's `seek` moves the
`read` of another. Each worker therefore opens those files again, under the same descriptors.
"""

import contextlib
import io
import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

from tk_data._base.messages import Messages, logger
from tk_data._base.references import package
from tk_data._base.search import THIS_PROCESS, Search

_DESCRIPTORS = Path("/proc/self/fd")
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
# Handles that no worker can take over, by package and class, each with a test that it is open.
_UNSAFE: dict[tuple[str, str], Any] = {
    ("h5py", "HLObject"): bool,
    ("lmdb", "Environment"): lambda environment: environment.path(),
    ("lmdb", "Transaction"): lambda transaction: transaction.id() is not None,
    ("sqlite3", "Connection"): lambda connection: connection.total_changes >= 0,
    ("sqlite3", "Cursor"): lambda cursor: cursor.connection.total_changes >= 0,
    ("cv2", "VideoCapture"): lambda video: video.isOpened(),
    ("socket", "socket"): lambda socket: socket.fileno() >= 0,
}


class OpenFile(NamedTuple):
    descriptor: int
    flags: int
    offset: int  # From before the fork, since the parent may move it afterwards.
    inode: int
    in_dataset: bool


def prepare_fork(reader: Any, messages: Messages) -> list[OpenFile]:
    """Warn of handles that workers cannot share, and return the files that they must reopen."""
    held: set[int] = set()
    for root, name in ((reader.dataset, "dataset"), (reader.collate_fn, "collate_fn")):
        search = Search(root, name, lambda kind: kind in _FILES or _open_test(kind) is not None)
        held |= search.integers  # Any of them may be a descriptor.
        # A dataset that keeps this process's id opens its handles again after a fork.
        knows_pid = os.getpid() in search.integers
        for value, path in search.found:
            # Each library has its own error for a handle that is closed, or in memory.
            with contextlib.suppress(Exception):
                if type(value) in _FILES:
                    held.add(value.fileno())
                elif _open_test(type(value))(value) and not (knows_pid or THIS_PROCESS in path):
                    messages.log(
                        f"`{path}` is an open {type(value).__name__}. Forked loader workers would "
                        "all use that one handle, and can get wrong data, crash or hang. Keep it "
                        "closed in the training process and open it on first use in __getitem__."
                    )
    return _open_files(held)


def reopen(files: list[OpenFile]) -> None:
    """In a forked worker, give each file an offset of its own. Buffers in front stay valid."""
    for file in files:
        link = _DESCRIPTORS / str(file.descriptor)
        try:
            if os.fstat(file.descriptor).st_ino != file.inode:
                continue  # Another thread closed it before the fork, and the number was reused.
            own = os.open(link, file.flags)  # This works for a deleted file too.
            os.lseek(own, file.offset, os.SEEK_SET)
            os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
            os.close(own)
        except OSError as error:
            if file.in_dataset and link.is_symlink():
                logger.warning(
                    "A loader worker cannot reopen %s (%s), so it shares that file's offset with "
                    "the other workers and can read wrong data. Open the file in __getitem__.",
                    link.readlink(),
                    error.strerror,
                )


def _open_files(held: set[int]) -> list[OpenFile]:
    """Return every regular file that is open for reading, whoever holds it.

    A file that is also open for writing may be a log, whose writers must go on sharing an offset.
    It counts only if the dataset holds it, and if it is not the standard output.
    """
    import fcntl  # Not on every system, but on each that can fork.

    files = []
    folder = _DESCRIPTORS if _DESCRIPTORS.is_dir() else Path("/dev/fd")
    for descriptor in map(int, os.listdir(folder)):  # noqa: PTH208 - a Path for each is slow.
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if descriptor <= 2 or not stat.S_ISREG(status.st_mode):
                continue
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            mode, in_dataset = flags & os.O_ACCMODE, descriptor in held
            if mode == os.O_RDONLY or (mode == os.O_RDWR and in_dataset and not _is_output(status)):
                # Leave out flags such as O_NOFOLLOW and O_TMPFILE, which concern the first opening.
                flags &= os.O_ACCMODE | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                files.append(OpenFile(descriptor, flags, offset, status.st_ino, in_dataset))
    return files


def _is_output(status: os.stat_result) -> bool:
    return any(os.path.samestat(status, os.fstat(descriptor)) for descriptor in (1, 2))


def _open_test(kind: type) -> Any:
    for base in kind.__mro__:
        name = package(base.__module__)
        # The classes of lmdb's C extension do not name their module.
        if test := _UNSAFE.get(("lmdb" if name == "builtins" else name, base.__name__)):
            return test
    return None
