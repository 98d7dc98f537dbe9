"""An unpacked block: its records, and a table with the place and the checksum of each.

An entry of the cache is the records, the table and a trailer. For a plain local file it has no
records, and the table points into that file. A record is checked each time that it is read.
"""

import array
import bisect
import contextlib
import struct
import zlib
from collections.abc import Callable

import numpy as np

from tk_data._storage.cache import Cache, Writer
from tk_data._storage.local import Descriptor
from tk_data._storage.store import CHUNK
from tk_data._storage.threads import stop_if_cancelled

Read = Callable[[int, int], bytes]  # Takes a size and a start, as `os.pread` does.
Record = bytes | tuple[bytes, int]  # One sample, or several and the place of one among them.

_ROW = struct.Struct("<QII")  # A record's start, size and CRC-32.
_TRAILER = struct.Struct("<III")  # The table's size and checksum, and the block's checksum.
# So many reads show that all of a block is wanted, and not a sample here and there.
_READS_BEFORE_PREFETCH = 8


class Packer:
    """Collects a block's records."""

    def __init__(self, writer: Writer, in_place: bool) -> None:
        self.writer, self._in_place = writer, in_place
        self._pending: list[bytes] = []
        self._written = self.size = self.samples = 0
        self._table, self._firsts = bytearray(), array.array("I")

    def add(self, start: int, record: bytes) -> None:
        """Add the record that is at `start` of the file, if the file is plain."""
        size = len(record)
        self._table += _ROW.pack(start if self._in_place else self.size, size, zlib.crc32(record))
        self.size += size
        self.samples += 1
        if not self._in_place:
            self._pending.append(record)
            if self.size - self._written >= CHUNK:
                stop_if_cancelled()
                self.writer.write(b"".join(self._pending))
                self._pending, self._written = [], self.size

    def add_several(self, record: bytes, samples: int) -> None:
        """Add a record of any number of samples. All of the block must be added in this way."""
        self._firsts.append(self.samples)
        self.add(0, record)
        self.samples += samples - 1

    def checksum(self) -> int:
        """Return a checksum of the records, which does not depend on where they lie."""
        return zlib.crc32(np.frombuffer(self._table, "<u8")[1::2].tobytes())

    def table(self) -> bytes:
        """Return a row for each record, the first sample of each if needed, and their count."""
        count = len(self._table) // _ROW.size
        return b"".join([self._table, self._firsts, count.to_bytes(4, "little")])

    def commit(self, checksum: int) -> bool:
        """Tell whether the block is now in the cache."""
        trailer = _TRAILER.pack(len(table := self.table()), zlib.crc32(table), checksum)
        return self.writer.commit(b"".join([*self._pending, table, trailer]))


class Records:
    """Reads records through `read`. `path` is their file, unless they take `memory` bytes."""

    def __init__(self, table: bytes, read: Read, path: str = "", memory: int = 0) -> None:
        self._table, self._read, self._path, self.memory = table, read, path, memory + len(table)
        self._end, self._reads = int.from_bytes(table[-4:], "little") * _ROW.size, 0
        self._firsts = array.array("I", table[self._end : -4])

    def get(self, sample: int) -> Record | None:
        """Return a sample's record, or `None` if its bytes are no longer what they were."""
        firsts = self._firsts
        number = bisect.bisect_right(firsts, sample) - 1 if firsts else sample
        start, size, checksum = _ROW.unpack_from(self._table, number * _ROW.size)
        self._reads += 1
        try:
            record = self._read(size, start)
            if self._reads == _READS_BEFORE_PREFETCH and self._path:
                first = _ROW.unpack_from(self._table)[0]
                last = _ROW.unpack_from(self._table, self._end - _ROW.size)[0]
                Descriptor(self._path).will_need(first, last + size - first)
        except OSError:
            return None
        if zlib.crc32(record) != checksum or len(record) != size:
            return None
        return (record, sample - firsts[number]) if firsts else record


def cached_table(cache: Cache, name: str, checksum: int) -> bytes | None:
    """Return the table of an entry, if that is whole and of the block with this checksum."""
    with contextlib.suppress(OSError, struct.error):
        end = (cache.folder / name).stat().st_size - _TRAILER.size
        size, *checksums = _TRAILER.unpack(cache.read(name, _TRAILER.size, end))
        table = cache.read(name, min(size, end), end - size)
        if table and checksums == [zlib.crc32(table), checksum]:
            cache.touch(name)
            return table
    return None
