"""Parquet. A block is a row group, and a record is a row in `marshal`'s form, which loads fast."""

import contextlib
import io
import marshal
import zlib
from collections.abc import Iterator
from typing import Any

from tk_data._base.extras import require
from tk_data._datasets.files import limits
from tk_data._datasets.files.format import Block, Index, Keep, refuse_other_kinds
from tk_data._datasets.files.records import Packer
from tk_data._storage.cache import Cache, entry_name
from tk_data._storage.reading import chunks, read
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

Span = tuple[int, int]

_MAGIC, _TAIL = b"PAR1", 8
_FIX = "Write the file again with a smaller row_group_size."
# Ranges with less than this between them are fetched in one request.
_GAP = 2**12


class Parquet:
    """A block's `start` is the number of its row group, and `stop` is the size of the footer."""

    def __init__(self, columns: list[str] | None, cache: Cache) -> None:
        self._columns, self._cache = columns, cache

    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        footer = self._footer(file, _footer_size(file), afresh=True)
        layout = _Layout(file, footer, self._columns)
        groups = [n for n in range(layout.metadata.num_row_groups) if layout.rows(n)]
        sizes, spans = [layout.inflated(n) for n in groups], [layout.spans(n) for n in groups]
        wanted = [span for group in spans for span in group]
        if is_whole := file.is_remote and self._columns is None:
            # Only a request for all of an object is checked against the store's checksum.
            wanted = [(0, 0), *wanted, (wanted[-1][1] if wanted else 0, file.size)]
        pieces = _read_spans(file, wanted)
        if is_whole:
            next(pieces)
        index = Index(columns=set(self._columns or ()))
        for number, group in enumerate(groups):
            parts = {start: next(pieces) for start, _ in spans[number]}
            checksum = _checksum(layout, parts)
            if file.is_remote:  # That saves a second download, and only costs time otherwise.
                with keep(number, False) as packer:
                    if packer.is_kept:
                        layout.unpack(group, parts, packer)
                        packer.commit(checksum)
            block = Block(layout.rows(group), checksum, sizes[number], group, len(footer), 0)
            index.blocks.append(block)
            tick(max(parts, default=0))
        if is_whole and not b"".join(pieces).endswith(footer):
            raise DataError(f"The footer of {file.url} differs from one request to the next.")
        return index

    def unpack(self, file: File, block: Block, packer: Packer, afresh: bool) -> bool:
        try:
            layout = _Layout(file, self._footer(file, block.stop, afresh), self._columns)
            spans = layout.spans(block.start)
            parts = dict(zip((start for start, _ in spans), _read_spans(file, spans), strict=True))
        except (DataError, IndexError):  # Indexing found no such fault, so these are other bytes.
            return False
        if is_same := _checksum(layout, parts) == block.checksum:
            layout.unpack(block.start, parts, packer)
        return is_same

    def describe(self, block: Block) -> str:
        return f"row group {block.start} or the footer"

    def decode(self, record: bytes) -> dict[str, Any]:
        row = marshal.loads(record)
        if type(row) is tuple:
            row, others = row
            row.update(_arrow("pyarrow").ipc.open_stream(others).read_next_batch().to_pylist()[0])
        return row  # type: ignore[no-any-return]

    def _footer(self, file: File, size: int, afresh: bool) -> bytes:
        """Return the file's last `size` bytes, which each of its row groups needs."""
        name = entry_name("footer", *file)
        if file.is_remote and not afresh and (footer := self._cache.get(name)):
            return footer
        footer = read(file, file.size - size, file.size)
        if file.is_remote:
            self._cache.put(name, footer)
        return footer


class _Layout:
    """A file's footer, and the row groups that it describes."""

    def __init__(self, file: File, footer: bytes, columns: list[str] | None) -> None:
        self._file, self._columns, self.checksum = file, columns, zlib.crc32(footer)
        with _naming(f"The footer of {file.url}, from byte {file.size - len(footer)},"):
            source = _arrow("pyarrow").BufferReader(_MAGIC + footer)
            self.metadata = _arrow("pyarrow.parquet").read_metadata(source)
            # `metadata.schema` makes a cycle, which keeps each footer until a garbage collection.
            schema = _arrow("pyarrow.parquet").ParquetSchema(self.metadata).to_arrow_schema()
        if missing := [name for name in columns or () if name not in schema.names]:
            raise DataError(f"{file.url} has no column {missing[0]!r}, only {schema.names}.")
        if len(set(schema.names)) < len(schema.names):
            raise DataError(f"{file.url} has two columns of one name: {schema.names}.")
        owners = [field.name for field in schema for _ in range(_count_leaves(field.type))]
        self._leaves = [n for n, name in enumerate(owners) if columns is None or name in columns]
        chosen = (field for field in schema if columns is None or field.name in columns)
        # marshal knows only Python's built-in types, so these columns stay in Arrow's form.
        self._others = [field.name for field in chosen if not _is_builtin(field.type)]

    def rows(self, group: int) -> int:
        return int(self.metadata.row_group(group).num_rows)

    def inflated(self, group: int) -> int:
        """Estimate a row group's size, and refuse it if that alone is past a limit."""
        # A run of equal values takes next to no bytes in the file.
        size = sum(max(c.total_uncompressed_size, c.num_values) for c in self._chunks(group))
        if size > limits.BLOCK_BYTES or self.rows(group) > limits.BLOCK_SAMPLES:
            raise limits.block_too_large(self._name(group), _FIX)
        if size > limits.SAMPLE_BYTES * self.rows(group):
            raise limits.sample_too_large(f"A row in row group {group} of {self._file.url}")
        return int(size)

    def spans(self, group: int) -> list[Span]:
        spans = []
        for chunk in self._chunks(group):
            start = chunk.data_page_offset
            if chunk.has_dictionary_page and 0 < chunk.dictionary_page_offset < start:
                start = chunk.dictionary_page_offset
            if not 0 <= start <= start + chunk.total_compressed_size <= self._file.size:
                raise DataError(f"{self._name(group)} lies outside the file, which is corrupt.")
            spans.append((start, start + chunk.total_compressed_size))
        return sorted(spans)

    def unpack(self, group: int, parts: dict[int, bytes], packer: Packer) -> None:
        for batch in self._batches(group, parts):
            if batch.nbytes > limits.SAMPLE_BYTES:  # Before Python's objects multiply it.
                for row in range(len(batch)):
                    if batch.slice(row, 1).nbytes > limits.SAMPLE_BYTES:
                        place = f"Row {packer.samples + row} in row group {group}"
                        raise limits.sample_too_large(f"{place} of {self._file.url}")
            if packer.size + batch.nbytes > limits.BLOCK_BYTES:
                raise limits.block_too_large(self._name(group), _FIX)
            for record in self._records(group, batch):
                packer.add(0, record)
        if packer.samples != self.rows(group):
            raise DataError(f"{self._name(group)} is corrupt: it has only {packer.samples} rows.")

    def _batches(self, group: int, parts: dict[int, bytes]) -> Iterator[Any]:
        with _naming(self._name(group)):
            source = _arrow("pyarrow.parquet").ParquetFile(
                _Parts(parts, self._file.size),
                metadata=self.metadata,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # With a dictionary, each row may be as large as the whole group is in the file.
            rows = min(max(2**30 // max(self.inflated(group), 1), 8), 256)
            yield from source.iter_batches(rows, [group], self._columns, use_threads=False)

    def _records(self, group: int, batch: Any) -> Iterator[bytes]:
        with _naming(self._name(group)):
            if not self._others:
                return map(marshal.dumps, batch.to_pylist())
            arrow, others = _arrow("pyarrow"), batch.select(self._others)
            others = others.replace_schema_metadata()
            columns = [
                arrow.nulls(len(batch)) if name in self._others else batch[name]
                for name in batch.schema.names
            ]
            rows = arrow.RecordBatch.from_arrays(columns, batch.schema.names).to_pylist()
        return (marshal.dumps((row, _stream(others.slice(n, 1)))) for n, row in enumerate(rows))

    def _chunks(self, group: int) -> list[Any]:
        metadata = self.metadata.row_group(group)
        return [metadata.column(leaf) for leaf in self._leaves]

    def _name(self, group: int) -> str:
        return f"Row group {group} of {self._file.url}"


class _Parts(io.RawIOBase):
    """A file of which only some ranges are at hand, each under its offset."""

    def __init__(self, parts: dict[int, bytes], size: int) -> None:
        self._parts, self._size, self._position = parts, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = max((start for start in self._parts if start <= self._position), default=0)
        data = self._parts.get(start, b"")[self._position - start : self._position - start + size]
        self._position += size
        return data.ljust(size, b"\0")  # Arrow reads past the chunks of some old writers.


def _arrow(module: str) -> Any:
    return require(module, "parquet", "Reading Parquet")


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    arrow = _arrow("pyarrow")
    try:
        yield
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{place} is corrupt or cannot be decoded: {error}") from error


def _footer_size(file: File) -> int:
    tail = read(file, max(0, file.size - _TAIL), file.size)
    size = int.from_bytes(tail[:4], "little") + _TAIL
    if not tail.endswith(_MAGIC) or size + len(_MAGIC) > file.size:
        refuse_other_kinds(file, read(file, 0, min(file.size, 64)))
        raise DataError(
            f"{file.url} is truncated or is no Parquet file: it has no footer before its end at "
            f"byte {file.size}."
        )
    return size


def _checksum(layout: _Layout, parts: dict[int, bytes]) -> int:
    checksum = layout.checksum
    for part in parts.values():
        checksum = zlib.crc32(part, checksum)
    return checksum


def _read_spans(file: File, spans: list[Span]) -> Iterator[bytes]:
    """Yield the bytes of each span, with one request for each run of neighbours."""
    first = 0
    while first < len(spans):
        last = first
        while last + 1 < len(spans) and 0 <= spans[last + 1][0] - spans[last][1] <= _GAP:
            last += 1
        position, buffer = spans[first][0], bytearray()
        source = chunks(file, position, spans[last][1])
        for start, stop in spans[first : last + 1]:
            while position + len(buffer) < stop:
                buffer += next(source)
            yield bytes(memoryview(buffer)[start - position : stop - position])
            del buffer[: stop - position]
            position = stop
        next(source, None)  # Lets the reply end, so that its connection can be used again.
        first = last + 1


def _children(kind: Any) -> list[Any]:
    return [kind.field(n).type for n in range(kind.num_fields)]


def _count_leaves(kind: Any) -> int:
    """Count the columns in which Parquet stores a field."""
    return sum(map(_count_leaves, _children(getattr(kind, "storage_type", kind)))) or 1


def _is_builtin(kind: Any) -> bool:
    types = _arrow("pyarrow").types
    if types.is_dictionary(kind):
        return _is_builtin(kind.value_type)
    special = types.is_temporal(kind) or types.is_decimal(kind) or types.is_float16(kind)
    return not (special or hasattr(kind, "storage_type")) and all(map(_is_builtin, _children(kind)))


def _stream(batch: Any) -> bytes:
    arrow, sink = _arrow("pyarrow"), io.BytesIO()
    with arrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
