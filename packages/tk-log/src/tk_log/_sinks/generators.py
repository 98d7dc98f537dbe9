"""Gives the sinks random generators of their own, so that they cannot change training's draws."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    equal: Callable[[Any, Any], bool]


def _global_generators() -> dict[str, _Generator]:
    """Return the generators that exist now. It imports nothing and never starts CUDA."""
    found = {"python": _Generator(random.getstate, random.setstate, tuple.__eq__)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = _Generator(lambda: numpy.get_state(False), numpy.set_state, _equal)
    if torch := sys.modules.get("torch"):
        cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for index, each in enumerate([torch.default_generator, *cuda]):
            found[f"torch {index}"] = _Generator(each.get_state, each.set_state, torch.equal)
    return found


def _equal(one: Any, other: Any) -> bool:
    """Compare two of NumPy's states, which are dicts that hold arrays."""
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    return bool(one.tobytes() == other.tobytes() if hasattr(one, "tobytes") else one == other)


class OwnGenerators:
    """The sinks' states of the global generators that they draw from.

    They last from call to call, or a sink's random names and delays would all be the same.
    """

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        generators = _global_generators()
        training = {name: generator.get_state() for name, generator in generators.items()}
        try:
            for name, state in self._states.items():
                generators[name].set_state(state)
            yield
        finally:
            for name, generator in generators.items():
                # Setting a state costs more than comparing it, and most sinks never draw.
                if not generator.equal(state := generator.get_state(), training[name]):
                    generator.set_state(training[name])
                    self._states[name] = state
