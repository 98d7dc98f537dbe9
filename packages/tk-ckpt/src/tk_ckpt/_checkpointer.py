"""The Checkpointer: when to save, and how to begin and end."""

import contextlib
import logging
import os
import signal
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from tk_ckpt import _arguments
from tk_ckpt._job.ranks import Ranks, world_size
from tk_ckpt._job.signals import Listener
from tk_ckpt._restore.search import Request, Restore
from tk_ckpt._save.retention import Retention
from tk_ckpt._save.writer import Writer
from tk_ckpt._state.capture import check_names
from tk_ckpt._storage import Location, Store, local_path, open_store

logger = logging.getLogger("tk.ckpt")


class _Session:
    """What an open Checkpointer holds: connections, signal handlers, the lock and the buffer."""

    def __init__(self, store: Store, retention: Retention) -> None:
        self._pid = os.getpid()
        self.ranks = Ranks()
        self.writer = Writer(store, retention, self.ranks)
        self.listener = Listener()
        self.polled = False  # Whether `maybe_save` has been called.

    def close(self) -> None:
        if os.getpid() == self._pid:  # A forked child has a copy, and owns none of it.
            with contextlib.ExitStack() as stack:
                stack.callback(self.listener.close)
                stack.callback(self.ranks.close)
                self.writer.close()


class Checkpointer:
    """Save `state` in the background, atomically and with checksums, and restore it exactly.

    Use it in a `with` block; leaving the block waits for the last write. From its making until
    then it catches SIGTERM and SIGUSR1. With a process group, all ranks must make it, make the
    same calls with the same steps, and see the same `directory`.

    Args:
        directory: The folder of checkpoints. The first save makes it.
        state: Maps names to objects with `state_dict` and `load_state_dict`, tensors,
            `torch.Generator`s, plain data, or dicts and lists of these. It is read afresh at each
            save. A restore updates objects, tensors, dicts and lists in place and rebinds other
            values in `state` itself; `None` accepts whatever was saved.
        every_steps: `maybe_save` saves at multiples of this.
        every_seconds: `maybe_save` saves when this long has passed since the last save.
        keep: How many of the newest checkpoints stay. `None` keeps all.
        keep_every: Multiples of this step are always due, and always stay.
        best: A metric's name and `"max"` or `"min"`. The checkpoint with the best value stays
            too, at `best_path`.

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
    ) -> None:
        check_names(state)
        self._store, self._state = open_store(directory), state
        self._directory = self._store.path
        every_steps = _arguments.optional_count("every_steps", every_steps)
        keep = _arguments.optional_count("keep", keep)
        keep_every = _arguments.optional_count("keep_every", keep_every)
        self._periods = [period for period in (every_steps, keep_every) if period]
        self._interval = _arguments.seconds(every_seconds)
        self._retention = Retention(self._store, keep, keep_every, _arguments.best(best))
        self._last_step: int | None = None
        self._deadline = time.monotonic() + self._interval
        self._session: _Session | None = None
        self._open()
        if "TK_CKPT_DRILL" in os.environ:
            from tk_ckpt._probe.calls import attach

            attach(self, state)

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
        finally:
            self._close()

    @property
    def best_path(self) -> Path | None:
        """The folder of the checkpoint with the best metric, or None if no checkpoint has one.

        It waits for a write that is under way. Any rank may read it alone.
        """
        if self._session is not None:
            self._session.writer.join()
        if self._session is not None and self._session.writer.outcome is not None:
            step = self._session.writer.outcome["best_step"]
        else:
            self._retention.forget()
            step = self._retention.best_step()
        return None if step is None else self._store.folder(step).path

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
            step: Load this step and no other. The next save moves later checkpoints aside.
            fallback: Paths, of which the first that exists is read if `directory` has no
                checkpoint: a checkpoint, a folder of them, or a `torch.save` file. That file's
                entries are matched by name, its step is its entry `"step"` or else 0, and none
                of its code runs.
            skip: Names of entries to leave alone.

        Raises:
            ValueError: No checkpoint is sound, the format is newer than this release, an entry
                is missing, shapes differ, or per-rank state cannot move to this world size. An
                object with loading code of its own raises what that code raises.
            FileNotFoundError: There is no checkpoint of `step`.
        """
        step = None if step is None else _arguments.count("step", step)
        paths = [fallback] if isinstance(fallback, str | os.PathLike) else fallback or ()
        fallbacks = [local_path(path) for path in paths if path is not None]
        names = [skip] if isinstance(skip, str) else list(skip)
        check_names(self._state)
        session = self._open()
        session.writer.join()
        self._begin(session, "restore", -1 if step is None else step)
        restored = Restore(
            self._state, Request(self._store, fallbacks, step, names), session.ranks
        ).run()
        self._deadline = time.monotonic() + self._interval
        if restored is None:
            return 0
        if restored.later is not None:
            self._last_step = restored.step
            session.writer.rewound = restored.step, restored.later
        return restored.step

    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> None:
        """Take a snapshot of `state` and return; the write goes on in the background.

        It first waits for the previous write, and raises if that failed. Saving a step again
        replaces it atomically. All ranks must call it.

        Args:
            step: At least the newest step in the folder, unless an earlier one was restored.
            metrics: Numbers or text by name, kept in the manifest and used for `best`. Rank 0's
                count. A step that is saved again without any keeps those that it had.

        Raises:
            TypeError: `state` holds something that cannot be saved.
            ValueError: The folder has a later step.
            RuntimeError: Another live job writes to the folder.
            OSError: The previous write failed.
        """
        session = self._open()
        step = _arguments.count("step", step)
        best = self._retention.best if session.ranks.rank == 0 else None
        session.writer.wait()
        caught = self._begin(session, "save", step)
        session.writer.start(self._state, step, lambda: _arguments.metrics(metrics, best), self)
        self._last_step = step
        self._deadline = time.monotonic() + self._interval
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
            step = _arguments.count("step", step)
        session, refused = self._session, False
        if session is None or not session.polled:
            session = self._open()
            session.polled = True
            # A second job should fail at its first step. The save reports why, on every rank.
            refused = session.ranks.rank == 0 and not session.writer.try_lock()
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
            self.save(step)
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

    def _open(self) -> _Session:
        """Return the session; a new one after a `with` block, or if the ranks have just met."""
        if self._session is not None and self._session.ranks.size == 1 < world_size():
            self.wait()
            self._close()
        if self._session is None:
            self._session = _Session(self._store, self._retention)
            self._finalizer = weakref.finalize(self, self._session.close)
        return self._session

    def _close(self) -> None:
        self._session = None
        self._finalizer()

    def _begin(self, session: _Session, call: str, step: int) -> int:
        """Wait for all ranks, and return a signal that all of them now know of."""
        caught = session.ranks.begin(call, step, session.listener.caught)
        session.listener.caught = caught or session.listener.caught
        return caught

    def _stop(self, session: _Session, step: int, caught: int) -> NoReturn:
        session.writer.wait()
        session.listener.caught = 0
        logger.warning("Saved step %d and stopping, on %s.", step, signal.Signals(caught).name)
        raise SystemExit(128 + caught)

    def _leave(self, session: _Session) -> None:
        session.writer.wait()
        session.writer.close()  # Before any rank goes on, and perhaps opens the folder again.
        caught = 0
        # All is durable, so a rank that has left by an exception need not fail the others.
        with contextlib.suppress(ConnectionError):
            caught = self._begin(session, "__exit__", 0)
            session.ranks.meet()
        self._close()
        if caught := caught or session.listener.caught:
            logger.warning("Stopping, on %s.", signal.Signals(caught).name)
            raise SystemExit(128 + caught)
