"""The two things that need other ranks: gathering values, and joining a DTensor."""

import itertools
import json
import weakref
from collections.abc import Iterator
from typing import Any

from tk_log._common.attendance import Attendance, name_ranks
from tk_log._common.groups import attempt_store, distributed
from tk_log._common.waiting import Wait
from tk_log._torch import collective_device

_SLOW_SECONDS = 5.0  # A rank that has waited this long tells the others that it is there.
_ALONE_SECONDS = 30.0  # How long rank 0 waits for a second rank to log a DTensor.
_LATE_SECONDS = 1800.0  # How long the others wait; torch's default for a collective.

# By process group: a count of its collectives, and the DTensors that all its ranks are seen to log.
_counters = weakref.WeakKeyDictionary[object, Iterator[int]]()
_checked = weakref.WeakKeyDictionary[object, set[str]]()


def gather(value: Any, caller: str, group: Any = None) -> list[Any]:
    """Return each rank's JSON `value`. Unlike `all_gather_object`, it logs a long wait."""
    import torch

    dist = distributed()
    group = group or dist.group.WORLD
    data, device = bytearray(json.dumps(value).encode()), collective_device(group)
    with torch.inference_mode(False):  # gloo's threads cannot fill inference tensors.
        longest = torch.tensor([len(data)], device=device)
        _wait_for(dist.all_reduce(longest, dist.ReduceOp.MAX, group, async_op=True), group, caller)
        mine = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8).to(device)
        parts = torch.empty((group.size(), len(mine)), dtype=torch.uint8, device=device)
        _wait_for(dist.all_gather(list(parts), mine, group, async_op=True), group, caller)
        return [json.loads(part.tobytes()) for part in parts.cpu().numpy()]


def _wait_for(work: Any, group: Any, caller: str) -> None:
    number = next(_counters.setdefault(group, itertools.count()))
    if not Wait().until(work.is_completed, _SLOW_SECONDS):
        ranks = distributed().get_process_group_ranks(group)
        wait = _WaitForRanks(f"call {caller}, which all ranks must call", str(number), ranks, group)
        wait.until(work.is_completed)  # The process group's timeout ends this.
    work.wait()


def whole(key: str, array: Any, caller: str) -> Any:
    """Return the array itself or, for a DTensor such as a norm under FSDP2, all of its value.

    Call this before any other operation: even `detach` starts a collective for a partial norm.
    """
    if not hasattr(array, "full_tensor"):
        return array
    if (dist := distributed()) and not all(each.is_replicate() for each in array.placements):
        # A rank that starts the collective alone hangs the job, or pairs with another collective.
        checked = _checked.setdefault(dist.group.WORLD, set())
        if (name := f"{caller}/{key!a}") not in checked:
            _require_all(name, array.device_mesh.mesh.flatten().tolist(), f"{key!r} to {caller}")
            checked.add(name)
    with Wait(lambda: f"the other ranks to give the DTensor {key!r} to {caller}").watched():
        return array.full_tensor()


def _require_all(name: str, ranks: list[int], what: str) -> None:
    task = (
        f"give {what}. It is a DTensor, of which each rank holds a part. Make the call on all "
        "ranks, or call .full_tensor() on all ranks and log its result"
    )
    wait = _WaitForRanks(task, f"{name}/{ranks[0]}", ranks)
    absent = wait.attendance.absent
    if wait.until(lambda: absent() == [], _ALONE_SECONDS):
        return
    # Rank 0 on its own is the usual `if rank == 0:`. Otherwise some rank is just late.
    is_alone = absent() == [rank for rank in ranks if rank]
    if is_alone or not wait.until(lambda: absent() == [], _LATE_SECONDS):
        message = f"Waited {wait.seconds:.0f} s for {wait.what()}."
        wait.attendance.leave()
        raise TimeoutError(message)


class _WaitForRanks(Wait):
    """A wait whose notices name the ranks that have not come. One rank gives each notice."""

    def __init__(self, task: str, name: str, ranks: list[int], group: Any = None) -> None:
        super().__init__(lambda: self.what() if self.attendance.is_my_turn() else None)
        self._task, rank = task, distributed().get_rank()
        self.attendance = Attendance(lambda: attempt_store(name, group), ranks, rank)
        self.attendance.enter()

    def what(self) -> str:
        absent = self.attendance.absent()
        return f"{name_ranks(absent) if absent else 'the other ranks'} to {self._task}"
