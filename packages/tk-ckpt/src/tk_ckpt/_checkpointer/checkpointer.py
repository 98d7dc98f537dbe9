"""The Checkpointer: when to save, and how to begin and end."""

import contextlib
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
from tk_ckpt._checkpointer.groups import check_groups
from tk_ckpt._checkpointer.last_step import LastStep
from tk_ckpt._checkpointer.optimizers import require_saved
from tk_ckpt._checkpointer.session import Session
from tk_ckpt._common import announce, logger
from tk_ckpt._job.ranks import Vote, world_size
from tk_ckpt._restore import advice
from tk_ckpt._restore.restore import restore
from tk_ckpt._restore.search import Request, Restored
from tk_ckpt._save.guard import Guard
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.weights import Weights
from tk_ckpt._save.writer import Save
from tk_ckpt._state.capture import Capture, capture, track
from tk_ckpt._state.objects import stateful_objects
from tk_ckpt._storage import Location, locate, open_store

_DEFAULT_SECONDS = 600

_all: list["weakref.ref[Checkpointer]"] = []  # An optimizer may be in any of them.


class Checkpointer:
    """Save `state` in the background, atomically and with checksums, and restore it exactly.

    Use it in a `with` block. Leaving the block saves the last step that `maybe_save` saw, unless
    the script has changed the weights since, and waits for the write. Until then it catches
    SIGTERM and SIGUSR1, and logs the Python stacks if steps stop coming. With a process group,
    all ranks must make it, make the same calls with the same steps, and see the same `directory`.

    Args:
        directory: The folder of checkpoints, which the first save makes, or `s3://bucket/prefix`.
        state: Maps names to modules, optimizers, tensors, generators, plain data or other objects.
            It is read afresh at each save. A restore updates objects, tensors, dicts and lists in
            place and rebinds other values in `state` itself; `None` accepts whatever was saved.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` saves when this long has passed since the last save. With
            neither option that is 600, and `math.inf` turns it off.
        keep: How many of the newest checkpoints stay. `None` keeps all.
        keep_every: Multiples of this step are always due, and always stay.
        best: A metric's name, `"max"` or `"min"`, and optionally a count. The checkpoints with
            the best values stay too: one by default. The very best is at `best_path`.
        timeout: Seconds to wait for the other ranks, for a write or for a bucket's outage to end.
            Then an error names the ranks that did not come, or the cause. `None` waits on.
        allow_nan: Also save trained parameters and optimizer state that are NaN or infinite, and
            buffers that have become NaN. Otherwise such a save raises `FloatingPointError`.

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
        (5, 5)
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
        allow_nan: bool = False,
    ) -> None:
        track(state)
        self._store, self._state = open_store(directory), state
        self._directory, self._allow_nan = self._store.path, allow_nan
        every_steps = arguments.optional_count("every_steps", every_steps)
        keep = arguments.optional_count("keep", keep)
        keep_every = arguments.optional_count("keep_every", keep_every)
        self._periods = [period for period in (every_steps, keep_every) if period]
        self._scheduled = bool(self._periods) or every_seconds is not None
        if every_steps is None and every_seconds is None:
            every_seconds = _DEFAULT_SECONDS
        self._interval = arguments.seconds("every_seconds", every_seconds)
        self._timeout = arguments.seconds("timeout", timeout)
        self._retention = Retention(self._store, keep, keep_every, arguments.best(best))
        self._saved_step = -1  # Or the restored one.
        self._deadline = time.monotonic() + self._interval
        self._forked_from: dict[str, Any] | None = None
        self._hazards: list[str] = []  # Warnings that apply once the script shows that it trains.
        self._observers: list[Observer] = []
        self._guard = Guard(weights := Weights(state))
        self._trains = self._scheduled or bool(weights.optimizers)
        self._session: Session | None = None
        _all[:] = [*(ref for ref in _all if ref()), weakref.ref(self)]
        ranks = self._open().ranks
        if "TK_CKPT_DRILL" in os.environ:
            from tk_ckpt._drill.probe.calls import attach

            attach(self, state)
        try:
            ranks.meet(lambda: self._store.check(self._timeout, quiet=ranks.rank > 0))
        except BaseException:
            self._close()
            raise

    def __enter__(self) -> Self:
        self._open()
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
                session.interrupt.start()
        except KeyboardInterrupt:
            session.interrupt.start()
            raise
        finally:
            session.listener.clear()
            self._close()

    @property
    def best_path(self) -> Address | None:
        """The folder of the sound checkpoint with the best metric, or None if there is none.

        It waits for a write that is under way. Any rank may read it alone. In a bucket it is a
        URL, as a `str`.
        """
        outcome = None
        if (session := self._session) is not None:
            session.writer.join()
            outcome = session.writer.outcome
        if outcome is None:
            self._retention.forget()  # Without the lock, another job may have saved.
        # Another rank's view of NFS may be stale, so it takes rank 0's word.
        step = outcome["best_step"] if outcome and world_size() > 1 else self._retention.best_step()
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
            ValueError: `source` lies in `directory`, `directory` holds a run that did not come
                from `source`, or as for `restore`.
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
        if self._forked_from is not None:
            logger.info("Forked from %(path)s at step %(step)d.", self._forked_from)
        return restored.step

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Take a snapshot of `state` and return; the write goes on in the background.

        It first waits for the previous write, and raises if that failed. Saving again the step
        that was last saved or restored replaces it atomically. Another job's checkpoint of `step`
        is moved aside. All ranks must call it.

        Args:
            step: At least the newest step in the folder, unless an earlier one was restored.
            metrics: Numbers or text by name, kept in the manifest and used for `best`. Only
                rank 0's are used. If a step is saved again without any, it keeps its own.

        Raises:
            TypeError: `state` holds something that cannot be saved.
            ValueError: The folder has a later step, or `metrics` lacks the name that `best` gives.
            RuntimeError: Another live job writes to the folder, or a newer one to the bucket; or
                DDP's replicas differed in the previous save.
            FloatingPointError: The previous save held NaN or infinity, and was not committed.
            OSError: The previous write failed.
            TimeoutError: Another rank, or the previous write, took longer than `timeout`.
        """
        session, step = self._open(), arguments.count("step", step)
        self._begin_training(session)
        caught = self._save(session, step, metrics).signal
        # A loop that never calls `maybe_save` must still end when it is told to.
        if caught and session.last is None:
            self._stop(session, step, caught)

    def maybe_save(self, step: int) -> None:
        """Save if that is due. Call it on all ranks after each step.

        After SIGTERM or SIGUSR1 on any rank, all ranks save the same step, at most two steps
        later, wait for the write, and raise `SystemExit(128 + signal)`. When nothing is due it
        waits neither for the device nor for other ranks to finish this step.

        Raises:
            TypeError: `state` holds something that cannot be saved. The first call checks that.
            ValueError: `step` is below the restored step or the folder's newest, or an optimizer
                that trains weights in `state` is not saved. Or as for `save`.
            FloatingPointError: The last save held NaN or infinity, and was not committed.
        """
        if type(step) is not int or step < 0:
            step = arguments.count("step", step)
        if step < self._saved_step:
            raise ValueError(
                f"maybe_save({step}) is below step {self._saved_step}, which this job has restored "
                "or saved. A count from enumerate() or range() starts anew: pass loader.step, or "
                "count on from what restore() returns."
            )
        session = self._session
        if session is None or session.last is None:
            self._first_step(session := self._open(), step)
        elif session.optimizers.unchecked:
            self._check_optimizers(session)
        ranks, refused = session.ranks, session.writer.must_stop
        if step >= session.restart_check.due and not refused:
            session.restart_check.sample(step)
        session.watchdog.note_call(step)
        logs_next = False
        for observer in self._observers:
            logs_next = observer("step", step) or logs_next
        if session.stop_after is not None:
            if step != session.stop_after:
                self._stop(session, session.stop_after, session.listener.caught)
            return
        if ranks.size > 1:
            # Ranks act on the last call's vote, so that none waits for another to get here.
            caught, due = ranks.tally()
        else:
            caught, due = session.listener.caught, refused or time.monotonic() >= self._deadline
        for period in self._periods if step != self._saved_step else ():
            due = due or step % period == 0
        if caught or due:
            logs_next = self._save(session, step, None, logs_next).flag
            if caught and logs_next:  # Stopping here would lose this step's row for good.
                session.writer.wait()
                session.stop_after = step
                return
            if caught:
                self._stop(session, step, caught)
        else:
            if session.last is None or session.last.is_stale():
                session.last = LastStep(Weights(self._state))
            session.last.note(step)
        if ranks.size > 1:
            due = refused or (ranks.rank == 0 and time.monotonic() >= self._deadline)
            ranks.vote("maybe_save", step, session.listener.caught, due)

    def wait(self) -> None:
        """Return when all that was saved is durable, or raise the failure of a write.

        A failure is raised once on every rank: here, by the next save, or on leaving.
        """
        if self._session is not None:
            self._session.restart_check.wait()
            self._session.writer.wait()

    def _open(self) -> Session:
        """Return the session; a new one after a `with` block, or if the ranks have just met."""
        if self._session is not None and self._session.ranks.size == 1 < world_size():
            self.wait()
            self._close()
        if self._session is None:
            session = Session(self._store, self._retention, self._timeout)
            session.watchdog.trains = self._trains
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

    def _first_step(self, session: Session, step: int) -> None:
        """Find now what would fail the first save."""
        self._begin_training(session)
        with contextlib.suppress(ValueError):  # A lazy module may have its shapes by then.
            self._dry_run()
        self._check_optimizers(session)
        self._observers = observers(self._state, self._directory)
        session.watchdog.calls_each_step = True
        session.last = LastStep(Weights(self._state))
        if session.ranks.rank == 0:
            session.writer.check_ahead(step)

    def _begin_training(self, session: Session) -> None:
        if not session.listener.saves:
            check_groups(self._state, session.ranks.rank)
        session.listener.saves = session.watchdog.trains = True
        self._tell_hazards()

    def _tell_hazards(self) -> None:
        while self._hazards:
            logger.warning("%s", self._hazards.pop(0))

    def _dry_run(self) -> Capture:
        """Describe `state`, less the objects that would take that for a save."""
        entries = self._state.items()
        return capture({k: v for k, v in entries if not hasattr(type(v), "_on_checkpoint")})

    def _check_optimizers(self, session: Session) -> None:
        others = [one for ref in _all if (one := ref()) and one is not self]
        listed = (obj for one in (self, *others) for _, obj in stateful_objects(one._state))
        for optimizer in session.optimizers.unlisted(listed):
            require_saved(
                optimizer,
                self._dry_run().tensors,
                lambda: [tensor for one in others for tensor in one._dry_run().tensors.values()],
            )
        session.optimizers.unchecked.clear()

    def _load(self, session: Session, request: Request) -> Restored | None:
        session.writer.join()
        call = "fork" if request.fork else "restore"
        self._begin(session, call, -1 if request.step is None else request.step)
        session.watchdog.note_call()
        restored = restore(self._state, request, session.ranks)
        self._deadline = time.monotonic() + self._interval
        self._guard.note_start(weights := Weights(self._state))
        self._saved_step, session.last, session.writer.restored = -1, None, (-1, [])
        event, step = ("start", 0) if restored is None else ("fork", restored.step)
        if restored is not None:
            announce(f"Restored step {step} from {restored.path}.", always=session.ranks.rank == 0)
        if restored is not None and restored.later is not None:
            event, self._forked_from = "resume", restored.forked_from
            self._saved_step = self._retention.own_step = step
            session.writer.restored = step, restored.later
            session.restart_check.begin(step, weights, resumed=True)
        skip = () if event == "start" or (request.fork and event == "resume") else request.skip
        for observer in observers(self._state, self._directory, skip):
            observer(event, step)
        return restored

    def _save(
        self, session: Session, step: int, metrics: Any, flag: bool = False, event: str = "save"
    ) -> Vote:
        """Start a save. Return any rank's signal, and whether any rank has set `flag`."""
        save = Save(step, self, self._forked_from, self._allow_nan)

        def read_state() -> Capture:  # Inside a meeting, so that all ranks raise what one does.
            best = self._retention.best if session.ranks.rank == 0 else None
            save.metrics = arguments.metrics(metrics, best)
            self._observers = observers(self._state, self._directory)
            for observer in self._observers:
                observer(event, step)
            captured, weights = capture(self._state), Weights(self._state)
            save.roles = self._guard.roles(captured.tensors, weights, session.optimizers.stepped)
            session.restart_check.begin(step, weights, resumed=False)
            if session.last is not None:
                session.last = LastStep(weights)
            return captured

        session.interrupt.exempt = isinstance(sys.exception(), KeyboardInterrupt)
        session.watchdog.note_call(step)
        session.writer.wait()
        vote = self._begin(session, "save", step, flag)
        session.writer.start(save, read_state)
        self._saved_step, self._deadline = step, time.monotonic() + self._interval
        return vote

    def _begin(self, session: Session, call: str, step: int, flag: bool = False) -> Vote:
        """Wait for all ranks. Afterwards all know of a signal that any of them had caught."""
        vote = session.ranks.begin(call, step, session.listener.caught, flag)
        session.listener.caught = vote.signal or session.listener.caught
        return vote

    def _stop(self, session: Session, step: int, caught: int) -> NoReturn:
        session.writer.wait()
        session.stop_after = None
        session.listener.clear()
        if session.ranks.rank == 0:
            logger.warning("Saved step %d and stopping, on %s.", step, signal.Signals(caught).name)
        raise SystemExit(128 + caught)

    def _leave(self, session: Session) -> None:
        if (last := session.last) is not None and last.step > self._saved_step:
            session.writer.wait()
            if self._begin(session, "__exit__", last.step, last.weights_have_changed()).flag:
                text = f"Step {last.step} is not saved, since the weights have changed after it."
                announce(text, always=session.ranks.rank == 0)
            else:
                with last.rewound():
                    self._save(session, last.step, None, event="finish")
        self.wait()
        session.writer.close()  # Before any rank goes on, and perhaps opens the folder again.
        # All is durable, so a rank that has left by an exception need not fail the others.
        with contextlib.suppress(ConnectionError):
            self._begin(session, "__exit__", 0)
            session.ranks.meet()
        caught = session.listener.caught
        session.listener.clear()
        self._close()
        if caught := caught or session.listener.caught:
            if session.ranks.rank == 0:
                logger.warning("Stopping, on %s.", signal.Signals(caught).name)
            raise SystemExit(128 + caught)
