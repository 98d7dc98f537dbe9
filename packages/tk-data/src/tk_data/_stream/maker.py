"""Calls a stream's `make`, and keeps lanes from affecting each other through what it holds."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from tk_data._base.search import Search
from tk_data._order.hashing import text_key
from tk_data._reading.global_generators import borrow
from tk_data._reading.own_generators import Generators

Make = Callable[[int, int, int], Iterable[Any]]


class UnseededError(Exception):
    """A lane has drawn from a generator that is seeded only from now on, so it must read again."""


class Maker:
    """What all the lanes in one process share.

    A generator that `make` holds, as in a transform, is seeded for each sample, but only once a
    lane has drawn from it. One that is merely copied must keep its state: Hugging Face shuffles
    shards with such a copy, and all lanes must agree on their order.
    """

    def __init__(self, make: Make, lanes: int, seed: int) -> None:
        self._make, self.lanes, self.run_seed = make, lanes, seed
        self.openings: dict[int, bytes] = {}  # By lane, a digest of its first samples in the run.
        self.notices: set[str] = set()
        self._generators = Generators(make, "make")
        self._seeded: set[Any] = set()
        search = Search(make, "make", _has_position)
        self._held = {id(found.value): found for found in search.found}

    def iterable(self, lane: int, epoch: int) -> Any:
        self.seed(text_key("make", self.run_seed, lane, epoch))
        made = self._make(lane, self.lanes, epoch)
        if held := self._held.get(id(made)):
            if hasattr(made, "__next__"):
                raise TypeError(
                    f"make returns `{held.path}`, an iterator that all lanes and epochs would "
                    "share. Create it inside make"
                )
            # A copy, or a position that is loaded would stay for other lanes and epochs.
            made = copy.copy(made)
            if hasattr(made, "__dict__"):  # Hugging Face's `__setstate__` adopts the original's.
                made.__dict__ = dict(vars(made))
        return made

    def seed(self, key: int) -> None:
        self._generators.seed(key, self._seeded)

    def watch(self) -> None:
        """Call this before reading a batch."""
        borrow(self._generators.members)
        self._before = self._generators.fingerprints()

    def check_draws(self) -> None:
        if unseeded := self._before.keys() - self._seeded:
            now = self._generators.fingerprints()
            if drawn := {one for one in unseeded if now[one] != self._before[one]}:
                self._seeded |= drawn
                raise UnseededError


def is_resumable(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def _has_position(kind: type) -> bool:
    return hasattr(kind, "__next__") or (hasattr(kind, "__iter__") and is_resumable(kind))
