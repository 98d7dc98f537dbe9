"""The shuffle of data that is read in blocks. Saved runs depend on every constant in this file.

The blocks are permuted and laid end to end, each with its samples permuted. That line is cut into
lanes, a lane into windows of a few blocks, and each window is permuted. Lane l fills the l-th part
of every global batch, so a rank reads only the blocks of its own lanes, and each of them once.
"""

from typing import NamedTuple

import numpy as np

from tk_data._order.hashing import Indices, Words, mix, shuffled, text_key

_ROUNDS = 6
# An order is computed this many places at a time, to spread NumPy's cost per call.
_SPAN = 4096


class Blocks(NamedTuple):
    """How a dataset is stored, and the shuffle that suits it."""

    counts: Indices  # The samples of each block; none is empty.
    lanes: int
    window: int  # In blocks.


class Line:
    """One epoch's permuted blocks, end to end. Any range of its places can be a lane."""

    def __init__(self, counts: Indices, window: int, seed: int, epoch: int) -> None:
        self._window, self._key = window, text_key("blocks", seed, epoch)
        blocks = shuffled(np.arange(len(counts)), len(counts), self._key, 0)
        self._firsts = (np.cumsum(counts) - counts)[blocks]
        self._edges = np.concatenate([[0], np.cumsum(counts[blocks])])

    def indices(self, cuts: Indices, lanes: Indices, offsets: Indices) -> Indices:
        """Return the index of sample number `offsets[i]` of lane `lanes[i]`, for each i.

        Lane l is the places `cuts[l]:cuts[l + 1]` of the line.
        """
        edges, window, count = self._edges, self._window, len(cuts) - 1
        places = cuts[lanes] + offsets
        # Staggered, so that the lanes do not all need a new window in the same step.
        origins = (self._block(cuts[:-1]) - np.arange(count) * window // count)[lanes]
        first = origins + (self._block(places) - origins) // window * window
        starts = np.maximum(cuts[lanes], edges[np.maximum(first, 0)])
        stops = np.minimum(cuts[lanes + 1], edges[np.minimum(first + window, len(edges) - 1)])
        places = starts + permuted(places - starts, stops - starts, mix(self._key, starts))
        blocks = self._block(places)
        starts, stops, keys = edges[blocks], edges[blocks + 1], mix(self._key ^ 1, blocks)
        return self._firsts[blocks] + permuted(places - starts, stops - starts, keys)

    def _block(self, places: Indices) -> Indices:
        return np.searchsorted(self._edges, places, "right") - 1


class Laned:
    """An epoch's order, in which the lanes take turns once in every `period` places."""

    def __init__(self, blocks: Blocks, period: int, seed: int, epoch: int) -> None:
        self._line = Line(blocks.counts, blocks.window, seed, epoch)
        self._length, self._period = int(blocks.counts.sum()), period
        self._steps, rest = divmod(self._length, period)
        lanes = min(blocks.lanes, period)
        # Where each lane's part starts in a whole batch, and in the short one at the end.
        self._parts = np.arange(lanes + 1) * period // lanes
        self._last_parts = np.arange(lanes + 1) * rest // lanes
        self._spans: list[tuple[int, Indices]] = []  # The reader's, and those of reading ahead.

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        held = (s for s in self._spans if s[0] <= first and last <= s[0] + len(s[1]))
        if (span := next(held, None)) is None:
            places = np.arange(first, min(max(last, first + _SPAN), self._length))
            span = first, self._compute(places)
        self._spans = [span, *(other for other in self._spans[:3] if other is not span)]
        return span[1][first - span[0] : last - span[0]], np.zeros(last - first, np.int64)

    def _compute(self, places: Indices) -> Indices:
        steps, places = np.divmod(places, self._period)
        whole, parts, last_parts = steps < self._steps, self._parts, self._last_parts
        lanes = np.where(
            whole, *(np.searchsorted(p, places, "right") - 1 for p in (parts, last_parts))
        )
        within = places - np.where(whole, parts[lanes], last_parts[lanes])
        offsets = steps * np.diff(parts)[lanes] + within
        return self._line.indices(self._steps * parts + last_parts, lanes, offsets)


def permuted(places: Indices, lengths: Indices, keys: Words) -> Indices:
    """Return, for each i, entry `places[i]` of the permutation `keys[i]` of `range(lengths[i])`."""
    # A Feistel network permutes a square, and what lands beyond the length goes through it again.
    # Square roots are rounded correctly on every machine.
    sides = np.sqrt(lengths).astype(np.uint64) + np.uint64(2)
    values, limits = places.astype(np.uint64), lengths.astype(np.uint64)
    pending = np.flatnonzero(lengths > 1)
    while len(pending):
        side, key = sides[pending], keys[pending]
        left, right = np.divmod(values[pending], side)
        for number in range(_ROUNDS):
            noise = mix(key, right + np.uint64(number << 32)) >> np.uint64(1)
            left, right = right, (left + noise) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= limits[pending]]
    return values.astype(np.int64)
