"""What tar and JSON Lines share: samples that follow each other in a file, compressed or not."""

import abc
import itertools
import math
from collections.abc import Iterable, Iterator

from tk_data._datasets.files import compression
from tk_data._datasets.files.format import BLOCK_BYTES, Block, Format, Index, Keep, check_block
from tk_data._datasets.files.records import Packer
from tk_data._storage.reading import chunks
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

# Where blocks end decides the order of saved runs, so these never change.
_BLOCK_SAMPLES = 2**14
# A small file has several blocks too, or ranks would have to share most of them.
_FEWEST_BLOCKS, _SMALLEST_BLOCK_BYTES = 4, 2**16


class Sequential(Format):
    @abc.abstractmethod
    def split(
        self, data: Iterable[bytes], url: str, index: Index | None
    ) -> Iterator[tuple[int, bytes]]:
        """Yield each record with its offset.

        With `index`, the data is a whole file: check all of it, and note there what is seen.
        """

    def contents(self, file: File, raw: Iterable[bytes]) -> tuple[Iterable[bytes], bool]:
        """Return what `split` takes, and whether that is the file's own bytes."""
        return compression.contents(file, raw)

    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        data, is_plain = self.contents(file, _ticking(chunks(file, 0, file.size), tick))
        records = self.split(data, file.url, index := Index())
        count = max(_FEWEST_BLOCKS, -(-file.size // BLOCK_BYTES))
        target = max(_SMALLEST_BLOCK_BYTES, -(-file.size // count)) if is_plain else math.inf
        for first in records:
            with keep(len(index.blocks)) as writer:
                packer = Packer(writer, in_place=is_plain and not file.is_remote)
                for start, record in itertools.chain([first], records):
                    packer.add(start, record)
                    size = start + len(record) - first[0]
                    if size >= target or (is_plain and packer.samples == _BLOCK_SAMPLES):
                        break
                    check_block(0, packer.samples, file.url, compression.FIX)
                packer.commit(checksum := packer.checksum())
            span = (first[0], first[0] + size) if is_plain else (0, file.size)
            index.blocks.append(Block(packer.samples, checksum, size, *span, int(is_plain)))
        return index

    def unpack(self, file: File, block: Block, packer: Packer) -> bool:
        data: Iterable[bytes] = chunks(file, block.start, block.stop)
        try:
            if not block.is_plain:
                data, _ = self.contents(file, data)
            for start, record in self.split(data, file.url, None):
                packer.add(block.start + start, record)
        except DataError:  # Indexing found no fault, so these are other bytes.
            return False
        return (packer.samples, packer.checksum()) == (block.samples, block.checksum)


def _ticking(raw: Iterable[bytes], tick: Tick) -> Iterator[bytes]:
    position = 0
    for chunk in raw:
        tick(position := position + len(chunk))
        yield chunk
