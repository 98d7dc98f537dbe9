"""torch's switches for repeatable kernels."""

import os
from typing import Literal

import torch

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_REPEATABLE_WORKSPACES = (":4096:8", ":16:8")

# cuDNN autotuning and the cuBLAS workspace as they were before determinism was turned on.
_before: tuple[bool, str | None] | None = None


def set_deterministic(mode: bool | Literal["warn"]) -> None:
    """Make torch choose kernels that give the same bits on every run.

    Call it before the first matrix product on a GPU, since cuBLAS reads its setting only once.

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
    elif _before:
        (cudnn.benchmark, workspace), _before = _before, None
        if workspace is None:
            os.environ.pop(_WORKSPACE, None)
        else:
            os.environ[_WORKSPACE] = workspace
