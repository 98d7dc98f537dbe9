"""Every private name of torch that this package uses. A test checks that each exists."""

from typing import Any

import torch
import torch.distributed as dist


def is_in_bad_fork(accelerator: Any) -> bool:
    """Return whether this process was forked after its parent had started the accelerator."""
    return bool(accelerator._is_in_bad_fork())


def has_cuda_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def default_store() -> Any:
    """Return the key-value store through which the default process group was started."""
    return dist.distributed_c10d._get_default_store()
