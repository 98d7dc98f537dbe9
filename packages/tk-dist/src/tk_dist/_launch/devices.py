"""Which device a rank uses."""

import torch


def claim_device(local_rank: int) -> torch.device:
    """Return this rank's device, and make it the current one."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # A task with a GPU bound to it sees only that one, as number 0, whatever its local rank.
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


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
