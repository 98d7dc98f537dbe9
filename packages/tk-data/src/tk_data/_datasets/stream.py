"""Data that can only be iterated."""

from collections.abc import Callable, Iterable
from typing import Any

from tk_data._base.arguments import integer


class Stream:
    """Lets a `Loader` read what has no index: filters, packing, or any `IterableDataset`.

    The data comes in `lanes` independent parts. Lane `l` fills the `l`-th part of every global
    batch, and starts its next epoch when it ends. So the loader never ends: loop over
    `loader.steps(n)`. The batches are the same on any number of workers and ranks.

    The global generators are seeded for each sample, from the seed, the lane, the epoch and the
    count. A lane resumes from its iterable's `state_dict`, if it has one. Otherwise it reads its
    epoch again up to the saved place, with a warning. Either way, what is read again must match a
    checksum in the state.

    Args:
        make: `make(lane, lanes, epoch)` returns a new iterable over that lane's samples. It must
            not depend on the rank or the worker.
        lanes: The most processes that can share the reading. Ranks that share a lane each read all
            of it, so use a multiple of every world size times `num_workers`. It is fixed for a run.

    Examples:
        >>> from tk_data import Loader
        >>> stream = Stream(lambda lane, lanes, epoch: range(lane, 6, lanes), lanes=2)
        >>> [batch.tolist() for batch in Loader(stream, 4).steps(2)]
        [[0, 2, 1, 3], [4, 0, 5, 1]]
    """

    def __init__(self, make: Callable[[int, int, int], Iterable[Any]], *, lanes: int = 1) -> None:
        if not callable(make):
            raise TypeError(
                "make must be a function of (lane, lanes, epoch) that returns an iterable, "
                f"not a {type(make).__name__}."
            )
        self._make, self._lanes = make, integer("lanes", lanes, 1)
