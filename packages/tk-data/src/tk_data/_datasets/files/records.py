"""An unpacked block: its records, and a table with the place and the checksum of each.

An entry of the cache is the records, the table and a trailer. For a plain local file it has no
records, and the table points into that file. A record is checked each time that it is read.
"""

import struct
import zlib
from collections.abc import Callable

import numpy as np

from tk_data._storage.cache import Writer
from tk_data._storage.descriptors import OpenFile
from tk_data._storage.store import CHUNK

_ROW = struct.Struct("<QII")  # A record's start, size and CRC-32.
_unpack_row, _ROW_BYTES = _ROW.unpack_from, _ROW.size
_TRAILER = struct.Struct("<II")  # The block's checksum, and the table's.
# So many reads show that all of a block is wanted, and not a sample here and there.
_READS_BEFORE_PREFETCH = 8


class Packer:
    """Collects a block's records. `writer` may be `None`, to get only the checksum."""

    def __init__(self, writer: Writer | None, in_place: bool) -> None:
        self._writer, self._in_place = writer, in_place
        self._pending: list[bytes] = []
        self._written = self.size = self.samples = 0
        self.table = bytearray()
        self.cancelled = False  # Another thread may set this.

    @property
    def is_kept(self) -> bool:
        return self._writer is not None and self._writer.is_writing

    def add(self, start: int, record: bytes) -> None:
        """Add the record that is at `start` of the file, if the file is plain."""
        size = len(record)
        self.table += _ROW.pack(start if self._in_place else self.size, size, zlib.crc32(record))
        self.size += size
        self.samples += 1
        if not self._in_place:
            self._pending.append(record)
        if self.size - self._written >= CHUNK:
            self._flush()

    def checksum(self) -> int:
        """Return a checksum of the records, which does not depend on where they lie."""
        return zlib.crc32(np.frombuffer(self.table, "<u8")[1::2].tobytes())

    def commit(self, checksum: int) -> bool:
        """Tell whether the block is now in the cache."""
        self._pending += [bytes(self.table), _TRAILER.pack(checksum, zlib.crc32(self.table))]
        self._flush()
        return self._writer is not None and self._writer.commit()

    def _flush(self) -> None:
        if self.cancelled:
            raise InterruptedError
        if self._writer and self._pending:
            self._writer.write(b"".join(self._pending))
        self._pending, self._written = [], self.size


class Memory:
    """Stands in for a file of the cache."""

    def __init__(self, data: bytearray) -> None:
        self._data = memoryview(data)

    def reader(self) -> Callable[[int, int], bytes]:
        data = self._data
        return lambda size, start: data[start : start + size].tobytes()

    def will_need(self, start: int, size: int) -> None:
        pass


class Records:
    def __init__(self, source: OpenFile | Memory, table: bytes, in_memory: int = 0) -> None:
        self._source, self._table, self._reads_to_prefetch = source, table, _READS_BEFORE_PREFETCH
        self._read = source.reader()
        self.memory = in_memory + len(table)

    def get(self, number: int) -> bytes | None:
        """Return a record, or `None` if its bytes are no longer what they were."""
        start, size, checksum = _unpack_row(self._table, number * _ROW_BYTES)
        if self._reads_to_prefetch:
            self._count_read()
        try:
            record = self._read(size, start)
        except OSError:
            return None
        return record if zlib.crc32(record) == checksum and len(record) == size else None

    def _count_read(self) -> None:
        self._reads_to_prefetch -= 1
        if not self._reads_to_prefetch:
            first = _ROW.unpack_from(self._table)[0]
            last, size, _ = _ROW.unpack_from(self._table, len(self._table) - _ROW.size)
            self._source.will_need(first, last + size - first)


def read_table(entry: OpenFile, samples: int, checksum: int) -> bytes | None:
    """Return the table of an entry, if that is whole and of the block with this checksum."""
    size = samples * _ROW.size + _TRAILER.size
    end = entry.read(max(0, entry.size() - size), size)
    table, trailer = end[: -_TRAILER.size], end[-_TRAILER.size :]
    is_whole = len(end) == size and trailer == _TRAILER.pack(checksum, zlib.crc32(table))
    return table if is_whole else None
