"""The two things that need other ranks: gathering values, and joining a DTensor."""

import contextlib
import functools
import itertools
import json
import os
import threading
import time
import weakref
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tk_log import _torch
from tk_log._base.ranks import distributed, rank_and_size
from tk_log._base.waiting import Wait, blocking

_SLOW_SECONDS = 5.0  # A rank that has waited this long tells the others that it is there.
_ALONE_SECONDS = 30.0  # How long rank 0 waits for a second rank to log a DTensor.
_LATE_SECONDS = 1800.0  # How long the others wait; torch's default for a collective.


class _Calls:
    """What has been asked of one process group. All ranks count alike."""

    def __init__(self) -> None:
        self.gathers = itertools.count()
        self.dtensors: set[str] = set()


_calls = weakref.WeakKeyDictionary[object, _Calls]()


def _calls_of(dist: ModuleType, group: Any = None) -> _Calls:
    group = group or dist.group.WORLD
    return _calls.get(group) or _calls.setdefault(group, _Calls())


class _Meeting:
    """Records in the group's store which ranks have reached one call."""

    def __init__(self, name: str, ranks: Iterable[int]) -> None:
        # torchrun keeps its store when it restarts the ranks.
        prefix = f"tk-log/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._keys = {rank: f"{prefix}/{rank}" for rank in ranks}
        self._store = _torch.default_store()

    def arrive(self) -> None:
        if key := self._keys.get(rank_and_size()[0]):
            self._store.set(key, "")

    def is_complete(self) -> bool:
        return bool(self._store.check(list(self._keys.values())))

    def absent(self) -> list[int] | None:
        """Return the ranks that have not come, or None if the store does not answer."""
        found: list[list[int]] = []

        def ask() -> None:
            with contextlib.suppress(RuntimeError):
                found.append([r for r, key in self._keys.items() if not self._store.check([key])])

        # In a thread, since the store may be served by the very rank that is frozen.
        thread = threading.Thread(target=ask, name="tk-log-ranks", daemon=True)
        thread.start()
        thread.join(10)
        return found[0] if found else None

    def describe(self, what: str, always: bool = False) -> str | None:
        """Name the absent ranks. Only the first rank that is present does, unless `always`."""
        absent = self.absent()
        first = next((rank for rank in self._keys if rank not in (absent or ())), None)
        if absent and first != rank_and_size()[0] and not always:
            return None
        if not absent:
            return f"the other ranks to {what}"
        more = f" and {len(absent) - 20} more" if len(absent) > 20 else ""
        return f"rank{'s' * (len(absent) > 1)} {str(absent[:20])[1:-1]}{more} to {what}"


def gather(dist: ModuleType, value: Any, caller: str, group: Any = None) -> list[Any]:
    """Return each rank's JSON `value`. Unlike `all_gather_object`, it speaks and heeds Ctrl-C."""
    import torch

    number = next(_calls_of(dist, group).gathers)
    ranks = dist.get_process_group_ranks(group) if group else range(dist.get_world_size())
    name = f"{caller}/{group.group_name}/{number}" if group else f"{caller}/{number}"
    data, device = bytearray(json.dumps(value).encode()), _torch.collective_device(group)
    with torch.inference_mode(False):  # gloo's threads cannot fill inference tensors.
        longest = torch.tensor([len(data)], device=device)
        work = dist.all_reduce(longest, dist.ReduceOp.MAX, group, async_op=True)
        _finish(work, name, ranks, f"call {caller}, which all ranks must call.")
        mine = torch.frombuffer(data.ljust(int(longest)), dtype=torch.uint8).to(device)
        parts = torch.empty((len(ranks), len(mine)), dtype=torch.uint8, device=device)
        work = dist.all_gather(list(parts), mine, group, async_op=True)
        _finish(work, f"{name}/end", ranks, f"finish {caller}.")
        return [json.loads(part.tobytes()) for part in parts.cpu().numpy()]


def _finish(work: Any, name: str, ranks: Iterable[int], what: str) -> None:
    meeting = functools.cache(lambda: _Meeting(name, ranks))
    wait = Wait(lambda: meeting().describe(what))
    is_slow = not wait.until(work.is_completed, _SLOW_SECONDS)
    if is_slow:
        with contextlib.suppress(RuntimeError):  # The collective will report a lost rank.
            meeting().arrive()
        wait.until(work.is_completed)  # The process group's timeout ends this.
    try:
        work.wait()
    except RuntimeError as error:
        if is_slow:
            error.add_note(f"This rank was waiting for {meeting().describe(what, always=True)}")
        raise


def whole_tensor(dtensor: Any, key: str, caller: str) -> Any:
    """Return the value of a DTensor, which takes all ranks of its mesh unless it is replicated.

    Call this before any other operation: even `detach` starts a collective for a partial norm.
    """
    group = distributed()
    if group and not all(placement.is_replicate() for placement in dtensor.placements):
        # Checked once, since a rank that starts the collective alone hangs the job, or pairs
        # with another collective of the others.
        if (name := f"{caller}/{key!a}") not in (checked := _calls_of(group).dtensors):
            _meet(name, dtensor.device_mesh.mesh.flatten().tolist(), key, caller)
            checked.add(name)
        with blocking(lambda: f"the other ranks to give the DTensor {key!r} to {caller}."):
            return dtensor.full_tensor()
    return dtensor.full_tensor()


def _meet(name: str, ranks: list[int], key: str, caller: str) -> None:
    what = (
        f"give {key!r} to {caller}. It is a DTensor, of which each rank holds a part. Make the "
        "call on all ranks, or call .full_tensor() on all ranks and log its result."
    )
    meeting = _Meeting(name, ranks)
    meeting.arrive()
    start, wait = time.monotonic(), Wait(lambda: meeting.describe(what))
    if wait.until(meeting.is_complete, _ALONE_SECONDS):
        return
    # Rank 0 on its own is the usual `if rank == 0:`. Otherwise some rank is just late.
    is_alone = rank_and_size()[0] == 0 and meeting.absent() == [rank for rank in ranks if rank]
    if is_alone or not wait.until(meeting.is_complete, _LATE_SECONDS):
        waited = time.monotonic() - start
        raise TimeoutError(f"Waited {waited:.0f} s for {meeting.describe(what, always=True)}")
