"""Which samples make up each global batch of an epoch, and which of them a rank reads."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tk_data._order.hashing import Indices, Words, count_repeats, mix, shuffled, text_key

# A shuffle is computed this many positions at a time, to spread NumPy's cost per call.
_BLOCK = 8192


@dataclass(frozen=True)
class Layout:
    """How a global batch is cut into pieces: one for each rank, or one for each micro-batch."""

    batch_size: int
    micro_batch_size: int | None
    pad: bool
    drop_last: bool
    rank: int
    world_size: int

    def __post_init__(self) -> None:
        size, micro, ranks = self.batch_size, self.micro_batch_size, self.world_size
        if micro and size % micro:
            raise ValueError(
                f"micro_batch_size={micro} does not divide global_batch_size={size}; "
                f"use one of {_divisors(size)}."
            )
        if self.pieces % ranks:
            raise ValueError(
                f"global_batch_size={size} makes {self.pieces} micro-batches of {micro}, which do "
                f"not split evenly over {ranks} ranks; these world sizes would work: "
                f"{_divisors(self.pieces)}."
            )
        if self.pad and size % ranks:
            raise ValueError(
                f"global_batch_size={size} does not split evenly over {ranks} ranks; "
                f"use a multiple of {ranks}, or pad=False for uneven shares."
            )

    @property
    def pieces(self) -> int:
        micro = self.micro_batch_size
        return self.batch_size // micro if micro else self.world_size

    @property
    def first_piece(self) -> int:
        return self.rank * self.pieces // self.world_size

    def own_pieces(self, samples: int) -> list[tuple[int, int]]:
        """Return the start and stop of this rank's pieces of a global batch, but no empty ones."""
        size, larger = divmod(samples, self.pieces)
        if self.pad and larger:
            size, larger = size + 1, 0
        first = self.first_piece
        return [
            (piece * size + min(piece, larger), (piece + 1) * size + min(piece + 1, larger))
            for piece in range(first, first + self.pieces // self.world_size)
            if size or piece < larger
        ]


class Piece(NamedTuple):
    """The samples for one call of the collate function."""

    indices: Indices
    draws: Indices  # Tells apart the times that an epoch holds the same index.
    batch: int
    start: int


class Plan:
    """One epoch. `order` lists its indices, unless they can be computed from their positions."""

    def __init__(
        self,
        layout: Layout,
        seed: int,
        epoch: int,
        length: int,
        *,
        shuffle: bool = False,
        order: Indices | None = None,
        sizes: list[int] | None = None,
    ) -> None:
        self.layout, self.seed, self.epoch, self.length = layout, seed, epoch, length
        self._shuffle = shuffle
        self._sample_key = text_key("sample", seed, epoch)
        self._order = None if order is None else (order, count_repeats(order))
        self._edges = None if sizes is None else np.cumsum([0, *sizes])
        self._block = (0, np.arange(0))
        self.count = -(-length // layout.batch_size) if sizes is None else len(sizes)
        if layout.drop_last and self.count and self._size(self.count - 1) < layout.batch_size:
            self.count -= 1

    def has_share(self, batch: int) -> bool:
        return self.layout.pad or self._size(batch) > self.layout.first_piece

    def count_shares(self) -> int:
        if self.layout.pad or not self.count:
            return self.count
        if self._edges is not None:
            return int((np.diff(self._edges[: self.count + 1]) > self.layout.first_piece).sum())
        return (self.count - 1) * self.has_share(0) + self.has_share(self.count - 1)

    def share(self, batch: int) -> list[Piece]:
        first, last = self._span(batch)
        if self._order is None:
            indices, repeats = self._computed(first, last), np.zeros(last - first, np.int64)
        else:
            indices, repeats = (array[first:last] for array in self._order)
        pieces = []
        for start, stop in self.layout.own_pieces(last - first):
            if stop <= last - first:
                pieces.append(Piece(indices[start:stop], repeats[start:stop], batch, start))
            else:
                # Padding goes round the same batch, which keeps batches grouped by shape intact.
                laps, places = np.divmod(np.arange(start, stop), last - first)
                pieces.append(Piece(indices[places], repeats[places] + (laps << 32), batch, start))
        return pieces

    def sample_keys(self, piece: Piece) -> Words:
        return mix(mix(self._sample_key, piece.indices), piece.draws)

    def collate_key(self, piece: Piece) -> int:
        return text_key("collate", self.seed, self.epoch, piece.batch, piece.start)

    def _span(self, batch: int) -> tuple[int, int]:
        if self._edges is not None:
            return int(self._edges[batch]), int(self._edges[batch + 1])
        first = batch * self.layout.batch_size
        return first, min(first + self.layout.batch_size, self.length)

    def _size(self, batch: int) -> int:
        first, last = self._span(batch)
        return last - first

    def _computed(self, first: int, last: int) -> Indices:
        if not self._shuffle:
            return np.arange(first, last)
        start, block = self._block
        if first < start or last > start + len(block):
            positions = np.arange(first, min(max(last, first + _BLOCK), self.length))
            start, block = first, shuffled(positions, self.length, self.seed, self.epoch)
            self._block = start, block
        return block[first - start : last - start]


def _divisors(number: int) -> str:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return ", ".join(map(str, sorted({*small, *(number // n for n in small)})))
