"""The order of a mix. Saved runs depend on every constant in this file.

A mix is one endless sequence of draws. The weights say which source each draw comes from, and a
source's draws go through one permutation of its samples after another.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tk_data._order.blocks import Blocks, Line, permuted
from tk_data._order.hashing import Indices, mix, text_key
from tk_data._order.plan import Spans


class MixSource(NamedTuple):
    name: str
    length: int
    weight: float
    blocks: Blocks | None


class Turns:
    """Which source has each turn, such that any run of turns is in proportion to the weights.

    The sources are the leaves of a Huffman tree. Of the first n turns that reach a node, its
    lighter child gets its share of n, rounded. Products of floats are the same on every machine.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._leaves = count = len(weights)
        self._shares = np.zeros(2 * count - 1)
        self._children = np.zeros((2 * count - 1, 2), np.int64)  # The heavier, then the lighter.
        heap = sorted((weight, number) for number, weight in enumerate(weights))
        for node in range(count, 2 * count - 1):
            (light, first), (heavy, second) = heapq.heappop(heap), heapq.heappop(heap)
            self._shares[node] = light and light / (light + heavy)
            self._children[node] = second, first
            heapq.heappush(heap, (light + heavy, node))

    def at(self, turns: Indices) -> tuple[Indices, Indices]:
        """Return the source of each turn, and how many turns that source had before."""
        nodes, turns = np.full(len(turns), len(self._shares) - 1), turns.copy()
        while len(inner := np.flatnonzero(nodes >= self._leaves)):
            shares, turn = self._shares[nodes[inner]], turns[inner]
            before, after = (((turn + n) * shares + 0.5).astype(np.int64) for n in (0, 1))
            turns[inner] = np.where(after > before, before, turn - before)
            nodes[inner] = self._children[nodes[inner], after - before]
        return nodes, turns

    def counts(self, turns: int) -> list[int]:
        """Return how many of the first `turns` each source has."""
        counts = [turns] * len(self._shares)
        for node in reversed(range(self._leaves, len(counts))):
            heavier, lighter = self._children[node]
            counts[lighter] = int(counts[node] * self._shares[node] + 0.5)
            counts[heavier] = counts[node] - counts[lighter]
        return counts[: self._leaves]


class Mixed:
    """One epoch of a mix, as indices into its sources laid end to end.

    Place p has turn `first_turn + p`. `drawn` counts each source's draws before turn 0. Without a
    seed, each source is read in order.
    """

    def __init__(
        self,
        sources: Sequence[MixSource],
        drawn: Sequence[int],
        first_turn: int,
        length: int,
        seed: int | None,
    ) -> None:
        self._drawn, self._first_turn, self._shuffle = np.array(drawn), first_turn, seed is not None
        self._turns = Turns([source.weight for source in sources])
        self._lengths = np.array([source.length for source in sources])
        self._starts = np.cumsum(self._lengths) - self._lengths
        keys = [text_key("mix", seed or 0, source.name) for source in sources]
        self._keys = np.array(keys, np.uint64)
        self._laned = {
            number: _LanedSource(source.blocks, keys[number])
            for number, source in enumerate(sources)
            if source.blocks and source.blocks.lanes and self._shuffle
        }
        self._spans = Spans(length)

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        """Return a whole global batch, since the places within one are sorted by lane."""
        indices, passes, lanes, widths = self._spans.at(first, last, self._compute)
        if not self._laned:
            return indices, passes
        order = _by_lane(np.searchsorted(self._starts, indices, "right"), lanes, widths)
        return indices[order], passes[order]

    def _compute(self, places: Indices) -> Indices:
        """Return each place's index, its source's pass, its lane, and that source's lanes."""
        sources, draws = self._turns.at(np.maximum(self._first_turn + places, 0))
        lengths = self._lengths[sources]
        passes, indices = np.divmod(draws + self._drawn[sources], lengths)
        lanes, widths = np.zeros_like(places), np.ones_like(places)
        plain = np.full(len(places), self._shuffle)
        for number, own in group_by(sources) if self._laned else ():
            if laned := self._laned.get(number):
                for nth_pass, chosen in group_by(passes[own]):
                    part = own[chosen]
                    indices[part], lanes[part] = laned.at(nth_pass, indices[part])
                widths[own], plain[own] = laned.lanes, False
        keys = mix(self._keys[sources[plain]], passes[plain])
        indices[plain] = permuted(indices[plain], lengths[plain], keys)
        return np.stack([self._starts[sources] + indices, passes, lanes, widths])


class _LanedSource:
    """A source that is stored in blocks. Its lanes take turns, one draw each."""

    def __init__(self, blocks: Blocks, key: int) -> None:
        self._blocks, self._key, self.lanes = blocks, key, blocks.lanes
        # With a stride near the golden section, any run of draws is spread evenly over the lanes.
        strides = range(self.lanes * 618 // 1000, self.lanes + 1)
        stride = next(stride for stride in strides if math.gcd(stride, self.lanes) == 1)
        self._lane_order = np.arange(self.lanes) * stride % self.lanes
        size, longer = divmod(int(blocks.counts.sum()), self.lanes)
        sizes = size + np.bincount(self._lane_order[:longer], minlength=self.lanes)
        self._cuts = np.concatenate([[0], np.cumsum(sizes)])
        self._lines: dict[int, Line] = {}

    def at(self, nth_pass: int, draws: Indices) -> tuple[Indices, Indices]:
        """Return the indices and the lanes of draws within one pass over the source."""
        if nth_pass not in self._lines:
            line = Line(self._blocks, self._key, nth_pass)
            self._lines = {**dict(list(self._lines.items())[-1:]), nth_pass: line}
        offsets, turns = np.divmod(draws, self.lanes)
        lanes = self._lane_order[turns]
        return self._lines[nth_pass].indices(self._cuts, lanes, offsets), lanes


def group_by(values: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct value, with the places that hold it."""
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def _by_lane(sources: Indices, lanes: Indices, widths: Indices) -> Indices:
    """Sort a batch so that each lane keeps to its part of it, and so to one or two ranks.

    Each source stays spread over the whole batch.
    """
    groups = sources * int(widths.max(initial=1)) + lanes
    order = np.argsort(groups, kind="stable")
    ranked = groups[order]
    firsts, lasts = np.searchsorted(ranked, ranked), np.searchsorted(ranked, ranked, "right")
    within = (np.arange(len(order)) - firsts + 0.5) / (lasts - firsts)
    return order[np.argsort((lanes[order] + within) / widths[order], kind="stable")]
