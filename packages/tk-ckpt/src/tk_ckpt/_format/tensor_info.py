"""What a manifest says about a tensor."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tk_ckpt._base.tensors import DTYPES, Box
from tk_ckpt._format.checks import counts, require

BLOCK = 1 << 20  # Bytes per checksum. A rank that needs part of a piece reads whole blocks.


class Piece(NamedTuple):
    """A part of a tensor, as one row-major array in one file."""

    file: str
    offset: int
    nbytes: int
    box: Box
    checksums: tuple[str, ...]


class Record(NamedTuple):
    """A whole tensor: its type, its layout when it was saved, and where its bytes are."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str
    order: tuple[int, ...] | None
    sharding: tuple[int | None, ...] | None  # Of a DTensor: the dim that each mesh dim splits.
    pieces: Sequence[Piece]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Sparse(NamedTuple):
    layout: torch.layout
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Stored:
    """Stands for a tensor that has not been read, or for a value that is stored as one."""

    name: str
    rank: int
    record: Record
    kind: str = "tensor"
    convert: Callable[[torch.Tensor], Any] | None = None  # Makes the value of the tensor.
    sparse: Sparse | None = None  # What `convert` returns, if that is a sparse tensor.
    generator: str | None = None  # If it is a `torch.Generator`'s state: the kind of device.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.record.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.record.dtype

    def becoming(self, kind: str, convert: Callable[[torch.Tensor], Any]) -> "Stored":
        return dataclasses.replace(self, kind=kind, convert=convert)


def is_tensor(value: object) -> bool:
    """Tell whether `value` is a tensor, read or not."""
    return value.kind == "tensor" if isinstance(value, Stored) else isinstance(value, torch.Tensor)


def as_tensor(value: Any) -> Any:
    """Return something with the `shape` and `dtype` of a dense or sparse tensor, or else None."""
    if isinstance(value, Stored) and value.sparse:
        return value.sparse
    return value if is_tensor(value) else None


def is_grid(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Tell whether `boxes` are the cells of a grid over `shape`, each of them once."""
    if 0 in shape:
        return not boxes
    if len(boxes) == 1:
        return boxes[0] == Box.whole(tuple(shape))
    cells = 1
    for dim, size in enumerate(shape):
        cuts = sorted({(box.start[dim], box.shape[dim]) for box in boxes})
        ends = [0] + [start + length for start, length in cuts]
        if [start for start, _ in cuts] + [size] != ends:
            return False
        cells *= len(cuts)
    return cells == len(boxes) == len(set(boxes))


def parse_facts(item: Any, pieces: Sequence[Piece] = ()) -> Record:
    """Check and convert what a manifest says of a tensor, its pieces aside."""
    shape, order, sharding = counts(item["shape"]), item.get("order"), item.get("sharding")
    require(len(shape) <= 64 and math.prod(filter(None, shape)) < 2**56, "a shape is absurd")
    require(isinstance(item["device"], str), "a device is not text")
    if order is not None:
        order = counts(order)
        require(sorted(order) == list(range(len(shape))), "an order is not a permutation")
    if sharding is not None:
        sharding = tuple(sharding)
        dims = counts([dim for dim in sharding if dim is not None])
        require(all(dim < len(shape) for dim in dims), "a sharding names no dimension")
    return Record(DTYPES[item["dtype"]], shape, item["device"], order, sharding, pieces)


def parse_record(item: Any) -> Record:
    """Check and convert the record of a tensor whose pieces are listed."""
    pieces = []
    for piece in item["pieces"]:
        box = Box(counts(piece["start"]), counts(piece["shape"]))
        require(len(box.start) == len(box.shape) == len(item["shape"]) <= 64, "dimensions differ")
        nbytes = math.prod(box.shape) * DTYPES[item["dtype"]].itemsize
        checksums = tuple(piece["checksums"])
        require(0 < len(checksums) == -(-nbytes // BLOCK), "a piece lacks checksums")
        [offset] = counts([piece["offset"]])
        pieces.append(Piece(piece["file"], offset, nbytes, box, checksums))
    record = parse_facts(item, tuple(pieces))
    require(is_grid([piece.box for piece in pieces], record.shape), "pieces leave a tensor open")
    require(len({piece[:2] for piece in pieces}) == len(pieces), "a piece is used twice")
    return record
