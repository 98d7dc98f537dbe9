"""Calls a stream's `make`, and keeps lanes from affecting each other through what it holds."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tk_data._base.search import Search
from tk_data._order.hashing import Words
from tk_data._reading.global_generators import GlobalSeeder
from tk_data._reading.own_generators import Generators


class UnseededError(Exception):
    """A lane has drawn from a generator that is seeded only from now on, so it must read again."""


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class Maker:
    """What all the lanes in one process share.

    A generator that `make` holds, as in a transform, is seeded for each sample, but only once a
    lane has drawn from it. One that is merely copied must keep its state: Hugging Face shuffles
    shards with such a copy, and all lanes must agree on their order.
    """

    def __init__(self, make: Callable[[int, int, int], Iterable[Any]], lanes: int) -> None:
        self._make, self.lanes = make, lanes
        self._globals = GlobalSeeder()
        self._generators = Generators(make, "make")
        self._seeded: set[int] = set()
        self._untouched: dict[int, bytes] = {}
        search = Search(make, "make", lambda k: hasattr(k, "__next__") or _is_resumable_iterable(k))
        self._held = {id(found.value): found for found in search.found}

    def iterable(self, lane: int, epoch: int) -> Any:
        made = self._make(lane, self.lanes, epoch)
        if not (hasattr(made, "__iter__") or hasattr(made, "__getitem__")):
            raise TypeError(f"make must return an iterable, not a {type(made).__name__}")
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

    def seed_each(self, keys: Words) -> Iterator[int]:
        for key in self._globals.seed_each(keys):
            if self._seeded:
                self._generators.seed(key, self._seeded)
            yield key

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Watch the generators in a block, and put them back after it."""
        with self._generators.preserved():
            self._untouched = self._unseeded_states()
            yield

    def check_draws(self) -> None:
        if self._untouched:
            now = self._unseeded_states()
            if drawn := [
                identity for identity in now if now[identity] != self._untouched[identity]
            ]:
                self._seeded.update(drawn)
                self._untouched = self._unseeded_states()
                raise UnseededError

    def _unseeded_states(self) -> dict[int, bytes]:
        if len(self._seeded) == len(members := self._generators.members):
            return {}
        states = zip(members, self._generators.fingerprint(), strict=True)
        return {identity: state for identity, state in states if identity not in self._seeded}


def _is_resumable_iterable(kind: type) -> bool:
    return hasattr(kind, "__iter__") and is_stateful(kind)
