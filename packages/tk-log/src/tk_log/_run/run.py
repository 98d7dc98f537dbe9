"""A run's folder, log and metrics."""

import atexit
import contextlib
import logging
import os
import sys
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tk_log._base.files import make_folder, read_json, write_json
from tk_log._base.ranks import rank_and_size
from tk_log._base.values import printable
from tk_log._format import folder
from tk_log._format.rows import checked, encode
from tk_log._logging import FILE_ONLY, logging_to
from tk_log._run.config import differences, plain_config
from tk_log._run.environment import describe_environment, describe_hardware
from tk_log._run.history import History, Position
from tk_log._sinks.sinks import Sinks, SinkSpec, checked_sinks

logger = logging.getLogger("tk.log")

_open_runs: dict[Path, "Run"] = {}


class Run:
    """A folder that holds a run's config, environment, log and metrics through restarts.

    Make it on every rank; it makes no collective call. Rank 0 writes the folder, and each further
    rank only a log of its own. Logging is set up as by `create_logger` until the `with` block
    ends, and an exception that ends it is written to the log. Put the run in your checkpoint's
    state, so that a restart knows exactly which rows to keep.

    Args:
        directory: Made if it is missing. A folder that another live job writes to is refused.
        config: A mapping, Namespace, dataclass or OmegaConf config. Each key that differs from
            the last attempt's is named in a warning.
        sinks: Where rank 0 also sends each row: `"tensorboard"`, `"wandb"` or a function of
            `(step, values)`. One that fails gives a warning.

    Attributes:
        dir: The folder.
        logger: The logger that `get_logger` returns.

    Examples:
        >>> import tempfile
        >>> from tk_log import read_metrics
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for steps in [(1, 2, 3), (3, 4)]:  # The second attempt repeats step 3.
        ...         with Run(folder, {"lr": 0.1}) as run:
        ...             for step in steps:
        ...                 run.log(step, {"loss": 1 / step})
        ...     [row["step"] for row in read_metrics(folder)]
        [1, 2, 3, 4]
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        config: object = None,
        *,
        sinks: Iterable[SinkSpec] = (),
    ) -> None:
        specs = checked_sinks(sinks)
        plain = None if config is None else plain_config(config)
        self.dir = Path(directory)
        self.logger = logging.getLogger("tk")
        self._path = self.dir.resolve()
        self._process = os.getpid()
        self._position = Position()
        self._is_restored = self._is_rewound = self._is_closed = self._has_failed = False
        self._history: History | None = None

        # A process cannot lock itself out, so a notebook's second Run ends its first.
        if earlier := _open_runs.get(self._path):
            earlier.close()
        make_folder(self._path)
        folder.read_identity(self._path)  # Refuses a later format before anything is written.
        rank, size = rank_and_size()
        with contextlib.ExitStack() as stack:
            if rank == 0:
                stack.enter_context(folder.lock(self._path))
            stack.enter_context(logging_to(self._path / folder.LOG))
            logger.info("Rank %d of %d started in %s.", rank, size, printable(str(self.dir)))
            if rank == 0:
                self._start_attempt(plain, specs, stack)
            self._cleanup = stack.pop_all()
        # For an exception before the `with` block, or a script without one.
        self._next_hook, sys.excepthook = sys.excepthook, self._excepthook
        atexit.register(self.close)
        _open_runs[self._path] = self

    def _start_attempt(
        self, config: dict[str, Any] | None, specs: list[SinkSpec], stack: contextlib.ExitStack
    ) -> None:
        identity = {"format": folder.FORMAT, "id": uuid.uuid4().hex[:16], "attempts": 0}
        identity |= folder.read_identity(self._path)
        config = _record_config(self._path / folder.CONFIG, config)
        self._environment = describe_environment()
        write_json(self._path / folder.ENVIRONMENT, self._environment)
        attempts = int(str(identity["attempts"])) + 1
        write_json(self._path / folder.IDENTITY, {**identity, "attempts": attempts})
        self._history = History(self._path)
        stack.callback(self._history.file.close)
        self._sinks = Sinks(specs, self._path, str(identity["id"]), config)
        stack.callback(self._sinks.each, lambda sink: sink.close(self._has_failed))

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Append the row `{"step": step, "time": now, **values}` to metrics.jsonl.

        Only rank 0's call writes; the other ranks may make it or not. A value is a number, a
        tensor or array of one element, text or None. A tensor makes it wait for the device.

        The first call after a start or a restore moves rows to metrics.superseded.jsonl: all that
        the restored state did not have or, if none was restored, those from `step` on.
        """
        if not self._is_open():
            raise RuntimeError(
                f"The Run in {self.dir} is closed, or belongs to another process; "
                "call log inside its `with` block, in the process that made it."
            )
        step, plain = checked(step, values)
        if self._history:
            row = {"step": step, "time": time.time(), **plain}
            line = encode(row)
            if not self._is_rewound:
                self._update_environment()
                lines = self._history.rewind(self._position, self._is_restored, step)
                self._sinks.each(lambda sink: sink.rewind(lines))
                self._is_rewound = True
            self._history.file.write(line)
            self._sinks.each(lambda sink: sink.write(row))
        self._position = Position(self._position.rows + 1, step)

    def _update_environment(self) -> None:
        # The device and the process group may have been set up since the start.
        environment = self._environment | describe_hardware()
        if environment != self._environment:
            self._environment = environment
            write_json(self._path / folder.ENVIRONMENT, environment)

    def state_dict(self) -> dict[str, Any]:
        """Return how far the history has come, after flushing any new rows to disk."""
        if self._history and self._is_open():
            self._history.file.sync()
        return self._position._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that point of the history. No file changes before the next `log`."""
        self._position = Position(state["rows"], state["step"])
        self._is_restored, self._is_rewound = True, False

    def reshard_state(
        self, states: Sequence[Mapping[str, Any]], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Return rank 0's state, which is the one that counts if only that rank calls `log`."""
        return dict(states[0])

    def close(self) -> None:
        """Flush the rows, end the sinks, release the folder and put logging back as it was."""
        if not self._is_open():
            return
        self._is_closed = True
        del _open_runs[self._path]
        atexit.unregister(self.close)
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._next_hook
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._record_end(error)
        self.close()

    def _is_open(self) -> bool:
        # A forked worker inherits this object and its exit handlers, but not the run.
        return not self._is_closed and os.getpid() == self._process

    def _excepthook(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        self._record_end(error)
        self._next_hook(kind, error, traceback)

    def _record_end(self, error: BaseException | None) -> None:
        if not self._is_open():
            return
        if error is None:
            logger.info("Finished.", extra=FILE_ONLY)
        elif isinstance(error, SystemExit):
            logger.info("Stopped by SystemExit(%r).", error.code, extra=FILE_ONLY)
        else:
            self._has_failed = True
            logger.error("Stopped by an exception.", exc_info=error, extra=FILE_ONLY)


def _record_config(path: Path, config: dict[str, Any] | None) -> dict[str, Any]:
    """Write the config, with a warning if it has changed. None leaves the last one in place."""
    try:
        previous = read_json(path)
    except ValueError as error:
        copy = path.replace(path.with_suffix(".damaged.txt"))
        logger.warning("Cannot compare configs, and kept the last as %s: %s", copy.name, error)
        previous = {}
    if config is None:
        config = plain_config(previous)
    elif previous and (changes := differences([previous, config])):
        listed = "".join(f"\n  {key}: {old} -> {new}" for key, (old, new) in changes.items())
        logger.warning("The config differs from the last attempt's:%s", listed)
    write_json(path, config)
    return config
