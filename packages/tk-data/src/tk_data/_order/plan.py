"""Which samples make up each global batch of an epoch, and which of them a rank reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from tk_data._order.hashing import Draws, Indices, count_repeats, mix, shuffled, text_key
from tk_data._order.layout import Layout

# An order is computed this many places at a time, to spread NumPy's cost per call.
_SPAN = 4096


class Order(Protocol):
    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        """Return the indices at places `first:last` of an epoch, and how often each came before."""


class Spans:
    """Keeps the spans of an order that are in use: the reader's, and those of reading ahead."""

    def __init__(self, length: int) -> None:
        self._length, self._held = length, list[tuple[int, Indices]]()

    def at(self, first: int, last: int, compute: Callable[[Indices], Indices]) -> Indices:
        """Return `compute(arange(first, last))`, whose last axis is that of the places."""
        held = (s for s in self._held if s[0] <= first and last <= s[0] + s[1].shape[-1])
        stop = max(last, min(first + _SPAN, self._length))
        span = next(held, None) or (first, compute(np.arange(first, stop)))
        self._held = [span, *(other for other in self._held[:3] if other is not span)]
        return span[1][..., first - span[0] : last - span[0]]


class Shuffled:
    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._arguments, self._spans = (length, seed, epoch), Spans(length)

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        indices = self._spans.at(first, last, lambda places: shuffled(places, *self._arguments))
        return indices, np.zeros(last - first, np.int64)


class Listed:
    def __init__(self, indices: Indices | Draws) -> None:
        self.indices, self.repeats = indices, count_repeats(indices)

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        return self.indices[first:last].astype(np.int64), self.repeats[first:last].astype(np.int64)


class Piece(NamedTuple):
    """The samples for one call of the collate function."""

    indices: Indices
    draws: Indices  # Gives an index other seeds each time that it comes within an epoch.
    batch: int
    start: int  # The piece's first place in its global batch.


@dataclass(frozen=True, eq=False)
class Plan:
    """One epoch: an order, cut into global batches."""

    layout: Layout
    seed: int
    epoch: int
    length: int  # Of the dataset.
    order: Order | None = None  # None for the dataset's own order.
    # With `batches=`: the place at which each batch starts, and the end. Else batches are equal.
    edges: Indices | None = None
    checksum: int = 0  # Of the lists from `batches=`.
    # Not 0 in an epoch that was begun with other batches. Equal batches are shifted by this many
    # places. Batches with `edges` leave out the places before this one.
    offset: int = 0

    @property
    def count(self) -> int:
        """The number of global batches."""
        size, drop_last = self.layout.batch_size, self.layout.drop_last
        if self.edges is None:
            full, rest = divmod(max(0, self.length - self.offset), size)
            return full + (rest > 0 and not drop_last)
        count = len(self.edges) - 1
        return count - bool(drop_last and count and self.edges[-1] - self.edges[-2] < size)

    def samples_before(self, batch: int) -> int:
        if self.edges is None:
            return min(batch * self.layout.batch_size + self.offset, self.length)
        return max(int(self.edges[min(batch, len(self.edges) - 1)]), self.offset)

    def locate(self, samples: int) -> tuple[int, int]:
        """Return the batch number and the offset with which the epoch goes on after `samples`."""
        whole = replace(self, offset=0)
        if self.edges is not None:
            return min(int(np.searchsorted(self.edges, samples, "right")) - 1, whole.count), samples
        # Numbered back from the end, so that `len(loader)` is the same as in any other epoch.
        samples = min(samples, self.length)
        batch = whole.count - replace(self, offset=samples).count
        return batch, samples - batch * self.layout.batch_size

    def has_share(self, batch: int) -> bool:
        """Tell whether this rank gets any sample of a global batch."""
        if self.layout.pad:
            return True
        return self.samples_before(batch + 1) - self.samples_before(batch) > self.layout.first_piece

    def count_shares(self) -> int:
        count = self.count
        if self.layout.pad or not count:
            return count
        if self.edges is not None:
            return int((np.diff(self.edges[: count + 1]) > self.layout.first_piece).sum())
        return (count - 1) * self.has_share(0) + self.has_share(count - 1)

    def share(self, batch: int) -> list[Piece]:
        """Return this rank's pieces of a global batch."""
        first, last = self.samples_before(batch), self.samples_before(batch + 1)
        if self.order:
            indices, repeats = self.order.at(first, last)
        else:
            indices, repeats = np.arange(first, last), np.zeros(last - first, np.int64)
        pieces = []
        for start, stop in self.layout.own_pieces(len(indices)):
            if stop <= len(indices):
                pieces.append(Piece(indices[start:stop], repeats[start:stop], batch, start))
            else:
                # Pad from the same batch, since `batches=` may have grouped samples by shape.
                laps, places = np.divmod(np.arange(start, stop), len(indices))
                pieces.append(Piece(indices[places], repeats[places] + (laps << 32), batch, start))
        return pieces

    def indices(self, batch: int) -> Indices:
        return np.concatenate([piece.indices for piece in self.share(batch)])

    def sample_keys(self, piece: Piece) -> list[int]:
        keys = mix(mix(text_key("sample", self.seed, self.epoch), piece.indices), piece.draws)
        return list(keys.tolist())

    def collate_key(self, piece: Piece) -> int:
        return text_key("collate", self.seed, self.epoch, piece.batch, piece.start)
