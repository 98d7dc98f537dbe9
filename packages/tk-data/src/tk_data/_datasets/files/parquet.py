"""Parquet. A block is a row group, whose number is its `start`."""

import bisect
import functools
import io
import zlib
from collections.abc import Iterator
from typing import Any

from tk_data._datasets.choosing import refuse_other_kinds
from tk_data._datasets.files.columnar import FIX, Columnar, arrow, column_types, leaves, naming
from tk_data._datasets.files.format import Block, Index, Keep, check_block, check_sample
from tk_data._datasets.files.records import Packer
from tk_data._storage.cache import entry_name
from tk_data._storage.reading import Stream, chunks, read
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

Span = tuple[int, int]

_MAGIC, _TAIL = b"PAR1", 8
# Ranges with less than this between them are fetched in one request.
_GAP = 2**12
# A footer grows with its row groups, so parsing it for each of them would take quadratic time.
_FOOTERS_BYTES, _LEAST_FOOTER_BYTES = 2**24, 2**16
_footers: dict[File, "_Footer"] = {}


class Parquet(Columnar):
    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        self._forget_footer(file)
        footer = self._footer(file, _footer_size(file))
        index, names = Index(types=column_types(file, footer.schema)), self._names(footer.schema)
        groups = [_Group(footer, n, names) for n in range(footer.metadata.num_row_groups)]
        groups = [group for group in groups if group.rows]
        wanted = [span for group in groups for span in group.spans]
        if is_whole := file.is_remote and self._columns is None:
            # Only a request for all of an object is checked against the store's checksum.
            wanted = [(0, 0), *wanted, (wanted[-1][1] if wanted else 0, file.size)]
        pieces = _read_spans(file, wanted)
        if is_whole:
            next(pieces)
        for number, group in enumerate(groups):
            checksum = group.checksum(parts := [next(pieces) for _ in group.spans])
            if file.is_remote:  # That saves a second download, and only costs time otherwise.
                with keep(number) as writer:
                    if writer.file:
                        packer = Packer(writer, in_place=False)
                        self._pack(group.batches(parts), group.rows, packer, group.name)
                        packer.commit(checksum)
            size = len(footer.data)
            index.blocks.append(Block(group.rows, checksum, group.size, group.number, 0, 0, size))
            tick(max(group.spans, default=(0, 0))[1])
        if is_whole and not b"".join(pieces).endswith(footer.data):
            raise DataError(f"The footer of {file.url} differs from one request to the next.")
        return index

    def unpack(self, file: File, block: Block, packer: Packer) -> bool:
        try:
            footer = self._footer(file, block.header)
            group = _Group(footer, block.start, self._names(footer.schema))
            parts = list(_read_spans(file, group.spans))
            is_same = group.checksum(parts) == block.checksum
        except (DataError, IndexError):  # Indexing found no such fault, so these are other bytes.
            is_same = False
        if is_same:
            self._pack(group.batches(parts), group.rows, packer, group.name)
        else:
            self._forget_footer(file)
        return is_same

    def _forget_footer(self, file: File) -> None:
        _footers.pop(file, None)
        self._cache.remove(entry_name("footer", *file))

    def _footer(self, file: File, size: int) -> "_Footer":
        if footer := _footers.get(file):
            return footer
        name = entry_name("footer", *file)
        if not (file.is_remote and (data := self._cache.get(name))):
            data = read(file, file.size - size, file.size)
            if file.is_remote:
                self._cache.put(name, data)
        sizes = [max(len(other.data), _LEAST_FOOTER_BYTES) for other in list(_footers.values())]
        if sum(sizes) > _FOOTERS_BYTES:
            _footers.clear()
        footer = _footers[file] = _Footer(file, data)
        return footer


class _Footer:
    def __init__(self, file: File, data: bytes) -> None:
        self.file, self.data, self.crc = file, data, zlib.crc32(data)
        with naming(f"The footer of {file.url}, from byte {file.size - len(data)},"):
            parsed = arrow("pyarrow.parquet").ParquetFile(arrow().BufferReader(_MAGIC + data))
            self.metadata, self.schema = parsed.metadata, parsed.schema_arrow
        # The field that each of the file's flat columns belongs to.
        self.fields = [field.name for field in self.schema for _ in leaves(field.type)]


class _Group:
    """Some columns of a row group. It is refused if its metadata alone shows it past a limit."""

    def __init__(self, footer: _Footer, number: int, names: list[str]) -> None:
        self._footer, self.number, self._names = footer, number, names
        self.name, chosen = f"Row group {number} of {footer.file.url}", set(names)
        metadata = footer.metadata.row_group(number)
        self.rows, self.size, self._dictionaries = int(metadata.num_rows), 0, 0
        self.spans: list[Span] = []
        for chunk in (metadata.column(n) for n, name in enumerate(footer.fields) if name in chosen):
            start, size = chunk.data_page_offset, chunk.total_compressed_size
            if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                packed, start = start - chunk.dictionary_page_offset, chunk.dictionary_page_offset
                if chunk.physical_type == "BYTE_ARRAY":
                    self._dictionaries += packed * chunk.total_uncompressed_size // max(size, 1)
            if self.rows and not 0 <= start <= start + size <= footer.file.size:
                raise DataError(f"{self.name} lies outside the file, which is corrupt.")
            self.spans.append((start, start + size))
            # A run of equal values takes next to no bytes in the file.
            self.size += max(chunk.total_uncompressed_size, chunk.num_values)
        self.spans.sort()
        check_block(self.size, self.rows, self.name, FIX)
        check_sample(self.rows and self.size / self.rows, f"A row in {self.name}")

    def checksum(self, parts: list[bytes]) -> int:
        return functools.reduce(lambda crc, part: zlib.crc32(part, crc), parts, self._footer.crc)

    def batches(self, parts: list[bytes]) -> Iterator[Any]:
        source = arrow("pyarrow.parquet").ParquetFile(
            _Parts([start for start, _ in self.spans], parts, self._footer.file.size),
            metadata=self._footer.metadata,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        # Each row may be as large as the dictionaries that it refers to.
        rows = min(max(2**30 // (self._dictionaries + 64 * self.size // self.rows + 1), 8), 2**16)
        yield from source.iter_batches(rows, [self.number], self._names, use_threads=False)


class _Parts(io.RawIOBase):
    """A file of which only some ranges are at hand."""

    def __init__(self, starts: list[int], parts: list[bytes], size: int) -> None:
        self._starts, self._parts, self._size, self._position = starts, parts, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        number = bisect.bisect_right(self._starts, self._position) - 1
        start, self._position = self._position - self._starts[number], self._position + size
        # Arrow reads past the chunks of some old writers.
        return self._parts[number][start : start + size].ljust(size, b"\0")


def _footer_size(file: File) -> int:
    tail = read(file, max(0, file.size - _TAIL), file.size)
    size = int.from_bytes(tail[:4], "little") + _TAIL
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        refuse_other_kinds(file, read(file, 0, min(file.size, 64)))
        raise DataError(f"{file.url} is truncated at byte {file.size}, or is no Parquet file.")
    return size


def _read_spans(file: File, spans: list[Span]) -> Iterator[bytes]:
    """Yield the bytes of each span, with one request for each run of neighbours."""
    runs: list[list[Span]] = []
    for span in spans:
        if not (runs and 0 <= span[0] - runs[-1][-1][1] <= _GAP):
            runs.append([])
        runs[-1].append(span)
    for run in runs:
        source = Stream(chunks(file, first := run[0][0], run[-1][1]))
        for start, stop in run:
            source.read(start - first - source.position)
            yield source.read(stop - start)
        source.read(1)  # Lets the reply end, so that its connection can be used again.
