"""Arrow's IPC files and streams, such as Feather and the shards that `save_to_disk` writes.

A block is a run of a stream's batches. A file with a footer or with dictionaries is one block.
"""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any

from tk_data._datasets.choosing import refuse_other_kinds
from tk_data._datasets.files.columnar import FIX, Columnar, arrow, column_types, leaves, naming
from tk_data._datasets.files.compression import peek
from tk_data._datasets.files.format import BLOCK_BYTES, Block, Index, Keep, check_block
from tk_data._datasets.files.records import Packer
from tk_data._storage.reading import Stream, chunks, read
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

_FILE_MAGIC = b"ARROW1"


class Arrow(Columnar):
    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        head, pieces = peek(chunks(file, 0, file.size))
        refuse_other_kinds(file, head)
        source, has_footer = _Checksummed(pieces), head.startswith(_FILE_MAGIC)
        check_block(file.size if has_footer else 0, 0, file.url, FIX)
        with naming(file.url):
            schema, batches = _open(source.read(file.size) if has_footer else source)
            index = Index(types=column_types(file, schema))
            kinds = (leaf for field in schema for leaf in leaves(field.type))
            is_whole = has_footer or any(map(arrow().types.is_dictionary, kinds))
            header, start, seed = source.position, source.position, source.checksum
            rows = size = 0
            for batch in itertools.chain(batches, [None]):
                if batch is not None:
                    batch.validate(full=True)  # pyarrow trusts the offsets in a file.
                    rows, size = rows + len(batch), size + batch.nbytes
                check_block(size, rows, file.url, FIX)
                if rows and (batch is None or (size >= BLOCK_BYTES and not is_whole)):
                    stop = source.position
                    index.blocks.append(Block(rows, source.checksum, size, start, stop, 0, header))
                    rows, size, start, source.checksum = 0, 0, stop, seed
                tick(source.position)
        if source.read(1):
            raise DataError(f"{file.url} goes on after its end at byte {source.position - 1}.")
        return index

    def unpack(self, file: File, block: Block, packer: Packer) -> bool:
        data = read(file, 0, block.header) + read(file, block.start, block.stop)
        if is_same := zlib.crc32(data) == block.checksum:
            self._pack(_open(data)[1], block.samples, packer, file.url)
        return is_same


class _Checksummed(Stream):
    checksum = 0

    def read(self, size: int = -1) -> bytes:
        self.checksum = zlib.crc32(data := super().read(size), self.checksum)
        return data


def _open(source: bytes | Stream) -> tuple[Any, Iterator[Any]]:
    if isinstance(source, bytes) and source.startswith(_FILE_MAGIC):
        reader = arrow().ipc.open_file(source)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = arrow().ipc.open_stream(source)
    return reader.schema, iter(reader)
