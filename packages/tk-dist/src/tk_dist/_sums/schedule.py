"""Who sends which elements to whom in an ordered sum. This is recursive halving, on any tree.

A subtree's sum is spread over the ranks that hold its leaves. Among consecutive ranks, the even
ones own the first half of the elements and the odd ones the second, and so on with each further
bit of the rank. So when two subtrees are added, each element's new owner already holds one of its
two terms, and receives only the other.

Nearest ranks meet first. With 8 ranks on a node, only an eighth of the bytes leave the node.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tk_dist._sums.tree import Bounds, Span, halves


class Term(NamedTuple):
    """Elements `start` to `stop` of a subtree's sum."""

    peer: int  # The rank that sends or receives them, or this rank if they stay here.
    part: int  # Which of this rank's parts holds them, unless they are received.
    untouched: bool  # They are as a rank passed them in, so they may still be half precision.
    start: int
    stop: int


class Round(NamedTuple):
    """Messages that travel at once, and the additions that follow. One message at most a peer."""

    sends: list[Term]
    additions: list[tuple[Term, Term]]  # The sum replaces the first that is on this rank.


def _owners(ranks: range, whole: Span, window: Span) -> Iterator[tuple[int, int, int]]:
    """Yield `(rank, start, stop)` for the elements in `window`, when `ranks` share `whole`."""
    start, stop = max(whole[0], window[0]), min(whole[1], window[1])
    if start >= stop:
        return
    if len(ranks) == 1:
        yield ranks[0], start, stop
        return
    middle, bit = sum(whole) // 2, ranks[0] // ranks.step % 2
    yield from _owners(ranks[bit::2], (whole[0], middle), window)
    yield from _owners(ranks[1 - bit :: 2], (middle, whole[1]), window)


def owned(rank: int, ranks: range, length: int) -> Span:
    """Return the elements that `rank` owns when `ranks` share `length` of them."""
    start, stop = 0, length
    while len(ranks) > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if rank // ranks.step % 2 else (start, middle)
        ranks = ranks[ranks.index(rank) % 2 :: 2]
    return start, stop


@functools.lru_cache(maxsize=1024)  # A model has a length for each bucket.
def rounds(bounds: Bounds, rank: int, length: int) -> list[Round]:
    """Return one rank's rounds in the sum of all ranks' leaves, each of `length` elements.

    A round is one depth of the tree, so all ranks take their messages in the same order.
    """
    count, whole, parts = bounds[-1], (0, length), 0
    by_depth: dict[int, Round] = {}

    def holders(span: Span) -> range:
        return range(bisect.bisect(bounds, span[0]) - 1, bisect.bisect(bounds, span[1] - 1))

    def visit(span: Span, depth: int) -> int:
        """Plan this rank's work for a subtree. Return the part in which its sum ends up."""
        nonlocal parts
        ranks = holders(span)
        if len(ranks) == 1:
            parts += 1
            return parts - 1
        sends, additions = by_depth.setdefault(depth, Round([], []))
        sides = [
            (holders(half), visit(half, depth + 1) if rank in holders(half) else -1)
            for half in halves(span, count)
        ]
        kept, terms = owned(rank, ranks, length), []
        for side, part in sides:
            untouched = len(side) == 1
            terms.append(
                [
                    Term(peer, part, untouched, start, stop)
                    for peer, start, stop in _owners(side, whole, kept)
                ]
            )
            if rank in side:
                for peer, start, stop in _owners(ranks, whole, owned(rank, side, length)):
                    if peer != rank:
                        sends.append(Term(peer, part, untouched, start, stop))
        # One side is a single term on this rank. Cut it where the other side's terms are cut.
        for pair in itertools.product(*terms):
            start, stop = max(term.start for term in pair), min(term.stop for term in pair)
            left, right = (term._replace(start=start, stop=stop) for term in pair)
            additions.append((left, right))
        return next(part for _, part in sides if part >= 0)

    visit((0, count), 0)
    return [by_depth[depth] for depth in sorted(by_depth, reverse=True) if any(by_depth[depth])]
