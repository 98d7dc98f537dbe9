"""One PyTorch script under python, torchrun, Slurm and MPI, with repeatable sums."""

from tk_dist._accumulate.loop import accumulate
from tk_dist._collectives import all_gather, broadcast, main_first
from tk_dist._group import barrier, get_rank, get_world_size
from tk_dist._launch.devices import gpu_architecture
from tk_dist._parallel import parallelize, unwrap
from tk_dist._reduce import all_reduce
from tk_dist._spawn import spawn
from tk_dist._sums.gradients import average_gradients
from tk_dist._world import World, init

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
