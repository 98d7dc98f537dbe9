"""Starting the process group."""

import dataclasses
import math
import sys
import weakref
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist

from tk_dist._group import barrier, has_group
from tk_dist._launch.closing import close_at_exit
from tk_dist._launch.devices import claim_device
from tk_dist._launch.launchers import Launch, Launcher, find_launch, logger, warn_of_idle_tasks
from tk_dist._launch.rendezvous import meet

_MEETING_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class World:
    """This process's place in the job, as `init` found it."""

    rank: int
    """From 0 to `size - 1`."""
    size: int
    """The number of ranks."""
    local_rank: int
    """The rank among those on this node."""
    device: torch.device
    """Where this rank's model belongs."""
    launcher: Launcher
    """`"python"`, `"torchrun"`, `"srun"` or `"mpirun"`."""

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0


_worlds: weakref.WeakKeyDictionary[object, World] = weakref.WeakKeyDictionary()  # By group.
_alone: World | None = None


def init(
    *,
    backend: str | None = None,
    init_method: str | None = None,
    timeout: float | timedelta | None = None,
) -> World:
    """Find the launcher, pick the device and start the process group. Call this on every rank.

    Works under `python`, `torchrun`, `srun` and `mpirun`; under plain `python` it starts no group.
    The GPU becomes the current device, and the group is closed at exit. A second call returns the
    same `World`. A group that exists already is adopted, and left for its maker to close.

    Args:
        backend: By default `"nccl"` with GPUs, else `"gloo"`.
        init_method: `"tcp://host:port"` or `"file:///shared/path"`, if the ranks are to meet there.
            With no launcher, add `?rank=0&world_size=2`.
        timeout: Seconds to wait for the other ranks, here and in each collective. By default 10
            minutes here, and torch's own limit in collectives.

    Raises:
        ValueError: A launcher's variable is missing or malformed. The message names it.
        TimeoutError: A rank did not come. The message names the address and the world size.

    Examples:
        >>> world = init()
        >>> world.rank, world.size, world.launcher
        (0, 1, 'python')
    """
    global _alone
    limit = _as_timedelta(timeout)
    if has_group():
        return _worlds.get(dist.group.WORLD) or _adopt()
    url = None if init_method == "env://" else init_method
    launch = find_launch()
    if url is not None:
        launch = _with_url(launch, url)
    if launch.launcher == "python" and launch.size == 1:
        if _alone is None:
            warn_of_idle_tasks()
            _alone = _announce(launch, claim_device(0), "no process group")
        return _alone
    world = start(launch, backend, url, limit)
    close_at_exit()
    return world


def start(launch: Launch, backend: str | None, url: str | None, timeout: timedelta | None) -> World:
    device = claim_device(launch.local_rank)
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if backend == "nccl" and device.type != "cuda":
        raise ValueError("backend='nccl' needs a GPU, but torch sees none. Leave backend out.")
    store, address = meet(launch, url, timeout or _MEETING_TIMEOUT)
    dist.init_process_group(
        backend, store=store, rank=launch.rank, world_size=launch.size, timeout=timeout
    )
    # NCCL connects on first use. Also, the store's host must not leave while others still need it.
    barrier()
    world = _worlds[dist.group.WORLD] = _announce(launch, device, f"{backend}, met at {address}")
    return world


def _adopt() -> World:
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        launch = find_launch()
    except ValueError:  # The group's maker did not need the variables.
        launch = Launch("python")
    if (launch.rank, launch.size) != (rank, size):
        launch = Launch("python", rank, size, rank)
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    device = claim_device(chosen or launch.local_rank)
    world = _announce(launch, device, f"adopted a {dist.get_backend()} group")
    _worlds[dist.group.WORLD] = world
    return world


def _announce(launch: Launch, device: torch.device, group: str) -> World:
    line = (
        f"{launch.launcher}: rank {launch.rank} of {launch.size}, local rank {launch.local_rank}, "
        f"device {device}, {torch.get_num_threads()} CPU threads, {group}"
    )
    logger.info(line)
    # `init` comes before a script sets up logging, and a job's log must not lack this line.
    if launch.rank == 0 and launch.launcher != "python" and not logger.hasHandlers():
        print(line, file=sys.stderr)
    return World(launch.rank, launch.size, launch.local_rank, device, launch.launcher)


def _as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(
            f"timeout={timeout!r} must be a positive number of seconds or a timedelta."
        )
    return timedelta(seconds=seconds)


def _with_url(launch: Launch, url: str) -> Launch:
    """Check `url`, and let a rank and a world size in it override the launcher's."""
    try:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        rank, size = int(query.get("rank", launch.rank)), int(query.get("world_size", launch.size))
        place = {"tcp": parts.hostname and parts.port, "file": parts.path}.get(parts.scheme)
    except ValueError:
        place = None
    if not place or not 0 <= rank < size:
        raise ValueError(
            f"init_method={url!r} must be 'env://', 'tcp://host:port' or 'file:///shared/path'. "
            "The last two may end in '?rank=0&world_size=2'."
        )
    local_rank = rank if launch.launcher == "python" else launch.local_rank
    return dataclasses.replace(launch, rank=rank, size=size, local_rank=local_rank)
