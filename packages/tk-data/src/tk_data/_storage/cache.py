"""A folder of bounded size that processes share. Any of its files may vanish or rot at any time.

An entry is written under a lock as `NAME.partial`, and renamed. The kernel drops the lock of a
killed process, and whoever needs the entry next starts it again. Nothing is flushed to disk, so
readers check a checksum. Only its owner can read it, whoever may read the data.
"""

import contextlib
import fcntl
import functools
import hashlib
import math
import os
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Any, NamedTuple, Self

from tk_data._base.messages import Once
from tk_data._storage.descriptors import read_and_close

_SETTING, _DEFAULT_GB = "TK_DATA_CACHE_GB", 32
# Each entry is charged at least the limit divided by this, so that a scan stays quick.
_MOST_BLOCKS, _MOST_INDEXES = 2**14, 2**21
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
    def __init__(self, folder: Path, limit: int, most_entries: int, complaint: Once) -> None:
        self.folder, self._limit, self._least_charge = folder, limit, limit // most_entries
        self._allowance = 0  # What this process may write before it scans again.
        self.is_full = False  # Has been at some time.
        self._complaint = complaint
        self._bytes_read = 0
        self._last_reads: dict[str, int] = {}  # `_bytes_read` at each entry's last read.
        with contextlib.suppress(OSError):
            folder.chmod(0o700)  # Release 0.2.0 let everyone read it.

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def size(self, name: str) -> int:
        return os.stat(self.path(name)).st_size  # noqa: PTH116

    def read(self, name: str, size: int, start: int) -> bytes:
        """Read part of an entry. It is not kept open, or evicting it would free nothing."""
        self._last_reads[name] = self._bytes_read = self._bytes_read + size
        return read_and_close(self.path(name), size, start)

    def get(self, name: str) -> bytes | None:
        """Return what `put` has stored, if it is still there and whole."""
        with contextlib.suppress(OSError):
            if (value := unsealed(name, Path(self.path(name)).read_bytes())) is not None:
                self.touch(name)
                return value
        return None

    def put(self, name: str, value: bytes) -> None:
        with contextlib.suppress(BusyError), Writer(self, name) as writer:
            writer.put(value)

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path(name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def complain(self, error: OSError) -> None:
        self._complaint.log(
            f"Cannot write to the data cache in {self.folder.parent}: {error.strerror or error}. "
            "The samples are the same, but files are read more often and blocks are held in each "
            "worker's memory. Pass cache= a folder on a local disk with room."
        )

    def make_room(self, added: int, is_new: bool, evict: bool) -> None:
        """Account for a file that has just grown, and remove the entries that were used least."""
        self._allowance -= max(added, self._least_charge * is_new)
        if self._allowance >= 0:
            return
        entries = sorted(self._scan())
        used = sum(entry.charge for entry in entries)
        # Checkpoints may be on the same disk, so half of its room is left alone.
        stored = sum(entry.size for entry in entries)
        limit = min(self._limit, used + (shutil.disk_usage(self.folder).free - stored) // 2)
        if used > 0.95 * limit:
            self.is_full = True
            # Evicting blocks that are in use would fetch each again for every few samples.
            since = self._bytes_read - limit // 2
            self._last_reads = {
                name: at for name, at in self._last_reads.copy().items() if at > since
            }
            for entry in entries if evict else ():
                if used > 0.9 * limit and entry.name not in self._last_reads:
                    used -= entry.charge * self._evict(entry.name)
            if used > limit or not evict:
                raise OSError(f"it may use only {max(limit, 0):,} bytes (see {_SETTING})")
        self._allowance = (limit - used) // _WRITERS

    def _scan(self) -> list["_Entry"]:
        entries = []
        with os.scandir(self.folder) as listing:
            for item in listing:
                if _ENTRY.fullmatch(item.name):
                    with contextlib.suppress(FileNotFoundError):
                        size, used_at = item.stat().st_size, item.stat().st_mtime_ns
                        charge = max(size, self._least_charge)
                        entries.append(_Entry(used_at, item.name, size, charge))
        return entries

    def _evict(self, name: str) -> bool:
        try:
            if name.endswith(".partial"):
                with Writer(self, name.removesuffix(".partial")) as abandoned:
                    return abandoned.is_writing
            (self.folder / name).unlink(missing_ok=True)
        except (OSError, BusyError):
            return False
        return True


class _Entry(NamedTuple):
    used_at: int
    name: str
    size: int
    charge: int


class Caches:
    """Indexes have room of their own, since they are small and take long to make."""

    def __init__(self, root: Path, size: float) -> None:
        self._arguments, complaint = (root, size), Once()
        self.indexes = Cache(root / "indexes", int(size / 16), _MOST_INDEXES, complaint)
        self.blocks = Cache(root / "blocks", int(size * 15 / 16), _MOST_BLOCKS, complaint)

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared_caches, self._arguments


@functools.cache
def _shared_caches(root: Path, size: float) -> Caches:
    """All datasets of a process keep one account of a folder."""
    return Caches(root, size)


def open_caches(folder: str | os.PathLike[str] | None) -> Caches:
    if folder is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tk", "data")
    if not isinstance(folder, str | os.PathLike) or "://" in os.fspath(folder):
        raise TypeError(f"cache must be the path of a local folder, not {folder!r}.")
    root = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 - there may be no home.
    setting, size = os.environ.get(_SETTING) or _DEFAULT_GB, math.nan
    with contextlib.suppress(ValueError):
        size = float(setting) * 1e9
    if not 0 <= size < math.inf:
        raise ValueError(f"{_SETTING} must be a number of gigabytes, such as 50, not {setting!r}.")
    return _shared_caches(root, size)


class Writer:
    """Writes one entry. Entering raises `BusyError` if someone else is at it.

    If the cache takes no more, `memory` holds all that was written. An `optional` entry is dropped
    instead, and pushes out no other.
    """

    def __init__(self, cache: Cache, name: str, optional: bool = False) -> None:
        self._cache, self._name, self._optional = cache, name, optional
        self._partial = cache.folder / f"{name}.partial"
        self._descriptor: int | None = None
        self._size = 0
        self.memory = bytearray()

    def __enter__(self) -> Self:
        if self._optional and self._cache.is_full:
            return self
        try:
            if not self._cache.folder.is_dir():
                self._cache.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._cache.folder.mkdir(0o700, exist_ok=True)
            self._claim()
        except OSError as error:
            self._give_up(error)
        return self

    def __exit__(self, *details: object) -> None:
        self._release(remove=True)

    @property
    def is_writing(self) -> bool:
        return self._descriptor is not None

    def keep_alive(self) -> None:
        """Show that the entry is still being worked on."""
        if self.is_writing:
            self._cache.touch(self._partial.name)

    def write(self, data: bytes | bytearray) -> None:
        if (descriptor := self._descriptor) is not None:
            try:
                # Grown first, so that other writers count these bytes too.
                os.ftruncate(descriptor, self._size + len(data))
                self._cache.make_room(len(data), not self._size, evict=not self._optional)
                if os.pwrite(descriptor, data, self._size) < len(data):
                    raise OSError("the disk is full")
                self._size += len(data)
                return
            except OSError as error:
                self._give_up(error)
        if not self._optional:
            self.memory += data

    def commit(self) -> bool:
        """Publish the entry, and tell whether it is in the cache."""
        if self._descriptor is None:
            return False
        try:
            self._partial.replace(self._cache.folder / self._name)
        except OSError as error:
            self._give_up(error)
            return False
        self._release(remove=False)
        return True

    def put(self, value: bytes) -> None:
        """Write and publish a whole entry for `Cache.get`."""
        self.write(sealed(self._name, value))
        self.commit()

    def _claim(self) -> None:
        descriptor = os.open(self._partial, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if os.fstat(descriptor).st_mode & 0o077:  # It was there before, and may be another's.
                os.fchmod(descriptor, 0o600)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.time() - os.fstat(descriptor).st_mtime > _STALLED_SECONDS:
                    self._partial.unlink(missing_ok=True)  # The next try starts a new file.
                raise BusyError from None
            except OSError:
                pass  # No locks on this file system: two writers then write the same bytes.
            if not self._is_partial(descriptor):
                raise BusyError  # Its writer finished after we had opened it.
        except BaseException:
            os.close(descriptor)
            raise
        self._descriptor = descriptor
        os.ftruncate(descriptor, 0)

    def _is_partial(self, descriptor: int) -> bool:
        with contextlib.suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), self._partial.stat())
        return False

    def _give_up(self, error: OSError) -> None:
        if not self._optional:
            # A file that is missing was deleted under us, and the next entry will do better.
            if not isinstance(error, FileNotFoundError):
                self._cache.complain(error)
            with contextlib.suppress(OSError):  # The reader finds what is lost by its checksums.
                while self._descriptor is not None and len(self.memory) < self._size:
                    rest = self._size - len(self.memory)
                    if not (data := os.pread(self._descriptor, rest, len(self.memory))):
                        break
                    self.memory += data
        self._release(remove=True)

    def _release(self, remove: bool) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            if remove and self._is_partial(descriptor):
                self._cache.remove(self._partial.name)
            with contextlib.suppress(OSError):
                # Closing would not unlock it while a forked process has the descriptor too.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            with contextlib.suppress(OSError):
                os.close(descriptor)


def sealed(name: str, value: bytes) -> bytes:
    """Append a checksum of an entry's name and value."""
    return value + zlib.crc32(value, zlib.crc32(name.encode())).to_bytes(4, "little")


def unsealed(name: str, data: bytes) -> bytes | None:
    return data[:-4] if data == sealed(name, data[:-4]) else None
