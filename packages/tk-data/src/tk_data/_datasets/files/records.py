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
from tk_data._storage.descriptors import Descriptor
from tk_data._storage.store import CHUNK
from tk_data._storage.threads import stop_if_cancelled

Read = Callable[[int, int], bytes]  # Takes a size and a start, as `os.pread` does.
Record = bytes | tuple[bytes, int]  # One sample, or several and the place of one among them.

_ROW = struct.Struct("<QII")  # A record's start, size and CRC-32.
_unpack_row, _ROW_BYTES = _ROW.unpack_from, _ROW.size
_TRAILER = struct.Struct("<III")  # The table's size and checksum, and the block's checksum.
# So many reads show that all of a block is wanted, and not a sample here and there.
_READS_BEFORE_PREFETCH = 8


class Packer:
    """Collects a block's records. `writer` may be `None`, to get only the checksum."""

    def __init__(self, writer: Writer | None, in_place: bool) -> None:
        self._writer, self._in_place = writer, in_place
        self._pending: list[bytes] = []
        self._written = self.size = self.samples = 0
        self._table, self._firsts = bytearray(), array.array("I")

    @property
    def is_kept(self) -> bool:
        return self._writer is not None and self._writer.is_writing

    def add(self, start: int, record: bytes) -> None:
        """Add the record that is at `start` of the file, if the file is plain."""
        size = len(record)
        self._table += _ROW.pack(start if self._in_place else self.size, size, zlib.crc32(record))
        self.size += size
        self.samples += 1
        if not self._in_place:
            self._pending.append(record)
        if self.size - self._written >= CHUNK:
            self._flush()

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
        count = len(self._table) // _ROW_BYTES
        return b"".join([self._table, self._firsts, count.to_bytes(4, "little")])

    def commit(self, checksum: int) -> bool:
        """Tell whether the block is now in the cache."""
        table = self.table()
        self._pending += [table, _TRAILER.pack(len(table), zlib.crc32(table), checksum)]
        self._flush()
        return self._writer is not None and self._writer.commit()

    def _flush(self) -> None:
        stop_if_cancelled()
        if self._writer and self._pending:
            self._writer.write(b"".join(self._pending))
        self._pending, self._written = [], self.size


class Records:
    """Reads records through `read`. `path` is their file, unless they take `memory` bytes."""

    def __init__(self, table: bytes, read: Read, path: str = "", memory: int = 0) -> None:
        self._table, self._read, self._path, self.memory = table, read, path, memory + len(table)
        self._count = int.from_bytes(table[-4:], "little")
        self._firsts = array.array("I", table[self._count * _ROW_BYTES : -4])
        self._reads_to_prefetch = _READS_BEFORE_PREFETCH if path else 0
        self.descriptor: Descriptor | None = None  # Kept open for `read`.

    def get(self, sample: int) -> Record | None:
        """Return a sample's record, or `None` if its bytes are no longer what they were."""
        firsts = self._firsts
        number = bisect.bisect_right(firsts, sample) - 1 if firsts else sample
        start, size, checksum = _unpack_row(self._table, number * _ROW_BYTES)
        if self._reads_to_prefetch:
            self._count_read()
        try:
            record = self._read(size, start)
        except OSError:
            return None
        if zlib.crc32(record) != checksum or len(record) != size:
            return None
        return (record, sample - firsts[number]) if firsts else record

    def _count_read(self) -> None:
        self._reads_to_prefetch -= 1
        if not self._reads_to_prefetch:
            first = _unpack_row(self._table)[0]
            last, size, _ = _unpack_row(self._table, (self._count - 1) * _ROW_BYTES)
            with contextlib.suppress(OSError):
                (self.descriptor or Descriptor(self._path)).will_need(first, last + size - first)


def cached_table(cache: Cache, name: str, checksum: int) -> bytes | None:
    """Return the table of an entry, if that is whole and of the block with this checksum."""
    with contextlib.suppress(OSError, struct.error):
        end = cache.size(name) - _TRAILER.size
        size, *checksums = _TRAILER.unpack(cache.read(name, _TRAILER.size, end))
        table = cache.read(name, min(size, end), end - size)
        if table and checksums == [zlib.crc32(table), checksum]:
            cache.touch(name)
            return table
    return None
