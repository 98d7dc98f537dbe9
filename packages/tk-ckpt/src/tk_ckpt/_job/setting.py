"""What a run's bits depend on besides its state: recorded at a save, compared at a restore."""

import os
from typing import Any

import torch
import torch.distributed as dist

# These choose NCCL's algorithm, its rings and its chunks, and so the order in which it adds.
_NCCL_VARIABLES = (
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_COLLNET_ENABLE", "NCCL_PAT_ENABLE"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"),
    *("NCCL_BUFFSIZE", "NCCL_NTHREADS", "NCCL_CROSS_NIC"),
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE"),
)


def current_setting(devices: set[torch.device]) -> dict[str, Any]:
    """Describe this process, given the devices of its tensors."""
    names = {
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        for device in devices
    }
    return {
        "torch_version": str(torch.__version__),
        "device": ", ".join(sorted(names - {"cpu"})) or "cpu",
        "threads": torch.get_num_threads(),
        "nccl": _nccl(),
    }


def changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a phrase for each difference. NCCL counts only if both runs use it."""
    pairs = {key: (saved[key], value) for key, value in now.items() if key != "nccl"}
    if (before := saved.get("nccl")) and (after := now["nccl"]):
        for key in before | after:
            pairs[key] = before.get(key, "unset"), after.get(key, "unset")
    return [f"{key} was {old} and is {new}" for key, (old, new) in pairs.items() if old != new]


def _nccl() -> dict[str, str] | None:
    if not (dist.is_available() and dist.is_initialized() and dist.is_nccl_available()):
        return None
    if "nccl" not in dist.get_backend_config():
        return None
    variables = {name: os.environ[name] for name in _NCCL_VARIABLES if name in os.environ}
    return {"NCCL_VERSION": ".".join(map(str, torch.cuda.nccl.version())), **variables}
