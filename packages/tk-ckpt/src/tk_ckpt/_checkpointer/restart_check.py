"""Every restart checks itself against the attempt before it. See docs/formats.md.

Rank 0 fingerprints the weights 1, 2, 4, 8, ... steps after each checkpoint. Its gradients depend on
all ranks, so the others need not. A thread waits for the GPU, compares, and writes the record.
"""

import contextlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tk_ckpt._base.threads import Task
from tk_ckpt._base.tree import listing
from tk_ckpt._base.waiting import gpu_fence
from tk_ckpt._common import announce, logger
from tk_ckpt._job.ranks import world_size
from tk_ckpt._job.setting import changes, current_setting
from tk_ckpt._save.weights import Sampler, Weights, evenly, fingerprints
from tk_ckpt._storage import Store

_VERSION = 1
_MOST_TENSORS = 256
_WRITE_SECONDS = 0.005  # A step on the CPU waits this long for the record, lest it lag behind.
_CLOSE_SECONDS = 3.0

Fingerprints = dict[str, str]


@dataclass
class _Span:
    """The steps from one checkpoint to the next."""

    step: int
    start: Callable[[], Fingerprints]
    resumed: bool
    record: dict[str, Any] | None = None  # Its part of the file.
    redone: list[int] = field(default_factory=list)  # Found equal, and not yet announced.
    differs: bool = False


class RestartCheck:
    def __init__(self, store: Store, rank: int) -> None:
        self.due = sys.maxsize  # The step at which to call `sample`.
        self._store, self._rank = store, rank
        self._spans: list[_Span] = []
        self._task: Task[None] = Task(lambda: None, "never started")

    def begin(self, step: int, weights: Weights, *, resumed: bool) -> None:
        """Call it when the weights are those of a checkpoint."""
        if self._rank:
            return
        self._conclude()
        self._sampler = Sampler(evenly(weights.parameters, _MOST_TENSORS), spread=True)
        # The checkpoint before stays in the record, since the new one is not committed yet.
        before = self._spans[-1:]
        resumed = resumed or any(span.resumed and span.step == step for span in before)
        start, devices = self._take()
        self._spans = [*before, _Span(step, start, resumed)]
        self.due = step + 1 if devices else sys.maxsize

    def sample(self, step: int) -> None:
        spans, (now, devices) = self._spans, self._take()
        self.due = spans[-1].step + (1 << (step - spans[-1].step).bit_length())
        setting = current_setting(devices) | {"world_size": world_size()}
        self._submit(lambda: self._record(spans, step, now(), setting))
        if all(device.type == "cpu" for device in devices):
            self._task.wait(_WRITE_SECONDS)

    def wait(self) -> None:
        self._task.wait(_CLOSE_SECONDS)

    def close(self) -> None:
        self._conclude()
        self.wait()

    def _conclude(self) -> None:
        if self._spans and (span := self._spans[-1]).resumed:
            self._submit(lambda: _announce_equal(span))

    def _take(self) -> tuple[Callable[[], Fingerprints], set[torch.device]]:
        """Queue a sample's copy to the host. Return what waits for it, and the weights' devices."""
        sample = self._sampler.take()
        devices = {values.device for _, values in sample}
        sample = [(name, values.to("cpu", non_blocking=values.is_cuda)) for name, values in sample]
        wait_for_gpus = gpu_fence(devices)

        def finish() -> Fingerprints:
            wait_for_gpus()
            # A script is edited to get past a NaN, and must not be told that it then differs.
            return {} if any(values.isnan().any() for _, values in sample) else fingerprints(sample)

        return finish, devices

    def _submit(self, job: Callable[[], None]) -> None:
        """Run jobs in turn. Nobody asks for their result, so no failure reaches the script."""

        def run(previous: Task[None] = self._task) -> None:
            previous.join()
            job()

        self._task = Task(run, "restart check").start()

    def _record(
        self, spans: list[_Span], step: int, now: Fingerprints, setting: dict[str, Any]
    ) -> None:
        span = spans[-1]
        if span.record is None:
            span.record = {"step": span.step, "start": span.start(), "setting": setting}
            span.record["steps"] = self._earlier_steps(span.record) if span.resumed else {}
        steps = span.record["steps"]
        if span.differs or not (now or str(step) in steps):
            return
        if (earlier := steps.get(str(step))) == now:
            span.redone.append(step)
            if step == max(map(int, steps)):
                _announce_equal(span)
            return
        if earlier is None:
            steps[str(step)] = now
        else:
            # Neither attempt is a reference from here on: the next would repeat this one's fault.
            span.differs, span.redone, span.record["steps"] = True, [], {}
            logger.warning(
                "Step %d differs from the same step before the restart, in %s. Unless you have "
                "edited the script or its data, something that changes is missing from `state`, "
                "or an operation is not deterministic. The job goes on. To find the cause, run: "
                "tk-ckpt drill -- python train.py --out {dir}",
                step,
                listing(repr(name) for name in earlier if earlier[name] != now.get(name)),
            )
        record = {"version": _VERSION, "checkpoints": [s.record for s in spans if s.record]}
        self._store.write_fingerprints(json.dumps(record).encode())

    def _earlier_steps(self, own: dict[str, Any]) -> dict[str, Fingerprints]:
        """Return what an earlier attempt recorded after the same weights, in the same setting."""
        with contextlib.suppress(Exception):  # The file may be missing, or hold anything.
            record = json.loads(self._store.read_fingerprints() or "")
            for saved in reversed(record["checkpoints"] if record["version"] == _VERSION else []):
                if saved["step"] != own["step"]:
                    continue
                if changed := changes(saved["setting"], own["setting"]):
                    announce(f"This restart is not checked: {'; '.join(changed)}.", always=True)
                elif saved["start"] == own["start"]:
                    return {str(int(step)): dict(sums) for step, sums in saved["steps"].items()}
                break
        return {}


def _announce_equal(span: _Span) -> None:
    if steps := span.redone:
        span.redone = []
        which = f"steps {listing(steps, 30)} have" if steps[1:] else f"step {steps[0]} has"
        announce(f"Checked the restart: {which} the same bits as before it.", always=True)
