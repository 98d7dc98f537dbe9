"""A run's sinks. One that fails never stops training, and one that draws never changes it."""

import collections
import contextlib
import copy
import importlib.util
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tk_log._common import logger
from tk_log._common.waiting import Wait
from tk_log._format.rows import Row
from tk_log._sinks.sink import Sink

SinkSpec = str | Callable[[int, dict[str, Any]], object]


def checked_sinks(sinks: SinkSpec | Iterable[SinkSpec]) -> list[SinkSpec]:
    specs = [sinks] if isinstance(sinks, str) or callable(sinks) else list(sinks)
    for spec in (spec for spec in specs if not callable(spec)):
        if spec not in ("tensorboard", "wandb"):
            raise ValueError(f"Unknown sink {spec!r}; use 'tensorboard', 'wandb' or a function.")
        # A folder of that name beside the script passes for a package with no origin.
        if not getattr(importlib.util.find_spec(spec), "origin", None):
            raise ImportError(f"The sink needs `pip install {spec}`, or tk-log's extra `{spec}`.")
    return [spec for index, spec in enumerate(specs) if spec not in specs[:index]]


class _Function(Sink):
    def __init__(self, function: Callable[[int, dict[str, Any]], object]) -> None:
        self._function = function

    def write(self, row: Row) -> None:
        values = {key: value for key, value in row.items() if key not in ("step", "time")}
        self._function(row["step"], copy.deepcopy(values))


def _open(spec: SinkSpec, directory: Path, run_id: str, config: dict[str, Any]) -> Sink:
    if callable(spec):
        return _Function(spec)
    if spec == "wandb":
        from tk_log._sinks.wandb import WeightsAndBiases

        return WeightsAndBiases(directory, run_id, config)
    from tk_log._sinks.tensorboard import TensorBoard

    return TensorBoard(directory)


class Sinks:
    """A run's sinks, whose failures become warnings."""

    def __init__(self) -> None:
        self._failures = collections.Counter[int]()
        self._states: dict[str, Any] = {}
        self._sinks: list[tuple[object, Sink]] = []

    def add(self, spec: SinkSpec, directory: Path, run_id: str, config: dict[str, Any]) -> None:
        name = getattr(spec, "__name__", spec)
        try:
            with Wait(lambda: f"the sink {name!r} to start").watched(), self._own_generators():
                self._sinks.append((name, _open(spec, directory, run_id, config)))
        except Exception:
            logger.warning("The sink %r did not start, and is left out.", name, exc_info=True)

    def each(self, task: str, action: Callable[[Sink], None]) -> None:
        """Apply `action` to each sink. `task` completes "waiting for the sink to"."""
        for index, (name, sink) in enumerate(self._sinks):
            guard = self._own_generators if sink.runs_foreign_code else contextlib.nullcontext
            try:
                with Wait(partial("the sink {!r} to {}".format, name, task)).watched(), guard():
                    action(sink)
            except Exception as error:
                count = self._failures[index] = self._failures[index] + 1
                if str(count).rstrip("0") == "1":  # The 1st, 10th, 100th and so on.
                    message = "The sink %r failed (%d so far), and training goes on: %r"
                    logger.warning(message, name, count, error, exc_info=count == 1)

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        """Swap in the sinks' states of the global generators, so that training's stay as they are.

        The states last from call to call, or a sink's random names and delays would all be equal.
        """
        generators = _global_generators()
        training = {name: get() for name, (get, _) in generators.items()}
        try:
            for name, state in self._states.items():
                generators[name][1](state)
            yield
        finally:
            for name, (get, put) in generators.items():
                self._states[name] = get()
                put(training[name])


def _global_generators() -> dict[str, tuple[Callable[[], Any], Callable[[Any], object]]]:
    """Return the getter and setter of each one's state. It imports nothing and starts no CUDA."""
    found: dict[str, Any] = {"python": (random.getstate, random.setstate)}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = (lambda: numpy.get_state(legacy=False), numpy.set_state)
    if torch := sys.modules.get("torch"):
        cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for index, each in enumerate([torch.default_generator, *cuda]):
            found[f"torch {index}"] = (each.get_state, each.set_state)
    return found
