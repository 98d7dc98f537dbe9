"""One save, from the snapshot to the durable checkpoint.

The training thread takes the snapshot. The writer's thread then meets the other ranks, and leaves
the storage calls to a daemon thread, so that a disk that hangs cannot keep the process alive.
"""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import InterruptDeadline, TimedWait
from tk_ckpt._common import logger
from tk_ckpt._format.manifest import checksum, seal
from tk_ckpt._format.values import Encoder
from tk_ckpt._job.messages import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._save import guard, sharing
from tk_ckpt._save.description import Description
from tk_ckpt._save.merge import merge
from tk_ckpt._save.retention import Retention, Summary
from tk_ckpt._save.snapshot import Snapshot
from tk_ckpt._state.capture import Capture
from tk_ckpt._storage import Draft, Store


@dataclass
class Save:
    """What the training thread hands to the writer's."""

    step: int
    owner: object  # The Checkpointer, which must not be collected during the write.
    forked_from: dict[str, Any] | None
    allow_nan: bool
    metrics: dict[str, Any] = field(init=False)
    roles: guard.Roles = field(init=False)
    description: Description = field(init=False)
    staying: list[int] = field(init=False)  # The folder's steps, less the superseded.
    superseded: list[int] = field(init=False)
    problem: Exception | None = None  # Why the snapshot failed.
    committed: bool = False


class Writer:
    """Writes one checkpoint at a time. Only rank 0 lists, locks, commits and deletes."""

    def __init__(
        self, store: Store, retention: Retention, ranks: Ranks, interrupt: InterruptDeadline
    ) -> None:
        self._store, self._retention = store, retention
        self._ranks, self._interrupt = ranks, interrupt
        # The step that was restored, and the checkpoints that were then ahead of it.
        self.restored: tuple[int, list[int]] | None = None
        self.outcome: dict[str, Any] | None = None  # What rank 0 said after the last good save.
        self.must_stop = False  # A save is refused, so further steps would be lost.
        self._snapshot = Snapshot()
        self._task = self._storage_call = Task[Any](lambda: None, "never started")
        self._awaited = False  # Whether the training thread is waiting for the write.
        self._failure: BaseException | None = None
        self._refusal: Exception | None = None
        self._told_of_drift = False

    def check_ahead(self, step: int) -> None:
        """On rank 0: take the lock, and check the step. If not, the next save tells all why."""
        try:
            if self._task.wait(0):  # A write that is under way has done both.
                self._lock_for(step)
        except (RuntimeError, ValueError, OSError) as error:
            self._refusal, self.must_stop = error, True

    def start(self, save: Save, read_state: Callable[[], Capture]) -> None:
        """Take the snapshot and start the write. `read_state` sets the metrics and the roles."""

        def offer() -> Sections:
            # A write that has timed out may still use the buffer.
            what = f"an earlier write to {self._store.path}"
            self._storage_call.join(TimedWait(lambda: what, self._ranks.timeout).tick)
            save.description = Description(read_state(), self._ranks)
            return save.description.offer

        def plan(offers: list[Sections]) -> list[Any]:
            draft = self._naming(save.step, lambda: self._prepare(save))
            return [[draft, share] for share in sharing.assign(offers)]

        fields, share = self._ranks.meet(offer, plan)
        try:
            self._snapshot.take(save.description.take_parts(set(share)))
        except Exception as error:  # The other ranks hear of it at the next meeting.
            save.problem = error
        self._awaited = False
        # Not a daemon, so that a script's last checkpoint is finished before it exits.
        self._task = Task(lambda: self._finish(save, Draft(*fields)), "writer", daemon=False)
        self._task.start()

    def join(self) -> None:
        """Wait for the write. Its own thread says when that takes long, and gives up."""
        self._awaited = True
        self._task.join()

    def wait(self) -> None:
        """Wait for the write, and raise its failure, once."""
        self.join()
        if (failure := self._failure) is not None:
            self._failure, self.must_stop = None, False
            raise failure

    def close(self) -> None:
        def release() -> None:
            self._storage_call.join()
            self._store.unlock()
            self._snapshot.release()

        try:
            self.join()
        except KeyboardInterrupt:
            self._interrupt.exempt = False
            self._interrupt.start()
            self.join()
            raise
        finally:
            if self._storage_call.wait(0):
                release()
            else:  # It may yet commit, so no other job may write until it has ended.
                Task(release, "unlock").start(or_run_here=False)

    def _lock_for(self, step: int) -> tuple[list[int], list[int]]:
        """Become the writer. Return the steps that stay, and those that `step` supersedes."""
        if (refusal := self._refusal) is not None:  # Rather than wait for the lock again.
            self._refusal, self.must_stop = None, False
            raise refusal
        store, (restored, later) = self._store, self.restored or (-1, [])
        is_new, steps = store.lock(wait=True), store.steps()
        if is_new:
            self._retention.forget()
        # A job holds no lock from its restore until its first step, which can take minutes.
        if is_new and steps and steps[-1] < restored:
            store.unlock()
            raise RuntimeError(
                f"{store.path} was rolled back to step {steps[-1]} after this job had restored "
                f"step {restored}. Start the job again."
            )
        if is_new and self.restored and store.newer_job_wins:
            later = [one for one in steps if one > restored]  # The displaced job may have saved.
            self.restored = restored, later
        superseded = [one for one in later if one in steps and restored <= step]
        staying = [one for one in steps if one not in superseded]
        if not staying or staying[-1] <= step:
            return staying, superseded
        if self.restored is None and self._retention.own_step is None:
            fix = "This job has not called restore(). To go on from there, call it first."
        elif staying[-1] == self._retention.own_step:
            fix = "Steps must rise. To go back, run `tk-ckpt rollback`."
        else:
            fix = "Another job has saved since this one called restore(), so start it again."
        raise ValueError(
            f"Cannot save step {step}: {store.path} already has step {staying[-1]}. {fix} For a "
            "new run, use another folder."
        )

    def _prepare(self, save: Save) -> Draft:
        """On rank 0: check that the step may be saved, and make a place for the files."""
        save.staying, save.superseded = self._lock_for(save.step)
        self._store.discard_drafts()
        if save.step in save.staying and save.step != self._retention.own_step:
            save.superseded.insert(0, save.staying.pop())  # Another job has saved it.
        if save.step in save.staying and not save.metrics:
            save.metrics = self._retention.metrics(save.step) or {}
        else:
            self._retention.require_metric(save.metrics, save.staying)
        return self._store.begin(save.step)

    def _finish(self, save: Save, draft: Draft) -> None:
        step, rank = save.step, self._ranks.rank

        def write() -> Sections:
            if save.problem is not None:
                raise save.problem
            file, worst = self._call(step, lambda: self._snapshot.write(self._store, draft, rank))
            return Sections(save.description.report | file | save.roles.report(worst))

        def commit(reports: list[Any]) -> list[Any]:
            return [self._call(step, lambda: self._commit(save, draft, reports))] * len(reports)

        try:
            self.outcome, self.restored = self._ranks.meet(write, commit), None
        except BaseException as error:
            what = "was saved, but then" if save.committed else "was not saved"
            logger.error("The checkpoint of step %d %s: %s", step, what, error)
            self._failure, self.must_stop = error, not isinstance(error, OSError)
            if rank == 0 and self._storage_call.wait(0):
                with contextlib.suppress(OSError, RuntimeError):  # The next save tries again.
                    self._call(step, self._store.discard_drafts)

    def _call(self, step: int, call: Callable[[], Any]) -> Any:
        """Make a storage call. Its time counts only from when the script has to wait for it."""
        path, rank = self._store.folder(step).path, self._ranks.rank
        wait: TimedWait | None = None

        def what() -> str:
            if self._snapshot.waits_for_gpu:
                return f"rank {rank}'s GPU to finish step {step}, which is to be saved"
            whose = f"rank {rank}'s" if self._ranks.size > 1 else "the"
            return f"{whose} write of step {step} to {path}"

        def check() -> None:
            nonlocal wait
            self._interrupt.check()
            if self._awaited or not threading.main_thread().is_alive():
                wait = wait or TimedWait(what, self._ranks.timeout)
                wait.tick()

        self._storage_call = Task(lambda: self._naming(step, call), "storage")
        return self._storage_call.start().result(check)

    def _commit(self, save: Save, draft: Draft, reports: list[Any]) -> dict[str, Any] | None:
        """On rank 0, once all ranks' files are durable. Return the `outcome`."""
        retention, step = self._retention, save.step
        non_finite = list(dict.fromkeys(name for one in reports for name in one["non_finite"]))
        if non_finite and not save.allow_nan:
            raise guard.non_finite_error(step, non_finite, retention.last_good_step(save.staying))
        tables = merge(reports)
        guard.check_replicas(step, reports, tables["tensors"])
        if not self._told_of_drift:
            self._told_of_drift = guard.tell_of_drift(reports, tables["tensors"])
        metrics = {name: Encoder().encode(value, (name,)) for name, value in save.metrics.items()}
        fields = {"step": step, "metrics": metrics, **save.description.setting}
        fields |= {"world_size": len(reports), "forked_from": save.forked_from, **tables}
        kept = retention.reasons(save.staying, step, save.metrics)
        raw = seal(fields | {"non_finite": non_finite, "kept": kept})
        retention.forget([step, *save.superseded])
        if aside := self._store.commit(draft, raw, list(tables["files"]), save.superseded):
            whose = "the later" if save.superseded[0] > step else "an earlier job's"
            logger.warning("Moved %s steps %s to %s.", whose, save.superseded, aside)
        save.committed = True
        logger.info("Saved %s.", self._store.folder(step).path)
        sizes = {name: file["size"] for name, file in tables["files"].items()}
        retention.note_saved(step, Summary(save.metrics, sizes, checksum(raw), kept, non_finite))
        try:
            retention.prune()
            return {"best_step": retention.best_step()}
        except OSError as error:  # The new checkpoint is safe, so the run can go on.
            logger.warning("Cannot delete old checkpoints: %s", error)
            return None

    def _naming(self, step: int, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except OSError as error:
            folder = self._store.folder(step).path
            text = f"Cannot write the checkpoint {folder}: {error.strerror or error}"
            raise (OSError(error.errno, text) if error.errno else type(error)(text)) from error
