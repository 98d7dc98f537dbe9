"""What `Files` needs from a file format, and the limits that keep a small file from filling memory.

A file is a row of blocks, the unit of fetching and shuffling. A block unpacks to records, each of
which is the bytes of one sample, or of a few.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tk_data._datasets.files.records import Packer
from tk_data._storage.cache import Cache, Writer
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

BLOCK_BYTES = 2**23  # Where blocks end decides the order of saved runs, so this never changes.
MOST_SAMPLE_BYTES, MOST_BLOCK_BYTES, MOST_BLOCK_SAMPLES = 2**28, 2**32, 2**24

# Takes a block's number in its file. The cache keeps what is written if it has room.
Keep = Callable[[int], Writer]


class Block(NamedTuple):
    samples: int
    checksum: int
    inflated: int  # Its size in bytes.
    start: int  # This and `stop` are in the format's own terms.
    stop: int
    is_plain: int  # Its records lie in the file as they are.
    header: int = 0  # The size of the file's header or footer, without which it cannot be read.


@dataclass
class Index:
    """What one pass over a file has found."""

    blocks: list[Block] = field(default_factory=list)  # None is empty.
    notices: dict[str, str] = field(default_factory=dict)  # One of each kind.
    # The columns that were seen, each with NumPy's name for its numbers if the file states that.
    types: dict[str, str] = field(default_factory=dict)


class Format(abc.ABC):
    def __init__(self, columns: list[str] | None, cache: Cache) -> None:
        self._columns, self._cache = columns, cache

    @abc.abstractmethod
    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        """Read and check a whole file, which is not empty."""

    @abc.abstractmethod
    def unpack(self, file: File, block: Block, packer: Packer) -> bool:
        """Pack a block, and tell whether it is as it was indexed."""

    @abc.abstractmethod
    def decode(self, record: Any) -> dict[str, Any]: ...


def check_sample(size: float, place: str) -> None:
    if size > MOST_SAMPLE_BYTES:
        raise DataError(
            f"{place} is larger than the limit for one sample, {MOST_SAMPLE_BYTES / 2**20:g} MiB. "
            "Split it or leave it out."
        )


def check_block(size: int, samples: int, place: str, fix: str) -> None:
    if size > MOST_BLOCK_BYTES or samples > MOST_BLOCK_SAMPLES:
        raise DataError(
            f"{place} has to be read as one block, and is past the limit for that: "
            f"{MOST_BLOCK_BYTES / 2**30:g} GiB inflated, or {MOST_BLOCK_SAMPLES:,} samples. {fix}"
        )
