"""What `Files` needs from a file format.

A file is a row of blocks, the unit of fetching and shuffling. A block unpacks to records, each of
which is the bytes of one sample, or of a few.
"""

import abc
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tk_data._datasets.files.records import Packer
from tk_data._storage.sharing import Tick
from tk_data._storage.store import DataError, File

# Where blocks end decides the order of saved runs, so this never changes.
BLOCK_BYTES = 2**23

_DECOMPRESS = "Decompress it, or use gzip or Zstandard"
_OTHER_KINDS = {
    rb"version https://git-lfs\.": "a Git LFS pointer; get the data with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "an HTML or XML page; download the file by its direct link",
    rb"FEA1": "in version 1 of Feather; write it as Parquet",
    rb"BZh\d1AY": f"compressed with bzip2. {_DECOMPRESS}",
    rb"\xfd7zXZ\0": f"compressed with xz. {_DECOMPRESS}",
    rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_DECOMPRESS}",
    rb"PK\x03\x04": f"compressed with zip. {_DECOMPRESS}",
}


class Block(NamedTuple):
    samples: int
    checksum: int
    inflated: int  # Its size in bytes.
    # Where it is, in the format's own terms.
    start: int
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


# Takes a block's number in its file and `is_plain`. The cache keeps the block if it has room.
Keep = Callable[[int, bool], AbstractContextManager[Packer]]


class Format(abc.ABC):
    def __init__(self, columns: list[str] | None) -> None:
        self._columns = columns

    @abc.abstractmethod
    def index(self, file: File, keep: Keep, tick: Tick) -> Index:
        """Read and check a whole file, which is not empty."""

    @abc.abstractmethod
    def unpack(self, file: File, block: Block, packer: Packer, afresh: bool) -> bool:
        """Add a block's records to `packer`, and tell whether they are those that were indexed.

        With `afresh`, use nothing that was cached.
        """

    @abc.abstractmethod
    def decode(self, record: Any) -> dict[str, Any]: ...

    def describe(self, block: Block) -> str:
        """Name a block's place in its file."""
        return f"bytes {block.start} to {block.stop}"


def refuse_other_kinds(file: File, head: bytes) -> None:
    """Say what a file is, if its first bytes show that no format can read it."""
    for magic, kind in _OTHER_KINDS.items():
        if re.match(magic, head):
            raise DataError(f"{file.url} is {kind}.")
