"""Tensors of which each rank holds a different shard. See "Grids" in docs/formats.md.

A thousand ranks have a million such shards, so a manifest does not list them one by one. Their
pieces are worked out when they are needed.
"""

import base64
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from tk_ckpt._base.tensors import DTYPES, Box
from tk_ckpt._format.checks import counts, require
from tk_ckpt._format.tensor_info import BLOCK, Piece, Record, is_grid

_CHECKSUM_BYTES = 8
_SHARED = ("grid", "dtype", "shape")


def file_fields(shards: Iterable[tuple[int, int, Sequence[str]]]) -> dict[str, Any]:
    """Describe a file's shards, given the item size, offset and checksums of each in turn."""
    offsets: dict[str, int] = {}
    checksums: list[str] = []
    for itemsize, offset, own in shards:
        offsets.setdefault(str(itemsize), offset)
        checksums += own
    packed = base64.b64encode(bytes.fromhex("".join(checksums))).decode()
    return {"shard_offsets": offsets, "shard_checksums": packed} if offsets else {}


class Grid:
    """Which cell each rank holds, along the dimensions that are split."""

    def __init__(self, item: Any, world_size: int) -> None:
        self.dims = dims = counts(item["dims"])
        require(0 < len(dims) <= 64 and list(dims) == sorted(set(dims)), "a grid's dims are wrong")
        require(len(item["cells"]) == world_size, "a grid has not one cell per rank")
        self.cells: dict[int, Box] = {}
        for rank, cell in enumerate(item["cells"]):
            if cell is not None:
                box = self.cells[rank] = Box(counts(cell[: len(dims)]), counts(cell[len(dims) :]))
                require(len(box.shape) == len(dims) and all(box.shape), "a cell is malformed")
        last = max(self.cells.values())
        self.sizes = tuple(map(sum, zip(*last, strict=True)))
        require(is_grid(list(self.cells.values()), self.sizes), "cells leave a tensor open")
        self.holders = list(self.cells)
        self._overlapping = {cell: [rank] for rank, cell in self.cells.items()}

    def volume(self, rank: int) -> int:
        return math.prod(self.cells[rank].shape) if rank in self.cells else 0

    def overlapping(self, box: Box) -> list[int]:
        """Return the ranks that hold some of a box of a tensor."""
        part = Box(*(tuple(side[dim] for dim in self.dims) for side in box))
        if part not in self._overlapping:
            self._overlapping[part] = [r for r, cell in self.cells.items() if cell.overlap(part)]
        return self._overlapping[part]


class _FileIndex(NamedTuple):
    """Where one file's shards are. Each array has an item for each tensor."""

    offsets: Any
    sizes: Any
    last_checksums: Any
    checksums: bytes
    spans: list[tuple[int, int]]  # The offset and size of each run of shards.


class ShardTable:
    """All gridded tensors of a manifest, in the order in which each file holds their shards."""

    def __init__(
        self,
        grids: list[Any] | None,
        files: dict[str, Any],
        tensors: dict[str, Any],
        parsing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._files, self._parsing = list(files.items()), parsing
        self._grids = [Grid(item, len(files)) for item in grids or ()]
        self.ranks = {name: rank for rank, name in enumerate(files)}
        self._indexes: dict[int, _FileIndex] = {}
        found = []
        for name, items in tensors.items() if grids else ():
            if "grid" in (item := next(filter(None, items))):
                alike = all(one[key] == item[key] for one in filter(None, items) for key in _SHARED)
                require(alike, "the records of a gridded tensor differ")
                shape, [number] = counts(item["shape"]), counts([item["grid"]])
                grid, itemsize = self._grids[number], DTYPES[item["dtype"]].itemsize
                fits = tuple(shape[dim] for dim in grid.dims) == grid.sizes
                require(fits and 0 < math.prod(shape) < 2**56, "a tensor does not fit its grid")
                unit = math.prod(shape) // math.prod(grid.sizes) * itemsize
                found.append((-itemsize, name, number, unit, shape))
        found.sort()
        self._widths, self._numbers, self._units = (
            np.array([one[column] for one in found], np.int64) for column in (0, 2, 3)
        )
        self.shards = {
            name: Shards(self, position, self._grids[number], shape)
            for position, (_, name, number, _, shape) in enumerate(found)
        }

    def piece(self, position: int, rank: int, box: Box) -> Piece:
        index = self.index(rank)
        nbytes, last = int(index.sizes[position]), int(index.last_checksums[position])
        packed = index.checksums[last - -(-nbytes // BLOCK) * _CHECKSUM_BYTES : last]
        checksums = tuple(packed.hex(" ", _CHECKSUM_BYTES).split())
        return Piece(self._files[rank][0], int(index.offsets[position]), nbytes, box, checksums)

    def index(self, rank: int) -> _FileIndex:
        if rank not in self._indexes:
            with self._parsing():
                self._indexes[rank] = self._make_index(rank, *self._files[rank])
        return self._indexes[rank]

    def _make_index(self, rank: int, name: str, file: dict[str, Any]) -> _FileIndex:
        volumes = np.array([grid.volume(rank) for grid in self._grids], np.int64)
        sizes = volumes[self._numbers] * self._units
        require(sizes.sum(dtype=np.float64) < 2**62, "the shards are absurdly large")
        offsets, spans = sizes.cumsum() - sizes, []
        for width in set(self._widths[sizes > 0].tolist()):
            run, [first] = self._widths == width, counts([file["shard_offsets"][str(-width)]])
            spans.append((first, nbytes := int(sizes[run].sum())))
            require(first + nbytes <= file["size"], f"a piece ends beyond {name}")
            offsets[run] += first - offsets[run][0]
        blocks = -(-sizes // BLOCK)
        checksums = base64.b64decode(file.get("shard_checksums", ""), validate=True)
        require(len(checksums) == int(blocks.sum()) * _CHECKSUM_BYTES, "a piece lacks checksums")
        return _FileIndex(offsets, sizes, blocks.cumsum() * _CHECKSUM_BYTES, checksums, spans)


class Shards(Sequence[Piece]):
    """The pieces of one gridded tensor."""

    def __init__(
        self, table: ShardTable, position: int, grid: Grid, shape: tuple[int, ...]
    ) -> None:
        self.table, self._position, self.grid, self._shape = table, position, grid, shape

    def __len__(self) -> int:
        return len(self.grid.holders)

    def __getitem__(self, index: Any) -> Any:
        return self.of_rank(self.grid.holders[index])

    def of_rank(self, rank: int) -> Piece:
        start, shape = [0] * len(self._shape), list(self._shape)
        for dim, first, size in zip(self.grid.dims, *self.grid.cells[rank], strict=True):
            start[dim], shape[dim] = first, size
        return self.table.piece(self._position, rank, Box(tuple(start), tuple(shape)))


def pieces_near(record: Record, box: Box) -> Sequence[Piece]:
    """Return a record's pieces, perhaps without some that lie outside `box`."""
    if type(shards := record.pieces) is Shards:  # `isinstance` is slow for an abstract base.
        return [shards.of_rank(rank) for rank in shards.grid.overlapping(box)]
    return record.pieces


def pieces_in(record: Record, files: set[str]) -> list[Piece]:
    """Return those of a record's pieces that lie in these files."""
    if isinstance(shards := record.pieces, Shards):
        ranks = map(shards.table.ranks.__getitem__, files)
        return [shards.of_rank(rank) for rank in ranks if rank in shards.grid.cells]
    return [piece for piece in record.pieces if piece.file in files]
