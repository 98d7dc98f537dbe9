"""Seeding the global generators: for the run, for a block, and in a loader worker."""

import contextlib
import operator
import os
import random
import secrets
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist

from tk_seed._common import announce
from tk_seed._common.groups import check_group, default_store, distributed, rank_and_size
from tk_seed._common.random_state import accelerator
from tk_seed._common.seeds import STOCK_LIMIT, derive_seed, seed_torch_cpu
from tk_seed._deterministic import set_deterministic

# How many fresh seeds this process has taken from each process group's store.
_fresh_seeds: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

# Whether each rank of all has been given its own stream, by `per_rank` without `group`.
without_group = False


def seed_everything(
    seed: int | None = None,
    *,
    deterministic: bool | Literal["warn"] | None = None,
    benchmark: bool | None = None,
    per_rank: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> int:
    """Seed Python, NumPy, torch and every accelerator; log the seed and return it.

    Also sets `PYTHONHASHSEED`, which only interpreters that start later can read.
    An option that is `None` leaves torch's setting as it is.

    Args:
        seed: Below 2**32, the streams are those of `random.seed`, `numpy.random.seed` and
            `torch.manual_seed`. Each larger seed, below 2**64, has streams of its own. `None` or a
            negative seed draws a fresh one, the same on all ranks; **all ranks must then call**.
        deterministic: The mode for `set_deterministic`.
        benchmark: Turns cuDNN autotuning on or off.
        per_rank: Give each rank but rank 0 an unrelated stream, so that dropout differs between
            ranks. Until the process group starts, the launcher's rank counts. All ranks
            return the same seed.
        group: With `per_rank`, the ranks that hold different data, such as
            `mesh["dp"].get_group()`. Tensor- and pipeline-parallel peers then share a stream.

    Examples:
        >>> seed_everything(7)
        7
        >>> random.random() == random.Random(7).random()
        True
    """
    global without_group
    try:
        seed = -1 if seed is None else operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer or None, not {seed!r}.") from None
    if seed >= 2**64:
        raise ValueError(f"seed={seed} is not below 2**64; shorten it with derive_seed(seed).")
    check_group(group)

    if deterministic is not None:
        set_deterministic(deterministic)
    if benchmark is not None:
        torch.backends.cudnn.benchmark = bool(benchmark)
    rank, size = rank_and_size()
    if deterministic and benchmark and rank == 0:
        warnings.warn(
            "benchmark=True lets cuDNN pick other kernels on each run, which defeats "
            f"deterministic={deterministic!r}; leave benchmark out.",
            stacklevel=2,
        )

    if is_fresh := seed < 0:
        seed = secrets.randbelow(STOCK_LIMIT)
        if distributed():
            seed = _first_proposal(seed)
        elif size > 1 and rank == 0:
            warnings.warn(
                f"The job has {size} ranks but no process group yet, so each draws a seed of its "
                "own. To share one, start the group before seed_everything.",
                stacklevel=2,
            )

    without_group = per_rank and group is None
    place = rank if group is None else group.rank()
    own = derive_seed(seed, "rank", place) if per_rank and place else seed
    torch.manual_seed(own)  # It seeds every kind of accelerator, without starting one.
    _seed_host(own)
    os.environ["PYTHONHASHSEED"] = str(seed % STOCK_LIMIT)
    # Only the log can tell a fresh seed, which a restart may need.
    streams = ", with a stream for each rank" if per_rank else ""
    announce(f"Seed {seed}{streams}", always=is_fresh and rank == 0)
    return seed


@contextlib.contextmanager
def seeded(seed: int, *keys: int | str) -> Iterator[None]:
    """Seed all global generators inside the block, and restore their states afterwards.

    The streams inside are those of `seed_everything(derive_seed(seed, *keys))`, on every rank
    alike. Blocks may nest. The generators belong to the process, so other threads are affected.

    Examples:
        >>> with seeded(0, "validation noise"):
        ...     first = torch.rand(3)
        >>> with seeded(0, "validation noise"):
        ...     torch.equal(first, torch.rand(3))
        True
    """
    key = derive_seed(seed, *keys)
    module = accelerator()
    devices = list(map(module.get_rng_state, range(module.device_count()))) if module else []
    python, numpy, cpu = random.getstate(), np.random.get_state(False), torch.get_rng_state()
    try:
        _seed_host(key)
        if module:
            # Not torch.manual_seed, which formats a traceback for each backend that is not in use.
            getattr(module, "manual_seed_all", module.manual_seed)(key)
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for index, state in enumerate(devices):
            module.set_rng_state(state, index)


def seed_worker(worker_id: int) -> None:
    """Seed Python and NumPy in a worker of a stock `DataLoader`; pass it as `worker_init_fn`.

    The streams follow the seed that `DataLoader` gave torch in that worker, so they differ by
    worker and epoch and repeat on a rerun. They change with the number of workers.
    """
    seed = derive_seed(torch.initial_seed(), "worker", worker_id)
    random.seed(seed)
    np.random.seed(_numpy_seed(seed))


def _first_proposal(seed: int) -> int:
    """Return the seed of the first rank that came here.

    A broadcast would wait for rank 0, and under NCCL would open a context on GPU 0 in every rank
    that has not called `set_device` yet.
    """
    number = _fresh_seeds[dist.group.WORLD] = _fresh_seeds.get(dist.group.WORLD, 0) + 1
    return int(default_store().compare_set(f"tk/seed/{number}", "", str(seed)))


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(_numpy_seed(seed))
    seed_torch_cpu(torch.default_generator, seed)


def _numpy_seed(seed: int) -> int | list[int]:
    """Return what to pass to `numpy.random.seed`."""
    if seed < STOCK_LIMIT:
        return seed
    # Without the third word, NumPy's stream would be that of Python's `random.seed(seed)`.
    return [seed % STOCK_LIMIT, seed // STOCK_LIMIT, 1]
