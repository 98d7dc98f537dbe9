"""A folder of bounded size that processes share. Any of its files may vanish or rot at any time.

An entry is written under a lock as `NAME.partial`, and renamed. The kernel drops the lock of a
killed process, and whoever needs the entry next starts it again. Nothing is flushed to disk, so
readers check a checksum. Only its owner can read it, whoever may read the data.
"""

import contextlib
import fcntl
import functools
import hashlib
import io
import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Self

from tk_data._base.messages import Once
from tk_data._storage.local import read_and_close

_SETTING, _DEFAULT_GB = "TK_DATA_CACHE_GB", "32"
# Each part's share of the size, and the most entries in it, so that a scan stays quick. Indexes
# have room of their own, since they are small and take long to make.
_PARTS = {"indexes": (1 / 16, 2**21), "blocks": (15 / 16, 2**14)}
# Between two scans a process writes only this part of the free room, as others write too.
_WRITERS = 32
# A writer that has added nothing for this long may have been suspended, so nobody waits for it.
_STALLED_SECONDS = 60.0
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")


class BusyError(Exception):
    """Another thread or process is writing this entry."""


def entry_name(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Cache:
    def __init__(self, folder: Path, size: float, complaint: Once) -> None:
        share, most_entries = _PARTS[folder.name]
        self.folder, self._limit, self.complaint = folder, int(size * share), complaint
        self._least_charge = self._limit // most_entries
        self._allowance = 0  # What this process may write before it scans again.
        self.is_full = False  # Has been at some time.
        self._bytes_read = 0
        self._last_reads: dict[str, int] = {}  # `_bytes_read` at each entry's last read.
        with contextlib.suppress(OSError):
            folder.chmod(0o700)  # Release 0.2.0 let everyone read it.

    def read(self, name: str, size: int, start: int) -> bytes:
        """Read part of an entry. It is not kept open, or evicting it would free nothing."""
        self._last_reads[name] = self._bytes_read = self._bytes_read + size
        return read_and_close(f"{self.folder}/{name}", size, start)

    def get(self, name: str) -> bytes | None:
        """Return what `put` has stored, if it is still there and whole."""
        self.touch(name)
        with contextlib.suppress(OSError):
            return unsealed(name, (self.folder / name).read_bytes())
        return None

    def put(self, name: str, value: bytes) -> None:
        with contextlib.suppress(BusyError), Writer(self, name) as writer:
            writer.commit(sealed(name, value))

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def make_room(self, added: int, is_new: bool, evict: bool) -> None:
        """Account for a file that has just grown, and remove the entries that were used least."""
        self._allowance -= max(added, self._least_charge) if is_new else added
        if self._allowance >= 0:
            return
        entries = []
        for name in filter(_ENTRY.fullmatch, os.listdir(self.folder)):  # noqa: PTH208
            with contextlib.suppress(FileNotFoundError):
                status = (self.folder / name).stat()
                entries.append((status.st_mtime_ns, name, status.st_size))
        used = sum(max(size, self._least_charge) for _, _, size in entries)
        # Checkpoints may be on the same disk, so half of its room is left alone.
        stored = sum(size for _, _, size in entries)
        limit = min(self._limit, used + (shutil.disk_usage(self.folder).free - stored) // 2)
        if used > 0.95 * limit:
            self.is_full = True
            # Evicting blocks that are in use would fetch each again for every few samples.
            since = self._bytes_read - limit // 2
            self._last_reads = {n: at for n, at in self._last_reads.copy().items() if at > since}
            for _, name, size in sorted(entries):
                may_go = evict and used > 0.9 * limit and name not in self._last_reads
                if may_go and self._evict(name):
                    used -= max(size, self._least_charge)
            if used > limit or not evict:
                raise OSError(f"it may use only {max(limit, 0):,} bytes (see {_SETTING})")
        self._allowance = (limit - used) // _WRITERS

    def _evict(self, name: str) -> bool:
        with contextlib.suppress(OSError, BusyError):
            if name.endswith(".partial"):  # Only if its writer was killed.
                with Writer(self, name.removesuffix(".partial")) as abandoned:
                    return abandoned.file is not None
            (self.folder / name).unlink(missing_ok=True)
            return True
        return False


def open_caches(folder: str | os.PathLike[str] | None) -> tuple[Cache, Cache]:
    """Return the cache of indexes and that of blocks."""
    if folder is None:
        folder = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/tk/data"
    if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
        raise TypeError(f"cache must be the path of a local folder, not {folder!r}.")
    root = os.path.abspath(os.path.expanduser(folder))  # noqa: PTH100, PTH111 - there may be no home.
    setting = os.environ.get(_SETTING) or _DEFAULT_GB
    if not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?\s*", setting):
        raise ValueError(f"{_SETTING} must be a number of gigabytes, such as 50, not {setting!r}.")
    return _shared_caches(root, float(setting) * 1e9)


@functools.cache
def _shared_caches(root: str, size: float) -> tuple[Cache, Cache]:
    """All datasets of a process keep one account of a folder."""
    once = Once()
    return Cache(Path(root, "indexes"), size, once), Cache(Path(root, "blocks"), size, once)


class Writer:
    """Writes one entry. Entering raises `BusyError` if someone else is at it.

    If the cache takes no more, `memory` holds all that was written. An `optional` entry is dropped
    instead, pushes out no other, and is never busy.
    """

    def __init__(self, cache: Cache, name: str, optional: bool = False) -> None:
        self._cache, self._name, self._optional = cache, name, optional
        self._partial = cache.folder / f"{name}.partial"
        self.file: io.FileIO | None = None
        self.memory = bytearray()

    def __enter__(self) -> Self:
        try:
            if not (self._optional and self._cache.is_full):
                self._claim()
        except BusyError:
            if not self._optional:
                raise
        except OSError as error:
            self._give_up(error)
        return self

    def __exit__(self, *details: object) -> None:
        if file := self.file:
            self.file = None
            with contextlib.suppress(OSError), file:
                if self._is_partial(file):
                    self._partial.unlink()
                # Closing would not unlock it while a forked process has the descriptor too.
                fcntl.flock(file, fcntl.LOCK_UN)

    def write(self, data: bytes) -> None:
        if file := self.file:
            size = file.tell()
            try:
                file.truncate(size + len(data))  # First, so that other writers count it too.
                self._cache.make_room(len(data), not size, evict=not self._optional)
                if os.write(file.fileno(), data) < len(data):
                    raise OSError("the disk is full")
                return
            except OSError as error:
                self._give_up(error, size)
        if not self._optional:
            self.memory += data

    def commit(self, last: bytes) -> bool:
        """Write the last bytes, publish the entry, and tell whether it is in the cache."""
        self.write(last)
        if self.file:
            try:
                self._partial.replace(self._cache.folder / self._name)
            except OSError as error:
                self._give_up(error, self.file.tell())
        return self.file is not None

    def _claim(self) -> None:
        if not (folder := self._cache.folder).is_dir():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
        with contextlib.ExitStack() as unless_claimed:
            descriptor = os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o600)
            file = unless_claimed.enter_context(io.FileIO(descriptor, "r+"))
            if (status := os.fstat(descriptor)).st_mode & 0o077:  # It may be another user's.
                os.fchmod(descriptor, 0o600)
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.time() - status.st_mtime > _STALLED_SECONDS:
                    self._partial.unlink(missing_ok=True)  # The next try starts a new file.
                raise BusyError from None
            except OSError:
                pass  # No locks on this file system: two writers then write the same bytes.
            if not self._is_partial(file):
                raise BusyError  # Its writer finished after we had opened it.
            file.truncate(0)
            self.file = file
            unless_claimed.pop_all()

    def _is_partial(self, file: io.FileIO) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(file.fileno()), self._partial.stat())
        return False

    def _give_up(self, error: OSError, written: int = 0) -> None:
        # A file that is missing was deleted under us, and the next entry will do better.
        if not (self._optional or isinstance(error, FileNotFoundError)):
            self._cache.complaint.log(
                f"Cannot write to the data cache in {self._cache.folder.parent}: "
                f"{error.strerror or error}. The samples are the same, but files are read more "
                "often and blocks are held in each worker's memory. Pass cache= a folder on a "
                "local disk with room."
            )
        if self.file and not self._optional:
            with contextlib.suppress(OSError):  # The reader finds what is lost by its checksums.
                self.file.seek(0)
                self.memory += memoryview(self.file.readall())[:written]
        self.__exit__()


def sealed(name: str, value: bytes) -> bytes:
    """Append a checksum of an entry's name and value."""
    return value + zlib.crc32(value, zlib.crc32(name.encode())).to_bytes(4, "little")


def unsealed(name: str, data: bytes) -> bytes | None:
    return data[:-4] if data == sealed(name, data[:-4]) else None
