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

from tk_log._after_save.journal import Journal
from tk_log._base.files import local_path, make_folder, read_json, refuse_dangling_link, write_json
from tk_log._base.ranks import rank_and_size
from tk_log._base.text import printable
from tk_log._format import folder
from tk_log._format.cuts import Position
from tk_log._format.media import IMAGE, Image
from tk_log._format.rows import Row, checked, encode
from tk_log._logging import FILE_ONLY, keep_installed, logging_to
from tk_log._run import late_rows
from tk_log._run.carried import Carried, DueRows
from tk_log._run.config import differences, plain_config
from tk_log._run.environment import describe_environment, describe_hardware
from tk_log._run.history import History, after
from tk_log._run.images import store_image
from tk_log._run.lock import Lock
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
        directory: A local folder, which is made if it is missing. If another job holds its lock,
            this waits for about two minutes and then raises RuntimeError.
        config: A mapping, Namespace, dataclass or OmegaConf config. Each key that differs from
            the last attempt's is named in a warning.
        sinks: Where rank 0 also sends each row: `"tensorboard"`, `"wandb"` or a function of
            `(step, values)`. One that fails gives a warning.
        carry_rows: Put the rows, less their times, in the state, so that a restore on a machine
            with an empty disk brings metrics.jsonl back. Log a step's rows before you save it.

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
        carry_rows: bool = False,
    ) -> None:
        specs = checked_sinks(sinks)
        plain = None if config is None else plain_config(config)
        self.dir = local_path(directory)
        self.logger = logging.getLogger("tk")
        refuse_dangling_link(self.dir.absolute())
        self._path = self.dir.resolve()
        self._process = os.getpid()
        self._position = Position()
        self._source: str | None = None  # Of the loaded state: "resume" or "fork".
        self._is_rewound = self._has_logged = self._has_new_config = False
        self._is_closed = self._has_failed = self._is_stopped = False
        self._history: History | None = None
        self._carried = Carried() if carry_rows else None
        self._loaded: Carried | None = None  # A loaded state's rows, until the file has them.
        self._due: DueRows | None = None
        self._lock, self._sinks = Lock(self._path), Sinks()

        # A notebook's second Run ends its first, which would otherwise hold the lock for good.
        if earlier := _open_runs.get(self._path):
            earlier.close()
        make_folder(self._path)
        folder.read_identity(self._path)  # Refuses a later format before anything is written.
        rank, size = rank_and_size()
        self._cleanup = stack = contextlib.ExitStack()
        self._next_hook = sys.excepthook
        try:
            _open_runs[self._path] = self
            if rank == 0:
                stack.callback(self._lock.release)
                self._lock.acquire()
            logging_to(self._path / folder.LOG, stack)
            logger.info("Rank %d of %d started in %s.", rank, size, printable(str(self.dir)))
            self._journal = Journal(self._path / folder.METRICS, owner=0)
            stack.callback(lambda: self._journal.close(has_finished=not self._is_stopped))
            if rank == 0:
                self._start_attempt(plain, specs, stack)
            # For an exception before the `with` block, or a script without one.
            sys.excepthook = self._excepthook
            atexit.register(self.close)
        except BaseException:
            self._has_failed = self._is_stopped = True
            self.close()
            raise

    def _start_attempt(
        self, config: dict[str, Any] | None, specs: list[SinkSpec], stack: contextlib.ExitStack
    ) -> None:
        identity = {"format": folder.FORMAT, "id": uuid.uuid4().hex[:16], "attempts": 0}
        identity |= folder.read_identity(self._path)
        config, self._has_new_config = _record_config(self._path / folder.CONFIG, config)
        self._environment = describe_environment()
        write_json(self._path / folder.ENVIRONMENT, self._environment)
        attempts = identity["attempts"]
        identity["attempts"] = attempts + 1 if isinstance(attempts, int | float) else 1
        identity["format"] = folder.FORMAT
        write_json(self._path / folder.IDENTITY, identity)
        self._history = History(self._path)
        stack.callback(self._history.file.close)
        stack.callback(self._sinks.each, "close", lambda sink: sink.close(self._has_failed))
        for spec in specs:
            self._sinks.add(spec, self._path, str(identity["id"]), config)

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        """Append the row `{"step": step, "time": now, **values}` to metrics.jsonl.

        A value is a number, a tensor of one element, text, None, an `Image`, a `Histogram`, or a
        list or 1-D array of up to 10,000 numbers. A GPU's tensor makes it wait for the GPU.

        Only rank 0's call writes; the other ranks may make it or not. All must make it if a value
        is a DTensor that is not replicated, and rank 0 alone gets a TimeoutError.

        After a restart, the rows that are going to be logged again move to
        metrics.superseded.jsonl. If nothing was restored, those are the rows from `step` on.
        """
        if not self._is_open():
            raise RuntimeError(
                f"The Run in {self.dir} is closed, or belongs to another process; "
                "call log inside its `with` block, in the process that made it."
            )
        step, plain = checked(step, values)
        row = {"step": step, "time": time.time(), **plain}
        line = encode(row)
        if not self._is_rewound:
            self._rewind(row)
        position = Position(self._position.rows + 1, step)
        if not self._history:
            self._position = position
            return
        if not self._has_logged:
            self._update_environment()
            self._has_logged = True
        for key, value in values.items():
            if isinstance(value, Image):
                store_image(self._path / row[key][IMAGE], value._png)
        self._journal.note_row(position.rows, line, plain, step)
        self._history.file.write(line)
        self._position = position
        if self._carried:
            self._carried.add(line)
        if self._due and not self._due.see(row):
            self._due = None
        self._sinks.each("take a row", lambda sink: sink.write(row))

    def _on_checkpoint(self, name: str, event: str, step: int) -> bool:
        """Learn from a Checkpointer where the steps fall. See `tk_log._after_save`."""
        if not self._is_open():
            return False
        if event in ("resume", "fork"):
            self._source = event
            self._journal.restore(event, step)
            if event == "fork":  # At once, so that a later resume knows where this folder begins.
                self._loaded = None
                self._rewind(None)
            elif (lines := self._bring_back()) and not self._journal.past:
                self._due = DueRows(lines, step)
            return False
        if not self._is_rewound and self._journal.is_first_step(step):
            self._journal.warn_if_cut_short()
            self._rewind(None)
        keep_installed()
        return self._journal.advance(event, step)

    def _bring_back(self) -> list[bytes]:
        """Write the loaded state's rows if the file lacks some, and then return them."""
        loaded, self._loaded = self._loaded, None
        lines = loaded.lines() if loaded and self._history else []
        if lines and self._history and self._history.bring_back(self._position, lines):
            return lines
        return []

    def _rewind(self, first: Row | None) -> None:
        """Go back to the restored rows, before the first new row or else at the first new step."""
        self._bring_back()
        position, past = self._position, self._journal.past

        def late(following: list[bytes]) -> list[bytes]:
            if past:
                lines = late_rows.from_journal(past.lines_after(position.rows), past.step, first)
                # With another config, a row of a later step may be one that is no longer logged.
                if self._has_new_config and (position.step or 0) <= past.step:
                    return late_rows.up_to(past.step, lines)
                return lines
            if first is None or self._has_new_config:
                return []
            return late_rows.from_steps(following, position, first)

        if self._history:
            step = first["step"] if first else 0 if position.step is None else position.step + 1
            self._position, lines = self._history.rewind(position, self._source, step, late)
            self._carried = self._carried and Carried(lines)
            self._sinks.each("catch up", lambda sink: sink.rewind(lines, bool(self._source)))
        else:
            self._position = after(position, late([]))
        self._is_rewound = True

    def _update_environment(self) -> None:
        # The device and the process group may have been set up since the start.
        environment = self._environment | describe_hardware()
        if environment != self._environment:
            self._environment = environment
            write_json(self._path / folder.ENVIRONMENT, environment)

    def state_dict(self) -> dict[str, Any]:
        """Return the number of rows and the step of the last, after flushing them to disk."""
        if self._history and self._is_open():
            self._history.file.put_back_if_replaced()
            self._history.file.sync()
            self._lock.acquire()
        if not self._carried:
            return self._position._asdict()
        return self._position._asdict() | {"carried": self._carried.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that row. No file changes before the next `log` or the next step."""
        self._position = Position(state["rows"], state["step"])
        self._source, self._is_rewound = "resume", False
        self._loaded = Carried.from_state(state["carried"]) if "carried" in state else None
        if self._carried:  # Only rank 0's state has rows, also after a change of world size.
            self._carried = (self._history and self._loaded) or Carried()
        self._journal.forget_restore()

    def reshard_state(
        self, states: Sequence[Mapping[str, Any]], rank: int, world_size: int
    ) -> dict[str, Any]:
        """Return rank 0's state, which is the one that counts if only that rank calls `log`."""
        return dict(states[0])

    def close(self) -> None:
        """Flush the rows, end the sinks, release the folder and put logging back as it was."""
        if os.getpid() != self._process:
            return
        # Each step may be repeated, so a second call finishes one that Ctrl-C cut short.
        self._is_closed = True
        if sys.excepthook == self._excepthook:
            sys.excepthook = self._next_hook
        with self._cleanup:
            self._bring_back()  # For a finished run that is started again, and logs nothing.
        if _open_runs.get(self._path) is self:
            del _open_runs[self._path]
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._record_end(error)
        finally:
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
        self._is_stopped = error is not None
        if error is None:
            logger.info("Finished.", extra=FILE_ONLY)
        elif isinstance(error, SystemExit):
            logger.info("Stopped by SystemExit(%r).", error.code, extra=FILE_ONLY)
        else:
            self._has_failed = True
            logger.error("Stopped by an exception.", exc_info=error, extra=FILE_ONLY)


def _record_config(path: Path, config: dict[str, Any] | None) -> tuple[dict[str, Any], bool]:
    """Write the config, and return it and whether it has changed. None keeps the last one."""
    changes = {}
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
    return config, bool(changes)
