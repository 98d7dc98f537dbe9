"""Which rank this process is, also before the process group exists."""

import os
import sys
from types import ModuleType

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
