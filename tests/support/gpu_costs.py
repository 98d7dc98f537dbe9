"""Count what costs time on a GPU. On real GPUs, only what torch itself can count."""

import contextlib
import warnings

import torch

from simulated_gpus import ACTIVE, library


@contextlib.contextmanager
def no_host_sync():
    """Fail if this thread waits for the default stream. A wait for a side stream is allowed.

    torch's debug mode sees `.item()` and blocking copies. The simulator also sees waits for
    events and for the whole device.
    """
    before = library().simulator_host_syncs() if ACTIVE else 0
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits = library().simulator_host_syncs() - before if ACTIVE else 0
    assert not waits, f"the host synchronized with the GPU {waits} times"


def contexts():
    """Return the GPUs on which this process has a CUDA context."""
    return [i for i in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(i)]


def pinned_bytes():
    """Return the page-locked host memory. On real GPUs it lacks what tk registers itself."""
    if ACTIVE:
        return library().simulator_pinned_bytes()
    return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
