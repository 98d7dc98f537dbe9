"""torch's switches for repeatable kernels."""

import os
import warnings
from typing import Literal

import torch
import torch.distributed as dist

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_REPEATABLE_WORKSPACES = (":4096:8", ":16:8")

# cuDNN autotuning and the cuBLAS workspace as they were before determinism was turned on.
_before: tuple[bool, str | None] | None = None


def set_deterministic(mode: bool | Literal["warn"]) -> None:
    """Make torch choose kernels that give the same bits on every run.

    Call it before the first matrix product on a GPU, since cuBLAS reads its setting only once.
    Start the process group with `tk_dist.init`, or after this call: NCCL is set up only once too.

    Args:
        mode: `True` turns on deterministic algorithms and deterministic cuDNN, turns off cuDNN
            autotuning, and sets `CUBLAS_WORKSPACE_CONFIG` unless it has a repeatable value.
            An operation with no deterministic kernel then raises; with `"warn"` it only warns.
            `False` turns determinism off and puts autotuning and the variable back.
    """
    global _before
    if mode not in (True, False, "warn"):
        raise ValueError(f'The deterministic mode must be True, False or "warn", not {mode!r}.')
    cudnn = torch.backends.cudnn
    torch.use_deterministic_algorithms(bool(mode), warn_only=mode == "warn")
    cudnn.deterministic = bool(mode)
    if mode:
        _before = _before or (cudnn.benchmark, os.environ.get(_WORKSPACE))
        cudnn.benchmark = False
        if os.environ.get(_WORKSPACE) not in _REPEATABLE_WORKSPACES:
            os.environ[_WORKSPACE] = _REPEATABLE_WORKSPACES[0]
        if _nccl_may_use_nvls() and dist.get_rank() == 0:
            warnings.warn(
                "The NCCL process group was started before deterministic mode, with NCCL_ALGO "
                "unset, so it may sum with NVLS, whose bits can differ from call to call. Start "
                "the group with tk_dist.init(), or export NCCL_ALGO=^NVLS.",
                stacklevel=1,  # One place, so that Python shows it once.
            )
    elif _before:
        (cudnn.benchmark, workspace), _before = _before, None
        if workspace is None:
            os.environ.pop(_WORKSPACE, None)
        else:
            os.environ[_WORKSPACE] = workspace


def _nccl_may_use_nvls() -> bool:
    """Return whether a process group exists that missed torch's guard against NVLS sums."""
    return (
        dist.is_available()
        and dist.is_initialized()
        and "nccl" in dist.get_backend_config()
        and dist.get_world_size() > 2  # Two numbers have one sum in any order.
        and "NCCL_ALGO" not in os.environ
        and os.environ.get("NCCL_NVLS_ENABLE") != "0"
        and torch.cuda.get_device_capability()[0] >= 9  # NVLS came with Hopper.
    )
