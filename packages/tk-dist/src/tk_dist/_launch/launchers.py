"""What the environment says about how this process was started."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from tk_dist._common import logger

T = TypeVar("T")
Launcher = Literal["python", "torchrun", "srun", "mpirun"]
LOOPBACK = "127.0.0.1"

# Launchers' names for the local rank. MPI's come first, as mpirun can run inside a Slurm job.
_LOCAL_RANK_NAMES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "SLURM_LOCALID",
)
_HOST = r"(?:[\w.:-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


@dataclass(frozen=True)
class Launch:
    launcher: Launcher
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    host: str | None = None  # The rendezvous host, if the launcher names one.
    leader: bool | None = None  # Whether this process hosts the rendezvous. None: rank 0 does.
    job: str = ""  # An id that no other running job has, if the launcher gives one.
    local_rank_is_guess: bool = False  # If so, the ranks of a node compare theirs when they meet.


def variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _missing(name: str, because: str) -> ValueError:
    return ValueError(
        f"{because} is set, but {name} is not. Set {name} too, or unset {because} to run as one "
        "process."
    )


def _parse(name: str, parser: Callable[[str], T], because: str) -> T:
    """Read a variable that must be set `because` another one is."""
    text = variable(name)
    if text is None:
        raise _missing(name, because)
    try:
        return parser(text)
    except ValueError as error:
        raise ValueError(f"{name}={text!r} {error}.") from None


def integer(name: str, low: int, high: int | None = None, *, because: str = "") -> int:
    def parser(text: str) -> int:
        if text.isdecimal() and int(text) >= low and (high is None or int(text) <= high):
            return int(text)
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"must be a whole number {limits}")

    return _parse(name, parser, because)


def _rank_and_size(rank_name: str, size_name: str) -> tuple[int, int]:
    size = integer(size_name, 1, because=rank_name)
    rank = integer(rank_name, 0, because=size_name)
    if rank >= size:
        raise ValueError(f"{rank_name}={rank} must be less than {size_name}={size}.")
    return rank, size


def find_launch() -> Launch:
    """Return the innermost launcher: torchrun and mpirun leave Slurm's variables in place."""
    if variable("RANK") and variable("WORLD_SIZE"):
        return _torchrun()
    if variable("OMPI_COMM_WORLD_RANK") or variable("OMPI_COMM_WORLD_SIZE"):
        return _mpirun(
            "OMPI_COMM_WORLD_", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
        )
    in_step = _in_slurm_step()
    # `srun --mpi=pmi2` sets PMI_RANK too.
    if variable("MPI_LOCALRANKID") or (
        not in_step and (variable("PMI_RANK") or variable("PMI_SIZE"))
    ):
        return _mpirun("PMI_", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if in_step:
        return _srun()
    # RANK or WORLD_SIZE alone is an error only here, as batch scripts often export WORLD_SIZE.
    if variable("RANK") or variable("WORLD_SIZE"):
        return _torchrun()
    if variable("LOCAL_RANK") not in (None, "-1"):  # Some tools say "not distributed" with -1.
        raise _missing("RANK", because="LOCAL_RANK")
    if variable("SLURM_PROCID") not in (None, "0"):  # A batch script has 0.
        raise _missing("SLURM_STEP_NUM_TASKS", because="SLURM_PROCID")
    return Launch("python")


def warn_of_idle_tasks() -> None:
    """Warn if Slurm was asked for several tasks, although this process is alone."""
    for name, things in ("SLURM_NTASKS", "tasks"), ("SLURM_JOB_NUM_NODES", "nodes"):
        if variable(name) and (count := integer(name, 1)) > 1:
            logger.warning(
                f"This Slurm job has {count} {things}, but this process runs alone, as rank 0 of "
                "1. To use them all, start it with srun: `srun python ...`."
            )
            return


def _torchrun() -> Launch:
    rank, size = _rank_and_size("RANK", "WORLD_SIZE")
    if variable("LOCAL_RANK"):
        return Launch("torchrun", rank, size, integer("LOCAL_RANK", 0))
    return Launch("torchrun", rank, size, _guess_local_rank(rank, size), local_rank_is_guess=True)


def _guess_local_rank(rank: int, size: int) -> int:
    """For a script that exported RANK and WORLD_SIZE, perhaps from another launcher's variables."""
    name = next(filter(variable, _LOCAL_RANK_NAMES), None)
    # Ranks that a batch script or a single task started all inherit its SLURM_LOCALID of 0.
    tasks = variable("SLURM_STEP_NUM_TASKS")
    inherited = name == "SLURM_LOCALID" and variable(name) == "0" and tasks != str(size)
    if name is not None and not inherited:
        return integer(name, 0)
    return rank if variable("MASTER_ADDR") in ("localhost", LOOPBACK) else 0


def _mpirun(prefix: str, local_rank_name: str, local_size_name: str) -> Launch:
    rank, size = _rank_and_size(f"{prefix}RANK", f"{prefix}SIZE")
    local_rank = integer(local_rank_name, 0, because=f"{prefix}RANK")
    host = None
    if variable(local_size_name) and integer(local_size_name, 1, size) == size:
        host = LOOPBACK
    elif variable("SLURM_JOB_NODELIST"):
        host = _parse("SLURM_JOB_NODELIST", first_host, "")
    job = _identity("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    return Launch("mpirun", rank, size, local_rank, host, job=job)


def _in_slurm_step() -> bool:
    if not variable("SLURM_STEP_NUM_TASKS"):
        return False
    # The shell of `srun --pty` counts tasks that will never run the script.
    return not variable("SLURM_PTY_PORT") and not _in_batch_script()


def _in_batch_script() -> bool:
    """Return whether this runs directly in a batch script, and not in a task of srun.

    A batch script that was submitted from a step inherits that step's variables, and so looks like
    a task. But its parent, slurmstepd, has "JOB.batch" in its process title.
    """
    try:
        status = Path("/proc", variable("SLURM_TASK_PID") or "none", "stat").read_bytes()
        parent = int(status.rpartition(b")")[2].split()[1])
        title = Path(f"/proc/{parent}/cmdline").read_bytes()
    except OSError:  # A container can hide it.
        return False
    return title.startswith(b"slurmstepd") and b".batch" in title


def _srun() -> Launch:
    marker = "SLURM_STEP_NUM_TASKS"
    rank, size = _rank_and_size("SLURM_PROCID", marker)
    local_rank = integer("SLURM_LOCALID", 0, because=marker)
    host = None
    if variable("SLURM_STEP_NODELIST") or (size > 1 and not variable("MASTER_ADDR")):
        host = _parse("SLURM_STEP_NODELIST", first_host, marker)
    # Under `--distribution=arbitrary` rank 0 need not be on the first node.
    leader = integer("SLURM_NODEID", 0) == local_rank == 0 if variable("SLURM_NODEID") else None
    job = _identity("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return Launch("srun", rank, size, local_rank, host, leader, job)


def first_host(hosts: str) -> str:
    """Return the first name of one of Slurm's host lists.

    Examples:
        >>> first_host("rack[1-2]gpu[08,11-12],login7")
        'rack1gpu08'
    """
    match = re.fullmatch(rf"({_HOST})(?:,{_HOST})*", hosts)
    if not match:
        raise ValueError("is not a host list such as 'login7,gpu[08,11-12]'")
    return re.sub(r"\[(\d+).*?\]", r"\1", match[1])


def _identity(*names: str) -> str:
    return " ".join(f"{name}={variable(name)}" for name in names if variable(name))
