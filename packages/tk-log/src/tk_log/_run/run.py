"""A run's folder, log and metrics."""

import atexit
import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tk_log._base.files import local_path
from tk_log._common import logger
from tk_log._common.files import make_folder, refuse_dangling_link, replace_file, status
from tk_log._common.groups import rank_and_size
from tk_log._common.lock import Lock
from tk_log._common.text import printable
from tk_log._format import folder
from tk_log._format.config import plain_config
from tk_log._format.media import IMAGE, Image
from tk_log._format.rows import Position, Row, checked, decode, encode
from tk_log._journal import EVENTS, AfterSave, Journal
from tk_log._logging import log_to_files, logging_to
from tk_log._run import late_rows
from tk_log._run.attempt import Attempt
from tk_log._run.carried import Carried
from tk_log._run.history import History, after
from tk_log._sinks.sinks import Sinks, SinkSpec, checked_sinks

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
            the last attempt's is named in a warning. Secrets, such as `hf_token`, are masked.
        sinks: Where rank 0 also sends each row: `"tensorboard"`, `"wandb"` or a function of
            `(step, values)`. One that fails gives a warning.
        carry_rows: Put the rows, less their times, in the state, so that a restore on a machine
            with an empty disk brings metrics.jsonl back. By default they are carried if the
            checkpoints lie outside `directory`.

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
        carry_rows: bool | None = None,
    ) -> None:
        specs = checked_sinks(sinks)
        plain_config({} if config is None else config)  # Each rank must learn the secrets.
        self.dir = local_path(directory)
        self.logger = logging.getLogger("tk")
        refuse_dangling_link(self.dir.absolute())
        self._path = self.dir.resolve()
        self._process = os.getpid()
        self._position = self._position_at_step = Position()
        self._source: str | None = None  # Of the loaded state: "resume" or "fork".
        self._is_rewound = self._has_finished = False
        self._is_closed = self._has_failed = self._is_stopped = False
        self._attempt: Attempt | None = None  # This and the history are rank 0's alone.
        self._history: History | None = None
        self._carries = carry_rows
        self._carried: Carried | None = None  # Built when a state first needs it.
        self._loaded: Carried | None = None  # Carried rows that the file may lack.
        self._lock, self._sinks = Lock(self._path, folder.LOCK, byte=1), Sinks()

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
                for rival in self._lock.rivals():  # Left by a Run that Ctrl-C caught closing.
                    rival.release()
                stack.callback(self._lock.release)
                self._lock.acquire()
            logging_to(self._path / folder.LOG, stack)
            logger.info("Rank %d of %d started in %s.", rank, size, printable(str(self.dir)))
            self._journal = Journal(self._path / folder.METRICS, owner=0)
            stack.callback(lambda: self._journal.close(has_finished=not self._is_stopped))
            if rank == 0:
                self._attempt = attempt = Attempt(self._path, config)
                stack.callback(lambda: attempt.end(self._has_failed or self._journal.has_resumed))
                self._history = History(self._path)
                stack.callback(self._history.file.close)
                stack.callback(self._sinks.each, "close", lambda sink: sink.close(self._has_failed))
                for spec in specs:
                    self._sinks.add(spec, self._path, attempt.run_id, attempt.config)
            # For an exception before the `with` block, or a script without one.
            sys.excepthook = self._excepthook
            atexit.register(self.close)
        except BaseException:
            self._has_failed = self._is_stopped = True
            self.close()
            raise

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
            raise RuntimeError(f"The Run in {self.dir} is closed, or belongs to another process.")
        step, plain = checked(step, values)
        row = {"step": step, "time": time.time(), **plain}
        line = encode(row)
        if not self._is_rewound:
            self._rewind(row)
        position = Position(self._position.rows + 1, step)
        if self._journal.step is not None and step <= self._journal.step:
            self._journal.logs_late = True
        if self._attempt:
            self._attempt.note_work()
            for key, value in values.items():
                if isinstance(value, Image) and not status(path := self._path / row[key][IMAGE]):
                    make_folder(path.parent)
                    replace_file(path, value._png)
        self._journal.note_row(position.rows, line)
        if self._history:
            self._history.file.write(line)
            if self._carried:
                self._carried.add([line])
        self._position, self._has_finished = position, False
        self._sinks.each("take a row", lambda sink: sink.write(row))

    def _saved_to(self, place: Path | str) -> None:
        """Learn from a Checkpointer where it saves. Outside this folder, that may outlive it."""
        is_inside = isinstance(place, Path) and place.resolve().is_relative_to(self._path)
        if self._carries is None and not is_inside:
            self._carries = True

    def _on_checkpoint(self, name: str, event: str, step: int) -> bool:
        """Learn from a Checkpointer where the steps fall. See `tk_log._journal`."""
        journal = self._journal
        if not self._is_open() or event not in EVENTS:
            return False
        if event in ("resume", "fork"):
            self._source = event
            journal.restore(event, step)
            if event == "fork":  # At once, so that a later resume knows where this folder begins.
                self._loaded = None
                self._rewind(None)
            elif self._attempt:
                self._attempt.note_resume()
                self._bring_back()
            return False
        if step != journal.step:
            if journal.past and not self._is_rewound:
                self._rewind(None)
            if self._attempt:
                self._attempt.note_work()
            # A row beyond this step counts in other units, and may be a late one.
            if (last := self._position.step) is not None and last >= step:
                journal.logs_late = journal.logs_late or last > step
        journal.advance(event, step)
        self._has_finished = event == "finish"
        if not self._has_finished:
            self._position_at_step = self._position
        return self._history is not None and journal.logs_late is not False

    def _bring_back(self) -> None:
        """Write the loaded state's rows, if the file lacks some."""
        loaded, self._loaded = self._loaded, None
        if loaded and self._history and (lines := loaded.lines()):
            start, journal = len(lines) - loaded.late, self._journal
            late = self._history.bring_back(after(self._position, lines[start:]), lines)[start:]
            if late and journal.step is not None:  # The journal may have gone with the disk.
                rows = dict(enumerate(late, self._position.rows + 1))
                journal.past = AfterSave(journal.step, rows)

    def _rewind(self, first: Row | None) -> None:
        """Go back to the restored rows, before the first new row or else at the first new step."""
        self._bring_back()
        position, past = self._position, self._journal.past
        has_new_config = self._attempt is not None and bool(self._attempt.changes)

        def late(following: list[bytes]) -> list[bytes]:
            if past:
                lines = late_rows.from_journal(past.lines_after(position.rows), past.step, first)
                # With another config, a row of a later step may be one that is no longer logged.
                if has_new_config and (position.step or 0) <= past.step:
                    return [x for x in lines if (row := decode(x)) and row["step"] <= past.step]
                return lines
            if first is None or has_new_config:
                return []
            return late_rows.from_steps(following, position, first)

        if self._history:
            step = first["step"] if first else 0 if position.step is None else position.step + 1
            self._position, lines = self._history.rewind(position, self._source, step, late)
            self._carried = Carried().add(lines) if self._carries else None
            self._sinks.each("catch up", lambda sink: sink.rewind(lines, bool(self._source)))
        else:
            self._position = after(position, late([]))
        self._is_rewound = True

    def state_dict(self) -> dict[str, Any]:
        """Return the number of rows and the step of the last, after flushing them to disk."""
        if self._history and self._is_open():
            self._history.file.put_back_if_replaced()
            self._history.file.sync()
            self._lock.acquire()
        position = self._position_at_step if self._has_finished else self._position
        if not self._carries:
            return position._asdict()
        if self._carried is None:
            lines = self._history.read() if self._history and self._is_rewound else []
            self._carried = Carried().add(lines)
        if self._history and self._is_rewound:
            self._carried.late = self._position.rows - position.rows
        return position._asdict() | {"carried": self._carried.state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to that row. No file changes before the next `log` or the next step."""
        self._position = Position(state["rows"], state["step"])
        self._source, self._is_rewound, self._has_finished = "resume", False, False
        # Only rank 0's state has rows, also after a change of world size.
        carried = state.get("carried") if self._history else None
        self._loaded = self._carried = Carried(**carried) if carried else None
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

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._record_end(error)
        finally:
            self.close()

    def _is_open(self) -> bool:
        # A forked worker inherits this object and its exit handlers, but not the run.
        return not self._is_closed and os.getpid() == self._process

    def _excepthook(self, kind: Any, error: BaseException, traceback: Any) -> None:
        self._record_end(error)
        self._next_hook(kind, error, traceback)

    def _record_end(self, error: BaseException | None) -> None:
        if not self._is_open():
            return
        self._is_stopped = error is not None
        if error is None:
            log_to_files(logging.INFO, "Finished.")
        elif isinstance(error, SystemExit):
            log_to_files(logging.INFO, f"Stopped by SystemExit({error.code!r}).")
        else:
            self._has_failed = True
            log_to_files(logging.ERROR, "Stopped by an exception.", error)
