"""Process groups and their key-value stores. It imports no torch, which takes seconds."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from . import PACKAGE
from .waiting import in_thread

T = TypeVar("T")

# tk_dist.init sets this key in the store, which it has made anew for this attempt.
FRESH_STORE = "tk/fresh"
_STORE_SECONDS = 3.0
# In this order, because torchrun and mpirun inside a Slurm job leave Slurm's variables set.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def distributed() -> Any:
    """Return `torch.distributed` if it has a process group, and else None."""
    module = sys.modules.get("torch.distributed")
    # The module lacks the function while it is being imported, and in builds without it.
    return module if getattr(module, "is_initialized", bool)() else None


def rank_and_size() -> tuple[int, int]:
    """Return the process group's rank and world size, else the launcher's, else 0 and 1."""
    if dist := distributed():
        return dist.get_rank(), dist.get_world_size()
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def check_group(group: object) -> None:
    """Refuse a `group=` that is neither None nor a process group with this rank in it."""
    dist = distributed()
    if group is None or (dist and isinstance(group, dist.ProcessGroup)):
        return
    if dist and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in group=. Pass each rank its own group.")
    raise TypeError(
        f"group= is a {type(group).__name__}, but it must be a process group, such as "
        'mesh["dp"].get_group().'
    )


def place_in(group: Any) -> tuple[int, int] | None:
    """Check a `group=`, and return this rank's place in it and its size. None for all ranks."""
    check_group(group)
    if group is None or group.size() == distributed().get_world_size():
        return None
    return group.rank(), group.size()


def default_store() -> Any:
    """Return the store through which the ranks of the default group met."""
    return distributed().distributed_c10d._get_default_store()


def attempt_store(name: str, group: Any = None) -> Any:
    """Return a part of the store for one purpose of one group, without earlier attempts' keys.

    torchrun keeps its store when it restarts the ranks. Under torch's own process group, attempts
    are told apart by the restart count, on which nodes may disagree. What must be right then too
    holds a `RollCall`.
    """
    store, scope = default_store(), group.group_name if group else "world"
    count = "" if store.check([FRESH_STORE]) else os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return distributed().PrefixStore(f"{PACKAGE}/{count}/{scope}/{name}", store)


def ask_store(question: Callable[[], T]) -> T | None:
    """Return None if the store is gone or slow to answer: its host may be the frozen rank."""
    with contextlib.suppress(RuntimeError, OSError):
        return in_thread(question).result(_STORE_SECONDS)
    return None
