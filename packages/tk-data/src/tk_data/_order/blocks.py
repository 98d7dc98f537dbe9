"""The shuffle of data that is read in blocks. Saved runs depend on every constant in this file.

Data that fits the budget is permuted in full. Otherwise the blocks are permuted and laid end to
end, each with its samples permuted, and that line is cut into lanes. Lane l fills the l-th part of
every global batch, so a rank reads only the blocks of its own lanes. A lane is cut into `window`
stretches that take turns, so that neighbours in a batch come from different blocks.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tk_data._base.arguments import integer
from tk_data._order.hashing import Indices, Words, mix, shuffled, text_key
from tk_data._order.plan import Spans

BUDGET = 2**33  # The bytes of the blocks that a loader has in use at once, over all ranks.
# A block also costs an entry of the cache, and memory for each sample, however small it is.
LEAST_BLOCK_BYTES, _LEAST_SAMPLE_BYTES = 2**20, 128
_MOST_LANES, _LONGEST_WINDOW = 64, 32
_ROUNDS = 6


class Blocks(NamedTuple):
    """How a dataset is stored, and how it is shuffled."""

    counts: Indices  # The samples of each block; none is empty.
    sizes: Indices  # Their bytes, inflated.
    lanes: int = 0  # 0 for a full permutation.
    window: int = 0  # The blocks that a lane has in use.
    order: int = 2  # 1 is that of release 0.2.0, in which a lane permutes one window at a time.

    def charges(self) -> Indices:
        """Return what each block takes of the budget."""
        least = np.maximum(self.counts * _LEAST_SAMPLE_BYTES, LEAST_BLOCK_BYTES)
        return np.maximum(self.sizes, least)

    def within(self, budget: float, share: float = 1) -> "Blocks":
        """Choose the shuffle, for a dataset that fills at most `share` of each batch."""
        if (charges := self.charges()).sum() <= budget:
            return Blocks(self.counts, self.sizes)
        in_use = max(1, int(budget) // typical_size(charges))
        window = min(in_use, _LONGEST_WINDOW, math.ceil(share * _LONGEST_WINDOW))
        return Blocks(self.counts, self.sizes, _count_lanes(in_use // window), window)

    def as_released(self) -> "Blocks":
        """Choose the shuffle as release 0.2.0 did."""
        lanes = _count_lanes(2**33 // (size := typical_size(self.sizes) + 1))
        window = min(8, max(1, 5 * 2**30 // (lanes * size)))
        return self._replace(lanes=lanes, window=window, order=1)

    def save(self) -> dict[str, int]:
        return {"lanes": self.lanes, "window": self.window, "block_order": self.order}

    def as_saved(self, saved: Mapping[str, Any]) -> "Blocks":
        if (order := saved.get("block_order", 1)) not in (1, 2):
            raise ValueError(f"The state has block_order={order}; use the release that saved it.")
        lanes = integer("lanes", saved["lanes"], 0)
        window = integer("window", saved["window"], min(lanes, 1))
        return self._replace(lanes=lanes, window=window, order=order)


def share_budget(sources: Sequence[Blocks | None], weights: Sequence[float]) -> list[Blocks | None]:
    """Choose the shuffles of a mix's sources, so that together they keep to the budget."""
    # More than its weight, since the weights may change while the shuffles stay.
    shares = [weight + 1 / len(weights) for weight in weights]
    stored = [(int(b.charges().sum()), n, b) for n, b in enumerate(sources) if b]
    chosen, budget, rest = list(sources), float(BUDGET), math.fsum(shares[n] for _, n, _ in stored)
    # Those that need less than their part go first, and leave the difference to the others.
    for need, number, blocks in sorted(stored, key=lambda source: source[0] / shares[source[1]]):
        part = budget * shares[number] / rest
        chosen[number] = blocks.within(part, shares[number])
        budget, rest = budget - min(need, part), rest - shares[number]
    return chosen


def typical_size(sizes: Indices) -> int:
    """Return the size of the block that a typical byte lies in."""
    values: list[int] = sizes.tolist()  # Their squares would overflow NumPy's integers.
    return sum(size * size for size in values) // max(sum(values), 1)


def _count_lanes(most: int) -> int:
    """Return a power of two, as numbers of nodes tend to be."""
    return min(_MOST_LANES, 1 << max(0, most.bit_length() - 1))


class Line:
    """One epoch's permuted blocks, end to end. Any range of its places can be a lane."""

    def __init__(self, blocks: Blocks, seed: int, epoch: int) -> None:
        self._blocks, self._key, counts = blocks, text_key("blocks", seed, epoch), blocks.counts
        numbers = shuffled(np.arange(len(counts)), len(counts), self._key, 0)
        self._firsts = (np.cumsum(counts) - counts)[numbers]
        self._edges = np.concatenate([[0], np.cumsum(counts[numbers])])

    def indices(self, cuts: Indices, lanes: Indices, offsets: Indices) -> Indices:
        """Return the index of sample number `offsets[i]` of lane `lanes[i]`, for each i.

        Lane l is the places `cuts[l]:cuts[l + 1]` of the line.
        """
        locate = self._by_windows if self._blocks.order == 1 else self._by_stretches
        blocks = self._block(places := locate(cuts, lanes, offsets))
        starts, stops = self._edges[blocks], self._edges[blocks + 1]
        keys = mix(self._key ^ 1, blocks)
        return self._firsts[blocks] + permuted(places - starts, stops - starts, keys)

    def _by_stretches(self, cuts: Indices, lanes: Indices, offsets: Indices) -> Indices:
        turns, stretches = np.divmod(offsets, self._blocks.window)
        lengths, longer = np.divmod(np.diff(cuts)[lanes], self._blocks.window)
        places: Indices = cuts[lanes] + stretches * lengths + np.minimum(stretches, longer) + turns
        return places

    def _by_windows(self, cuts: Indices, lanes: Indices, offsets: Indices) -> Indices:
        edges, window, count = self._edges, self._blocks.window, len(cuts) - 1
        places = cuts[lanes] + offsets
        # Staggered, so that the lanes do not all need a new window in the same step.
        origins = (self._block(cuts[:-1]) - np.arange(count) * window // count)[lanes]
        first = origins + (self._block(places) - origins) // window * window
        starts: Indices = np.maximum(cuts[lanes], edges[np.maximum(first, 0)])
        stops = np.minimum(cuts[lanes + 1], edges[np.minimum(first + window, len(edges) - 1)])
        return starts + permuted(places - starts, stops - starts, mix(self._key, starts))

    def _block(self, places: Indices) -> Indices:
        return np.searchsorted(self._edges, places, "right") - 1


class Laned:
    """An epoch's order, in which the lanes take turns once in every `period` places."""

    def __init__(self, blocks: Blocks, period: int, seed: int, epoch: int) -> None:
        self._line = Line(blocks, seed, epoch)
        self._spans, self._period = Spans(length := int(blocks.counts.sum())), period
        self._steps, rest = divmod(length, period)
        lanes = min(blocks.lanes, period)
        # Where each lane's part starts in a whole batch, and in the short one at the end.
        self._parts = np.arange(lanes + 1) * period // lanes
        self._last_parts = np.arange(lanes + 1) * rest // lanes

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        return self._spans.at(first, last, self._compute), np.zeros(last - first, np.int64)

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
