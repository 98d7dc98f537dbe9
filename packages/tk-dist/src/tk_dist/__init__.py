"""One PyTorch script under python, torchrun, Slurm and MPI, with repeatable sums."""

from ._accumulate import accumulate
from ._collectives import all_gather, broadcast, main_first
from ._devices import gpu_architecture
from ._gradients import average_gradients
from ._group import barrier, get_rank, get_world_size
from ._parallel import parallelize, unwrap
from ._reduce import all_reduce
from ._spawn import spawn
from ._world import World, init

__all__ = [
    "World",
    "accumulate",
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "get_rank",
    "get_world_size",
    "gpu_architecture",
    "init",
    "main_first",
    "parallelize",
    "spawn",
    "unwrap",
]
