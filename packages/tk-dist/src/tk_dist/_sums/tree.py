"""The fixed tree along which `count` values are added.

Its shape decides the bits of every run, so it must never change.

The indices are cut into 2 equal blocks, each of those into 3, then into 2, 5, 7, 2, 3, ...: one cut
for each prime power (2, 3, 4, 5, 7, 8, 9, ...) that divides the count. The blocks of one cut are
added by halves. Any world size that divides the count therefore lines up with the blocks after a
few cuts, and a rank's share is a few whole subtrees however large the count grows. Plain halving
would not do: a third of it takes one more subtree each time the count is quadrupled.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
Span = tuple[int, int]  # The indices of a subtree, as the arguments of `range`.
Bounds = range | tuple[int, ...]  # Where each rank's consecutive indices start, and then the count.


@functools.lru_cache(maxsize=16)
def _block_lengths(count: int) -> list[int]:
    """Return the length of the blocks after each cut: 6, 2 and 1 for 12."""
    lengths, blocks = [], 1
    for divisor in range(2, count + 1):
        if count % divisor == 0 and blocks % divisor:
            blocks = math.lcm(blocks, divisor)
            lengths.append(count // blocks)
    return lengths


def halves(span: Span, count: int) -> tuple[Span, Span]:
    """Return the two subtrees whose sum is `span`."""
    start, stop = span
    block = next(length for length in _block_lengths(count) if length < stop - start)
    middle = stop - (stop - start) // block // 2 * block
    return (start, middle), (middle, stop)


@functools.lru_cache(maxsize=16)
def _branches(count: int) -> frozenset[Span]:
    """Return every subtree that is more than a leaf."""
    found, todo = set(), [(0, count)]
    while todo:
        start, stop = todo.pop()
        if stop - start > 1:
            found.add((start, stop))
            todo += halves((start, stop), count)
    return frozenset(found)


class Fold(Generic[T]):
    """Takes the values of consecutive subtrees, and combines two as soon as they are siblings."""

    def __init__(self, count: int, combine: Callable[[T, T], T]) -> None:
        self._branches = _branches(count)
        self._combine = combine
        self.spans: list[Span] = []
        self.values: list[T] = []

    def push(self, span: Span, value: T) -> None:
        start, stop = span
        while self.spans and (self.spans[-1][0], stop) in self._branches:
            start = self.spans.pop()[0]
            value = self._combine(self.values.pop(), value)
        self.spans.append((start, stop))
        self.values.append(value)


@functools.lru_cache(maxsize=16)
def subtrees_by_rank(bounds: Bounds) -> list[list[Span]]:
    """Return the largest subtrees within each rank's share of the indices."""
    subtrees = []
    for start, stop in itertools.pairwise(bounds):
        fold = Fold[None](bounds[-1], lambda left, right: None)
        for index in range(start, stop):
            fold.push((index, index + 1), None)
        subtrees.append(fold.spans)
    return subtrees
