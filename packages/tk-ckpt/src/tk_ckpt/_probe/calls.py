"""The drill's part inside the script: it traces a Checkpointer's calls and offers up the kill."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist

from tk_ckpt._probe.survey import survey
from tk_ckpt._probe.trace import KILL_ME, VARIABLE, Plan, Record


def attach(checkpointer: Any, state: Mapping[str, Any]) -> None:
    """Route the checkpointer's public calls through a probe, if it writes to the drill's folder."""
    attempt = Path(os.environ[VARIABLE])
    plan = Plan.read(attempt)
    folder = Path(checkpointer._directory).resolve()
    rank = dist.get_rank() if dist.is_initialized() else 0
    Record("create", str(folder), rank).append_to(attempt)
    if folder.is_relative_to(plan.root):
        probe = _Probe(checkpointer, state, attempt, plan, str(folder), rank)
        checkpointer.restore = probe.restore
        checkpointer.save = probe.save
        checkpointer.maybe_save = probe.maybe_save


class _Probe:
    def __init__(
        self,
        checkpointer: Any,
        state: Mapping[str, Any],
        attempt: Path,
        plan: Plan,
        folder: str,
        rank: int,
    ) -> None:
        self._restore, self._maybe_save = checkpointer.restore, checkpointer.maybe_save
        self._save, self._wait = checkpointer.save, checkpointer.wait
        self._state, self._attempt, self._plan = state, attempt, plan
        self._folder, self._rank = folder, rank
        self._saved_at: int | None = None
        self._in_maybe_save = False

    def restore(self, *args: Any, **kwargs: Any) -> Any:
        step = self._restore(*args, **kwargs)
        self._record("restore", step)
        return step

    def save(self, step: int, metrics: Any = None) -> None:
        if self._in_maybe_save:
            return self._save(step, metrics)  # type: ignore[no-any-return]
        self._arrive("save", step, metrics)
        self._save(step, metrics)
        if self._is_due(step):
            self._wait()
            self._saved_at = step

    def maybe_save(self, step: int) -> Any:
        self._arrive("maybe_save", step)
        self._in_maybe_save = True
        try:
            result = self._maybe_save(step)
        finally:
            self._in_maybe_save = False
        if self._is_due(step):
            self._save(step)
            self._wait()
            self._saved_at = step
        return result

    def _is_due(self, step: int) -> bool:
        plan = self._plan
        if plan.folder != self._folder or plan.step is None or self._saved_at is not None:
            return False
        return step >= plan.step

    def _arrive(self, call: Literal["save", "maybe_save"], step: int, metrics: Any = None) -> None:
        self._record(call, step)
        if self._saved_at is None:
            return
        if self._plan.during_write:
            self._save(step, metrics)
        (self._attempt / KILL_ME).touch()
        time.sleep(60)
        os._exit(1)  # The drill itself is gone.

    def _record(self, call: Literal["restore", "save", "maybe_save"], step: int) -> None:
        record = Record(call, self._folder, self._rank, int(step))
        survey(record, self._state)
        record.append_to(self._attempt)
