"""Gives the sinks random generators of their own, so that they cannot change training's draws."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

Access = tuple[Callable[[], Any], Callable[[Any], object]]  # Gets a state, and sets it.


def _global_generators() -> dict[str, Access]:
    """Return the generators that exist now. It imports nothing and never starts CUDA."""
    found: dict[str, Access] = {"python": (random.getstate, random.setstate)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = functools.partial(numpy.get_state, legacy=False), numpy.set_state
    if torch := sys.modules.get("torch"):
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators += torch.cuda.default_generators
        found |= {
            f"torch {i}": (each.get_state, each.set_state) for i, each in enumerate(generators)
        }
    return found


class OwnGenerators:
    """The sinks' states of the global generators.

    They last from call to call, or a sink's random names and delays would all be the same.
    """

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        generators = _global_generators()
        training = {name: get() for name, (get, _) in generators.items()}
        try:
            for name, state in self._states.items():
                generators[name][1](state)
            yield
        finally:
            try:
                self._states = {name: get() for name, (get, _) in generators.items()}
            finally:
                for name, (_, put) in generators.items():
                    put(training[name])
