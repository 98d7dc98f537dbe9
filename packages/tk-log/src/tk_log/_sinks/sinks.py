"""Where rows go besides metrics.jsonl. A sink that fails never stops training."""

import collections
import importlib.util
import logging
import os
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tk_log._format.rows import Row

logger = logging.getLogger("tk.log")

SinkSpec = str | Callable[[int, dict[str, Any]], object]


def checked_sinks(sinks: SinkSpec | Iterable[SinkSpec]) -> list[SinkSpec]:
    specs: list[SinkSpec] = []
    for spec in [sinks] if isinstance(sinks, str) or callable(sinks) else sinks:
        if not callable(spec):
            if spec not in ("tensorboard", "wandb"):
                raise ValueError(
                    f"Unknown sink {spec!r}; use 'tensorboard', 'wandb' "
                    "or a function of (step, values)."
                )
            found = importlib.util.find_spec(spec)
            # A folder of that name beside the script passes for a package with no origin.
            if found is None or found.origin is None:
                raise ImportError(f"The sink {spec!r} needs `pip install {spec}`.")
        if spec not in specs:
            specs.append(spec)
    return specs


class Sink:
    def rewind(self, lines: list[bytes]) -> None:
        """Learn that the history now consists of these lines of metrics.jsonl."""

    def write(self, row: Row) -> None:
        """Take the next row."""

    def close(self, failed: bool) -> None:
        """End the attempt."""


class _Function(Sink):
    def __init__(self, function: Callable[[int, dict[str, Any]], object]) -> None:
        self._function = function

    def write(self, row: Row) -> None:
        self._function(row["step"], {k: v for k, v in row.items() if k not in ("step", "time")})


class _WeightsAndBiases(Sink):
    def __init__(self, directory: Path, run_id: str, config: dict[str, Any]) -> None:
        import wandb

        self._is_ours = wandb.run is None
        self._run = wandb.run or wandb.init(
            id=run_id,
            resume="allow",
            dir=directory,
            name=os.environ.get("WANDB_NAME", directory.name),
        )
        self._run.config.update(config, allow_val_change=True)
        # wandb drops a row whose own step is not past the last, so ours is a metric to it.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Row) -> None:
        self._run.log({key: value for key, value in row.items() if key != "time"})

    def close(self, failed: bool) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(failed))


def _open(spec: SinkSpec, directory: Path, run_id: str, config: dict[str, Any]) -> Sink:
    if callable(spec):
        return _Function(spec)
    # Starting a library must not move the generator that training draws from.
    state = random.getstate()
    try:
        if spec == "wandb":
            return _WeightsAndBiases(directory, run_id, config)
        from tk_log._sinks.tensorboard import TensorBoard

        return TensorBoard(directory / "tensorboard")
    finally:
        random.setstate(state)


class Sinks:
    """A run's sinks, whose failures become warnings."""

    def __init__(
        self, specs: list[SinkSpec], directory: Path, run_id: str, config: dict[str, Any]
    ) -> None:
        self._failures = collections.Counter[int]()
        self._names = [getattr(spec, "__name__", spec) for spec in specs]
        self._sinks: dict[int, Sink] = {}
        for index, spec in enumerate(specs):
            try:
                self._sinks[index] = _open(spec, directory, run_id, config)
            except Exception:
                logger.warning("The sink %r did not start, and is left out.", spec, exc_info=True)

    def each(self, action: Callable[[Sink], None]) -> None:
        for index, sink in self._sinks.items():
            try:
                action(sink)
            except Exception as error:
                self._failures[index] += 1
                count = self._failures[index]
                if str(count).rstrip("0") == "1":  # The 1st, 10th, 100th and so on.
                    logger.warning(
                        "The sink %r failed (%d so far), and training goes on: %r",
                        self._names[index],
                        count,
                        error,
                        exc_info=count == 1,
                    )
