"""One save, from the snapshot to the durable checkpoint.

The training thread takes the snapshot. The writer's thread then meets the other ranks, and leaves
the storage calls to a daemon thread, so that a disk that hangs cannot keep the process alive.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import InterruptDeadline, TimedWait
from tk_ckpt._common import logger
from tk_ckpt._format.manifest import checksum, seal
from tk_ckpt._format.values import Encoder
from tk_ckpt._job.messages import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._save import sharing
from tk_ckpt._save.description import Description
from tk_ckpt._save.guard import Guard, check_replicas, non_finite_error
from tk_ckpt._save.merge import merge
from tk_ckpt._save.retention import Retention, Summary
from tk_ckpt._save.snapshot import Snapshot
from tk_ckpt._state.capture import Capture
from tk_ckpt._storage import Draft, Store

Result = TypeVar("Result")


@dataclass
class _Save:
    """What the training thread hands to the writer's."""

    step: int
    forked_from: dict[str, Any] | None
    description: Description = field(init=False)
    guard: Guard = field(init=False)
    metrics: dict[str, Any] = field(default_factory=dict)
    staying: list[int] = field(default_factory=list)  # The folder's steps, less the superseded.
    superseded: list[int] = field(default_factory=list)
    problem: Exception | None = None  # Why the snapshot failed.
    committed: bool = False


class Writer:
    """Writes one checkpoint at a time. Only rank 0 lists, locks, commits and deletes."""

    def __init__(
        self,
        store: Store,
        retention: Retention,
        ranks: Ranks,
        timeout: float,
        interrupt: InterruptDeadline,
        allow_nan: bool,
    ) -> None:
        self._store, self._retention, self._ranks = store, retention, ranks
        self._timeout, self._interrupt, self._allow_nan = timeout, interrupt, allow_nan
        # The step that was restored, and the checkpoints that were then ahead of it.
        self.rewound: tuple[int, list[int]] | None = None
        self.outcome: dict[str, Any] | None = None  # What rank 0 said after the last good save.
        self._snapshot = Snapshot()
        self._task: Task[None] | None = None
        self._storage_call: Task[Any] | None = None
        self._awaited = False  # Whether the training thread is waiting for the write.
        self._tidy = False  # Whether the folder is known to hold no unfinished work.
        self._failure: BaseException | None = None
        self._refusal: Exception | None = None
        self._told_of_drift = False
        self.must_stop = False  # The last save was refused, so further steps would be lost.

    def may_save(self, step: int) -> bool:
        """On rank 0: take the lock, and check the step. If not, the next save tells all why."""
        try:
            self._lock()
            self._check_step(_Save(step, None))
        except (RuntimeError, ValueError) as error:
            self._refusal = error  # Rather than wait for the lock a second time.
            return False
        except OSError:
            return False
        return True

    def start(
        self,
        step: int,
        read_state: Callable[[], tuple[Capture, Guard]],
        read_metrics: Callable[[], dict[str, Any]],
        forked_from: dict[str, Any] | None,
        owner: object,
    ) -> None:
        """Take the snapshot and start the write, which keeps `owner` alive."""
        save = _Save(step, forked_from)

        def offer() -> Sections:
            if self._storage_call is not None:  # One that timed out may still use the buffer.
                wait = TimedWait(lambda: f"an earlier write to {self._store.path}", self._timeout)
                while not self._storage_call.wait():
                    wait.check()
            save.metrics = read_metrics()
            captured, save.guard = read_state()
            save.description = Description(captured, self._ranks)
            return save.description.offer()

        def plan(offers: list[Sections]) -> list[Any]:
            with self._naming(step):
                draft = self._prepare(save)
            return [[draft, share] for share in sharing.assign(offers)]

        fields, share = self._ranks.meet(offer, plan)
        try:
            self._snapshot.take(save.description.to_write(share))
        except Exception as error:  # The other ranks hear of it at the next meeting.
            save.problem = error
        save.description.parts.clear()
        self._awaited = False
        # Not a daemon, so that a script's last checkpoint is finished before it exits.
        self._task = Task(lambda: self._finish(save, Draft(*fields), owner), "writer", daemon=False)
        self._task.start()

    def join(self) -> None:
        """Wait for the write. Its own thread says when that takes long, and gives up."""
        if self._task is not None:
            self._awaited = True
            self._task.join()

    def wait(self) -> None:
        """Wait for the write, and raise its failure, once."""
        self.join()
        failure, self._failure, self.must_stop = self._failure, None, False
        if failure is not None:
            raise failure

    def close(self) -> None:
        try:
            self.join()
        except KeyboardInterrupt:
            self._interrupt.exempt = False
            self._interrupt.start()
            self.join()
            raise
        finally:
            call = self._storage_call
            if call is None or call.wait(0):
                self._release()
            else:  # It may yet commit, so no other job may write until it has ended.
                Task(lambda: self._release(after=call), "unlock").start(or_run_here=False)

    def _release(self, after: Task[Any] | None = None) -> None:
        if after is not None:
            after.join()
        self._store.unlock()
        self._snapshot.release()

    def _lock(self) -> None:
        refusal, self._refusal = self._refusal, None
        if refusal is not None:
            raise refusal
        if not self._store.lock(wait=True):
            return
        self._retention.forget()
        self._tidy = False
        # A job holds no lock from its restore until its first step, which can take minutes.
        steps = self._store.steps()
        if self.rewound is not None and steps and steps[-1] < self.rewound[0]:
            self._store.unlock()
            raise RuntimeError(
                f"{self._store.path} was rolled back to step {steps[-1]} after this job had "
                f"restored step {self.rewound[0]}. Start the job again."
            )
        if self.rewound is not None and self._store.newer_job_wins:
            # The job that this one has displaced may have saved since the restore.
            self.rewound = self.rewound[0], [step for step in steps if step > self.rewound[0]]

    def _prepare(self, save: _Save) -> Draft:
        """On rank 0: check that the step may be saved, and make a place for the files."""
        self._lock()
        if not self._tidy:
            self._store.discard_drafts()
        self._tidy = False
        self._check_step(save)
        if save.step in save.staying and save.step != self._retention.own_step:
            save.superseded = [save.staying.pop(), *save.superseded]  # Another job has saved it.
        if save.step in save.staying and not save.metrics:
            save.metrics = self._retention.metrics(save.step) or {}
        else:
            self._retention.require_metric(save.metrics, save.staying)
        return self._store.begin(save.step)

    def _check_step(self, save: _Save) -> None:
        steps = self._store.steps()
        if self.rewound is not None and self.rewound[0] <= save.step:
            save.superseded = [step for step in self.rewound[1] if step in steps]
        save.staying = [step for step in steps if step not in save.superseded]
        if not save.staying or save.staying[-1] <= save.step:
            return
        if self.rewound is None and self._retention.own_step is None:
            fix = "This job has not called restore(). To go on from there, call it first."
        elif save.staying[-1] == self._retention.own_step:
            fix = "Steps must rise. To go back, run `tk-ckpt rollback`."
        else:
            fix = "Another job has saved since this one called restore(), so start it again."
        raise ValueError(
            f"Cannot save step {save.step}: {self._store.path} already has step "
            f"{save.staying[-1]}. {fix} For a new run, use another folder."
        )

    def _finish(self, save: _Save, draft: Draft, owner: object) -> None:
        def write() -> dict[str, Any]:
            if save.problem is not None:
                raise save.problem
            written, worst = self._on_thread(
                save, lambda: self._snapshot.write(self._store, draft, self._ranks.rank)
            )
            return Sections(save.description.report | written | save.guard.report(worst))

        def commit(reports: list[Any]) -> list[Any]:
            self._on_thread(save, lambda: self._commit(save, draft, reports))
            return [self._on_thread(save, self._prune)] * len(reports)

        def discard() -> None:
            if self._storage_call is None or self._storage_call.wait(0):
                self._on_thread(save, self._store.discard_drafts)

        try:
            self.outcome = self._ranks.meet(write, commit, discard)
            # A deletion may leave files that a reader has open, for the next save to remove.
            self.rewound, self._tidy = (
                None,
                self._retention.keep is None and save.step not in save.staying,
            )
        except BaseException as error:
            what = "was saved, but then" if save.committed else "was not saved"
            logger.error("The checkpoint of step %d %s: %s", save.step, what, error)
            self._failure, self.must_stop = error, not isinstance(error, OSError)

    def _on_thread(self, save: _Save, call: Callable[[], Result]) -> Result:
        """Make a storage call. Its time counts only from when the script has to wait for it."""
        path, rank = self._store.folder(save.step).path, self._ranks.rank
        wait: TimedWait | None = None

        def what() -> str:
            if self._snapshot.waits_for_gpu:
                return f"rank {rank}'s GPU to finish step {save.step}, which is to be saved"
            whose = f"rank {rank}'s" if self._ranks.size > 1 else "the"
            return f"{whose} write of step {save.step} to {path}"

        def named() -> Result:
            with self._naming(save.step):
                return call()

        def check() -> None:
            nonlocal wait
            self._interrupt.check()
            if self._awaited or not threading.main_thread().is_alive():
                wait = wait or TimedWait(what, self._timeout)
                wait.check()

        task = Task(named, "storage")
        self._storage_call = task
        return task.start().result(check)

    def _commit(self, save: _Save, draft: Draft, reports: list[Any]) -> None:
        """On rank 0, once all ranks' files are durable."""
        retention, step = self._retention, save.step
        non_finite = list(dict.fromkeys(name for one in reports for name in one["non_finite"]))
        if non_finite and not self._allow_nan:
            raise non_finite_error(step, non_finite, retention.last_good_step(save.staying))
        tables = merge(reports)
        if (drift := check_replicas(step, reports, tables["tensors"])) and not self._told_of_drift:
            self._told_of_drift = True
            logger.warning("%s", drift)
        metrics = {name: Encoder().encode(value, (name,)) for name, value in save.metrics.items()}
        head = {"step": step, "metrics": metrics, **save.description.setting}
        head |= {"world_size": len(reports), "forked_from": save.forked_from}
        kept = retention.reasons(save.staying, step, save.metrics)
        raw = seal(head | tables | {"non_finite": non_finite, "kept": kept})
        retention.forget([step, *save.superseded])
        if aside := self._store.commit(draft, raw, list(tables["files"]), save.superseded):
            whose = "the later" if save.superseded[0] > step else "an earlier job's"
            logger.warning("Moved %s steps %s to %s.", whose, save.superseded, aside)
        save.committed = True
        logger.info("Saved %s.", self._store.folder(step).path)
        sizes = {name: file["size"] for name, file in tables["files"].items()}
        retention.note_saved(step, Summary(save.metrics, sizes, checksum(raw), kept, non_finite))

    def _prune(self) -> dict[str, Any] | None:
        try:
            self._retention.prune()
            return {"best_step": self._retention.best_step()}
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            logger.warning("Cannot delete old checkpoints: %s", error)
            return None

    @contextlib.contextmanager
    def _naming(self, step: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            folder = self._store.folder(step).path
            text = f"Cannot write the checkpoint {folder}: {error.strerror or error}"
            raise (OSError(error.errno, text) if error.errno else type(error)(text)) from error
