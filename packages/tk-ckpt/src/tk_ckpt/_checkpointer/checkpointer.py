"""The Checkpointer: when to save, and how to begin and end."""

import contextlib
import logging
import os
import signal
import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self

from tk_ckpt._base.url import Address
from tk_ckpt._checkpointer import arguments
from tk_ckpt._checkpointer.events import Observer, observers
from tk_ckpt._checkpointer.groups import missing_groups
from tk_ckpt._checkpointer.session import Session
from tk_ckpt._job.ranks import Tally, world_size
from tk_ckpt._restore import advice
from tk_ckpt._restore.restore import Restore
from tk_ckpt._restore.search import Request, Restored
from tk_ckpt._save.retention import Retention
from tk_ckpt._state.baseline import Baseline
from tk_ckpt._state.capture import Capture, capture, check_names
from tk_ckpt._storage import Location, locate, open_store

logger = logging.getLogger("tk.ckpt")


class Checkpointer:
    """Save `state` in the background, atomically and with checksums, and restore it exactly.

    Use it in a `with` block; leaving the block waits for the last write. Until then it catches
    SIGTERM and SIGUSR1, and logs the Python stacks if steps stop coming. With a process group,
    all ranks must make it, make the same calls with the same steps, and see the same `directory`.

    Args:
        directory: The folder of checkpoints, which the first save makes, or `s3://bucket/prefix`.
        state: Maps names to objects with `state_dict` and `load_state_dict`, tensors,
            `torch.Generator`s, plain data, or dicts and lists of these. It is read afresh at each
            save. A restore updates objects, tensors, dicts and lists in place and rebinds other
            values in `state` itself; `None` accepts whatever was saved.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` saves when this long has passed since the last save.
        keep: How many of the newest checkpoints stay. `None` keeps all.
        keep_every: Multiples of this step are always due, and always stay.
        best: A metric's name, `"max"` or `"min"`, and optionally a count. The checkpoints with
            the best values stay too: one by default. The very best is at `best_path`.
        timeout: Seconds to wait for the other ranks, for a write or for a bucket's outage to end.
            Then an error names the ranks that did not come, or the cause. `None` waits on.

    Examples:
        >>> import tempfile, torch
        >>> folder = tempfile.TemporaryDirectory()
        >>> state = {"model": torch.nn.Linear(2, 1), "losses": []}
        >>> with Checkpointer(folder.name, state, every_steps=2) as checkpoints:
        ...     for step in range(checkpoints.restore() + 1, 6):
        ...         state["losses"].append(1 / step)
        ...         checkpoints.maybe_save(step)
        >>> with Checkpointer(folder.name, state) as checkpoints:
        ...     checkpoints.restore(), len(state["losses"])
        (4, 4)
        >>> folder.cleanup()
    """

    def __init__(
        self,
        directory: Location,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 3,
        keep_every: int | None = None,
        best: tuple[str, str] | tuple[str, str, int] | None = None,
        timeout: float | None = 3600,
    ) -> None:
        check_names(state)
        self._store, self._state = open_store(directory), state
        self._directory, self._baseline = self._store.path, Baseline(state)
        every_steps = arguments.optional_count("every_steps", every_steps)
        keep = arguments.optional_count("keep", keep)
        keep_every = arguments.optional_count("keep_every", keep_every)
        self._periods = [period for period in (every_steps, keep_every) if period]
        self._interval = arguments.seconds("every_seconds", every_seconds)
        self._scheduled = bool(self._periods) or every_seconds is not None
        self._timeout = arguments.seconds("timeout", timeout)
        self._retention = Retention(self._store, keep, keep_every, arguments.best(best))
        self._last_step: int | None = None
        self._deadline = time.monotonic() + self._interval
        self._forked_from: dict[str, Any] | None = None
        self._hazards: list[str] = []  # Warnings that apply once the script shows that it trains.
        self._groups_checked = False
        self._observers: list[Observer] = []
        self._session: Session | None = None
        session = self._open()
        if "TK_CKPT_DRILL" in os.environ:
            from tk_ckpt._drill.probe.calls import attach

            attach(self, state)
        try:
            self._store.check(self._timeout, quiet=session.ranks.rank > 0)
        except BaseException:
            self._close()
            raise

    def __enter__(self) -> Self:
        self._open().listener.may_save = True
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        session = self._session
        if session is None:
            return
        try:
            if kind is None:
                self._leave(session)
            elif issubclass(kind, SystemExit):  # The exit status must not hide a failed write.
                session.writer.wait()
            elif issubclass(kind, KeyboardInterrupt):
                session.hurry.start()
        except KeyboardInterrupt:
            session.hurry.start()
            raise
        finally:
            session.listener.answer()
            self._close()

    @property
    def best_path(self) -> Address | None:
        """The folder of the sound checkpoint with the best metric, or None if there is none.

        It waits for a write that is under way. Any rank may read it alone. In a bucket it is a
        URL, as a `str`.
        """
        session = self._session
        if session is not None:
            session.writer.join()
        if session is not None and session.writer.outcome is not None and session.ranks.size > 1:
            step = session.writer.outcome["best_step"]  # This rank's view of NFS may be stale.
        else:
            if session is None or session.writer.outcome is None:
                self._retention.forget()  # Without the lock, another job may have saved.
            step = self._retention.best_step()
        return None if step is None else self._store.folder(step).real_path()

    def restore(
        self,
        step: int | None = None,
        *,
        fallback: Location | Iterable[Location] = (),
        skip: Iterable[str] = (),
    ) -> int:
        """Load the newest sound checkpoint and return its step, or 0 if there is none.

        A damaged checkpoint is passed over with a warning. If this raises, `state` is unchanged.
        All ranks must call it.

        Args:
            step: Load this step and no other, as for an evaluation. To train on from it, run
                `tk-ckpt rollback` instead: this would go back again at every restart.
            fallback: Paths, of which the first that exists is read if `directory` has no
                checkpoint: a checkpoint, a folder of them, or a `torch.save` file. That file's
                entries are matched by name, its step is its entry `"step"` or else 0, and none
                of its code runs.
            skip: Names of entries to leave alone, at every restart. To leave them out only when
                a run begins, use `fork`.

        Raises:
            ValueError: No checkpoint is sound, the format is newer than this release, an entry
                is missing, shapes differ, or per-rank state cannot move to this world size. An
                object with loading code of its own raises what that code raises.
            FileNotFoundError: There is no checkpoint of `step`.
        """
        step = None if step is None else arguments.count("step", step)
        paths = [fallback] if isinstance(fallback, str | os.PathLike) else fallback or ()
        fallbacks = [locate(path) for path in paths if path is not None]
        request = Request(self._store, fallbacks, step, arguments.names(skip))
        session = self._open()
        restored = self._load(session, request)
        if session.ranks.rank == 0:
            if restored is None and fallbacks:
                advice.warn_of_missing_fallback(request)
            self._hazards = advice.hazards(request, restored, self._state)
            if self._scheduled or (fallbacks and restored and restored.later is not None):
                self._tell_hazards()
        return 0 if restored is None else restored.step

    def fork(self, source: Location, *, skip: Iterable[str] = ()) -> int:
        """Start this run from another run's checkpoint, or resume it if it has begun.

        If `directory` has a checkpoint, this is a plain `restore()`, which skips nothing.
        Otherwise it loads `source` and saves that step here before it returns, so the source is
        never needed again. An optimizer takes the saved moments, and keeps the learning rate and
        other options that this script gave it. All ranks must call it.

        Args:
            source: A checkpoint, a folder of them or a run's folder (the newest sound checkpoint
                counts), or a `torch.save` file. It is only read.
            skip: Names of entries that start afresh.

        Returns:
            The step to go on from: at first, the source's.

        Raises:
            FileNotFoundError: `source` is needed and does not exist.
            ValueError: `source` lies in `directory`, or as for `restore`.
        """
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source={source!r:.80} must be the path of one checkpoint or run.")
        path = locate(source)
        session = self._open()
        restored = self._load(
            session, Request(self._store, [path], None, arguments.names(skip), fork=True)
        )
        assert restored is not None
        if restored.later is None:
            origin = {"path": str(restored.path), "source": str(path), "step": restored.step}
            self._forked_from = origin
            self._save(session, restored.step, None)
            session.writer.wait()
        elif session.ranks.rank == 0:
            advice.warn_of_other_origin(self._directory, path, self._forked_from)
        if self._forked_from is not None:
            logger.info("Forked from %(path)s at step %(step)d.", self._forked_from)
        return restored.step

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Take a snapshot of `state` and return; the write goes on in the background.

        It first waits for the previous write, and raises if that failed. Saving a step again
        replaces it atomically. All ranks must call it.

        Args:
            step: At least the newest step in the folder, unless an earlier one was restored.
            metrics: Numbers or text by name, kept in the manifest and used for `best`. Only
                rank 0's are used. If a step is saved again without any, it keeps its own.

        Raises:
            TypeError: `state` holds something that cannot be saved.
            ValueError: The folder has a later step.
            RuntimeError: Another live job writes to the folder, or a newer one to the bucket.
            OSError: The previous write failed.
            TimeoutError: Another rank, or the previous write, took longer than `timeout`.
        """
        session = self._open()
        step = arguments.count("step", step)
        session.watchdog.calls += 1
        session.watchdog.step = step
        session.listener.saves = True
        self._tell_hazards()
        caught = self._save(session, step, metrics).signal
        # A loop that never calls `maybe_save` must still end when it is told to.
        if caught and not session.polled:
            self._stop(session, step, caught)

    def maybe_save(self, step: int) -> None:
        """Save if that is due. Call it on all ranks after each step.

        After SIGTERM or SIGUSR1 on any rank, all ranks save the same step, at most two steps
        later, wait for the write, and raise `SystemExit(128 + signal)`. When nothing is due it
        waits neither for the device nor for other ranks to finish this step.
        """
        if type(step) is not int or step < 0:
            step = arguments.count("step", step)
        session, refused = self._session, False
        if session is None or not session.polled:
            session = self._open()
            refused = self._first_step(session)
        session.watchdog.calls += 1
        session.watchdog.step = step
        logs_next = False
        for observer in self._observers:
            logs_next = observer("step", step) or logs_next
        if session.stop_after is not None:
            if step != session.stop_after:
                self._stop(session, session.stop_after, session.listener.caught)
            return
        ranks = session.ranks
        if ranks.size > 1:
            # Ranks act on the last call's vote, so that none waits for another to get here.
            caught, due = ranks.tally()
        else:
            caught, due = session.listener.caught, refused or time.monotonic() >= self._deadline
        if step != self._last_step:
            for period in self._periods:
                due = due or step % period == 0
        if caught or due:
            logs_next = self._save(session, step, None, logs_next).flag
            if caught and logs_next:  # Stopping here would lose this step's row for good.
                session.writer.wait()
                session.stop_after = step
                return
            if caught:
                self._stop(session, step, caught)
        if ranks.size > 1:
            due = refused or (ranks.rank == 0 and time.monotonic() >= self._deadline)
            ranks.vote("maybe_save", step, session.listener.caught, due)

    def wait(self) -> None:
        """Return when all that was saved is durable, or raise the failure of a write.

        A failure is raised once on every rank: here, by the next save, or on leaving.
        """
        if self._session is not None:
            self._session.writer.wait()

    def _open(self) -> Session:
        """Return the session; a new one after a `with` block, or if the ranks have just met."""
        if self._session is not None and self._session.ranks.size == 1 < world_size():
            self.wait()
            self._close()
        if self._session is None:
            session = Session(self._store, self._retention, self._timeout)
            session.listener.may_save = session.watchdog.each_step = self._scheduled
            self._finalizer = weakref.finalize(self, session.close)
            try:
                session.open()
            except BaseException:
                self._finalizer()
                raise
            self._session = session
        return self._session

    def _close(self) -> None:
        self._session = None
        self._finalizer()

    def _first_step(self, session: Session) -> bool:
        """Prepare for `maybe_save`. Return whether the folder has refused this job."""
        self._tell_hazards()
        self._observers = observers(self._state)
        # A second job should fail at its first step. The save then says why, on every rank.
        refused = session.ranks.rank == 0 and not session.writer.try_lock()
        session.watchdog.find_loop()
        session.polled = session.listener.saves = True
        return refused

    def _tell_hazards(self) -> None:
        if not self._groups_checked and self._open().ranks.rank == 0:
            self._hazards += missing_groups(self._state)
        self._groups_checked = True
        while self._hazards:
            logger.warning("%s", self._hazards.pop(0))

    def _load(self, session: Session, request: Request) -> Restored | None:
        check_names(self._state)
        self._baseline.record(self._state)
        session.writer.join()
        call = "fork" if request.fork else "restore"
        self._begin(session, call, -1 if request.step is None else request.step)
        with session.watchdog.restoring():
            restored = Restore(self._state, request, session.ranks, self._baseline).run()
        self._deadline = time.monotonic() + self._interval
        session.writer.rewound = -1, []
        if restored is None:
            return None
        own = restored.later is not None
        if restored.later is not None:
            self._last_step, self._forked_from = restored.step, restored.forked_from
            session.writer.rewound = restored.step, restored.later
        for observer in observers(self._state, () if request.fork and own else request.skip):
            observer("resume" if own else "fork", restored.step)
        self._observers = observers(self._state)
        return restored

    def _save(
        self, session: Session, step: int, metrics: Mapping[str, Any] | None, flag: bool = False
    ) -> Tally:
        """Start a save. Return any rank's signal, and whether any rank has set `flag`."""

        def read_state() -> Capture:
            check_names(self._state)
            self._observers = observers(self._state)
            for observer in self._observers:
                observer("save", step)
            return capture(self._state, self._baseline)

        def read_metrics() -> dict[str, Any]:
            best = self._retention.best if session.ranks.rank == 0 else None
            return arguments.metrics(metrics, best)

        session.hurry.exempt = isinstance(sys.exception(), KeyboardInterrupt)
        session.writer.wait()
        tally = self._begin(session, "save", step, flag)
        session.writer.start(step, read_state, read_metrics, self._forked_from, self)
        self._last_step = step
        self._deadline = time.monotonic() + self._interval
        return tally

    def _begin(self, session: Session, call: str, step: int, flag: bool = False) -> Tally:
        """Wait for all ranks. Afterwards all know of a signal that any of them had caught."""
        tally = session.ranks.begin(call, step, session.listener.caught, flag)
        session.listener.caught = tally.signal or session.listener.caught
        return tally

    def _stop(self, session: Session, step: int, caught: int) -> NoReturn:
        session.writer.wait()
        session.stop_after = None
        session.listener.answer()
        if session.ranks.rank == 0:
            logger.warning("Saved step %d and stopping, on %s.", step, signal.Signals(caught).name)
        raise SystemExit(128 + caught)

    def _leave(self, session: Session) -> None:
        session.writer.wait()
        session.writer.close()  # Before any rank goes on, and perhaps opens the folder again.
        # All is durable, so a rank that has left by an exception need not fail the others.
        with contextlib.suppress(ConnectionError):
            self._begin(session, "__exit__", 0)
            session.ranks.meet()
        caught = session.listener.caught
        session.listener.answer()
        self._close()
        if caught := caught or session.listener.caught:
            if session.ranks.rank == 0:
                logger.warning("Stopping, on %s.", signal.Signals(caught).name)
            raise SystemExit(128 + caught)
