"""Which device a rank uses."""

import os
from collections.abc import Sequence

import torch


def claim_device(local_rank: int) -> torch.device:
    """Return this rank's device, and make it the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A task with a GPU bound to it sees only that one, as number 0, whatever its local rank.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def gpu_identity(device: torch.device) -> str:
    """Return a text that two ranks of a node have in common only if they use the same GPU."""
    # The slices of a partitioned GPU can have one UUID, but not one CUDA_VISIBLE_DEVICES.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{torch.cuda.get_device_properties(device).uuid} {visible} {device}"


def check_one_rank_per_gpu(nodes: Sequence[str], gpus: Sequence[str]) -> None:
    """Raise on all ranks what NCCL would report as "invalid usage"."""
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") != "0":
        return
    owners: dict[tuple[str, str], int] = {}
    for rank, (node, gpu) in enumerate(zip(nodes, gpus, strict=True)):
        if (owner := owners.setdefault((node, gpu), rank)) != rank:
            raise ValueError(
                f"Ranks {owner} and {rank} would share {gpu.split()[-1]} on {node}, which NCCL "
                f"does not allow. That node runs {nodes.count(node)} ranks. Give it as many GPUs "
                "(Slurm: --gpus-per-node), and give each rank its own LOCAL_RANK or leave that "
                "unset. To share a GPU on purpose, pass backend='gloo'."
            )


def gpu_architecture(device: torch.device | str | int | None = None) -> int:
    """Return a GPU's compute capability as one number: 90 for 9.0, and 0 without a GPU.

    `device` defaults to the current GPU.

    Examples:
        >>> gpu_architecture("cpu")
        0
    """
    if not torch.cuda.is_available():
        return 0
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
