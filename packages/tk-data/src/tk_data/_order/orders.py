"""An epoch's order: which index of the dataset comes at each place."""

from typing import Protocol

import numpy as np

from tk_data._order.hashing import Draws, Indices, shuffled

# A shuffle is computed this many places at a time, to spread NumPy's cost per call.
_BLOCK = 8192


class Order(Protocol):
    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        """Return the indices at places `first:last`, and how often each came earlier."""


class Sequential:
    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        return np.arange(first, last), np.zeros(last - first, np.int64)


class Shuffled:
    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length, self._seed, self._epoch = length, seed, epoch
        self._block = (0, np.arange(0))

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        start, block = self._block
        if first < start or last > start + len(block):
            places = np.arange(first, min(max(last, first + _BLOCK), self._length))
            start, block = first, shuffled(places, self._length, self._seed, self._epoch)
            self._block = start, block
        return block[first - start : last - start], np.zeros(last - first, np.int64)


class Listed:
    def __init__(self, indices: Indices | Draws, repeats: Indices | Draws) -> None:
        self._indices, self._repeats = indices, repeats

    def at(self, first: int, last: int) -> tuple[Indices, Indices]:
        indices, repeats = self._indices[first:last], self._repeats[first:last]
        return indices.astype(np.int64), repeats.astype(np.int64)
