"""Which rank this process is."""

import os
import sys
from types import ModuleType
from typing import Any

# In this order, because torchrun and mpirun inside a Slurm job leave Slurm's variables set.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def distributed() -> ModuleType | None:
    """Return `torch.distributed` if it has a process group."""
    # Looked up, not imported: the command line would wait seconds for torch.
    module = sys.modules.get("torch.distributed")
    # The module lacks the function while it is being imported, and in builds without it.
    return module if getattr(module, "is_initialized", bool)() else None


def rank_and_size() -> tuple[int, int]:
    """Return the process group's rank and world size, else the launcher's, else 0 and 1."""
    if group := distributed():
        return group.get_rank(), group.get_world_size()
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1


def place_in(group: Any) -> list[int] | None:
    """Return this rank's place in a `group=`, and its size. None if it is the whole world."""
    dist = distributed()
    if group is None:
        return None
    if dist and isinstance(group, dist.ProcessGroup):
        return [group.rank(), group.size()] if group.size() < dist.get_world_size() else None
    if dist and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"Rank {dist.get_rank()} is not in group=. Pass each rank its own group.")
    raise TypeError(
        f"group= is a {type(group).__name__}, but it must be a process group, such as "
        'mesh["dp"].get_group().'
    )
