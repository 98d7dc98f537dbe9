"""Starting the process group."""

import dataclasses
import json
import math
import os
import socket
import weakref
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.distributed as dist

from tk_dist._common import announce
from tk_dist._common.groups import FRESH_STORE, default_store
from tk_dist._group import barrier_in, has_group
from tk_dist._launch.closing import close_at_exit
from tk_dist._launch.devices import check_one_rank_per_gpu, claim_device, gpu_identity
from tk_dist._launch.launchers import Launch, Launcher, find_launch, variable, warn_of_idle_tasks
from tk_dist._launch.rendezvous import Rendezvous
from tk_dist._waiting.blocking import on_this_gpu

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
    deterministic: bool = True,
) -> World:
    """Find the launcher, pick the device and start the process group. Call this on every rank.

    Works under `python`, `torchrun`, `srun` and `mpirun`; under plain `python` it starts no group.
    The GPU becomes the current device, and the group is closed at exit. A second call returns the
    same `World`. If the script has started a group itself, this uses it and does not close it.

    Args:
        backend: By default `"nccl"` with GPUs, else `"gloo"`.
        init_method: `"tcp://host:port"` or `"file:///shared/path"`, if the ranks are to meet there.
            With no launcher, add `?rank=0&world_size=2`.
        timeout: Seconds to wait for the other ranks, here and in each collective. By default 10
            minutes here, and torch's own limit in collectives.
        deterministic: Set `NCCL_ALGO=^NVLS` unless the variable is set, as torch's deterministic
            mode does. NVLS sums can differ from call to call, and NCCL reads the variable when the
            group starts, which is usually before a script turns that mode on.

    Raises:
        ValueError: A launcher's variable is missing or malformed, or two NCCL ranks have one GPU.
        TimeoutError: A rank did not come. The message names the address and the world size.

    Examples:
        >>> world = init()
        >>> world.rank, world.size, world.launcher
        (0, 1, 'python')
    """
    global _alone
    limit = _as_timedelta(timeout)
    if not isinstance(deterministic, bool):
        raise ValueError(f"deterministic={deterministic!r} must be True or False.")
    if has_group():
        return _worlds.get(dist.group.WORLD) or _adopt()
    url = None if init_method == "env://" else init_method
    launch = find_launch()
    if url is not None:
        launch = _with_url(launch, url)
    if launch.launcher == "python" and launch.size == 1:
        if _alone is None:
            _configure_nccl(deterministic)  # So that checkpoints record one setting on any size.
            warn_of_idle_tasks()
            _alone = _announce(launch, claim_device(0), "no process group")
        return _alone
    world = start(launch, backend, url, limit, deterministic)
    close_at_exit()
    return world


def start(
    launch: Launch,
    backend: str | None = None,
    url: str | None = None,
    timeout: timedelta | None = None,
    deterministic: bool = True,
) -> World:
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    if backend == "nccl" and not torch.cuda.is_available():
        raise ValueError(
            "backend='nccl' needs a GPU, but torch sees none. Check CUDA_VISIBLE_DEVICES and the "
            "driver. To train on the CPU, whose bits differ from a GPU's, leave backend out."
        )
    _configure_nccl(deterministic)

    def connect() -> None:
        dist.init_process_group(
            backend,
            store=rendezvous.store,
            rank=launch.rank,
            world_size=launch.size,
            timeout=timeout,
        )
        default_store().set(FRESH_STORE, "")
        barrier_in(None)  # NCCL connects on first use, and the store's host must stay until then.

    rendezvous = Rendezvous(launch, timeout or _MEETING_TIMEOUT)
    with rendezvous.watched():
        rendezvous.meet(url)
        launch, device = _take_place(launch, backend, rendezvous)
        rendezvous.call(
            on_this_gpu(connect),
            f"all ranks came, and {backend} has not connected them. On nodes with several "
            "networks, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME",
        )
    world = _announce(launch, device, f"{backend}, met at {rendezvous.address}")
    _worlds[dist.group.WORLD] = world
    return world


def _configure_nccl(deterministic: bool) -> None:
    if deterministic:
        os.environ.setdefault("NCCL_ALGO", "^NVLS")


def _take_place(launch: Launch, backend: str, meeting: Rendezvous) -> tuple[Launch, torch.device]:
    """Compare notes with the other ranks, and settle the local rank and the device."""
    node = variable("SLURMD_NODENAME") or socket.gethostname()
    notes = meeting.exchange("place", json.dumps([node, launch.local_rank, backend]))
    nodes, local_ranks, backends = zip(*map(json.loads, notes), strict=True)
    for rank, theirs in enumerate(backends):
        if theirs != backends[0]:
            raise ValueError(
                f"Rank 0 on {nodes[0]} uses {backends[0]}, but rank {rank} on {nodes[rank]} uses "
                f"{theirs}. A rank picks gloo when torch sees no GPU: check that node's GPUs."
            )
    neighbours = [rank for rank, theirs in enumerate(nodes) if theirs == node]
    if launch.local_rank_is_guess and len({local_ranks[r] for r in neighbours}) < len(neighbours):
        launch = dataclasses.replace(launch, local_rank=neighbours.index(launch.rank))
    device = claim_device(launch.local_rank)
    if "nccl" in backend and device.type == "cuda":
        check_one_rank_per_gpu(nodes, meeting.exchange("gpu", gpu_identity(device)))
    return launch, device


def _adopt() -> World:
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        launch = find_launch()
    except ValueError:  # The script started its group without these variables.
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
    announce(line, always=launch.rank == 0 and launch.launcher != "python")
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
