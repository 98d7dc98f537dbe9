"""Pinning mapped memory for asynchronous copies. torch's pinned allocator rounds sizes up."""

import contextlib
import mmap

import numpy as np
import torch

from . import logger

_PORTABLE = 1  # Pinned for all of the process's GPUs.


def address_of(mapping: mmap.mmap) -> int:
    return np.frombuffer(mapping, np.uint8).ctypes.data


def pin(mapping: mmap.mmap, device: torch.device, what: str) -> bool:
    """Tell whether CUDA has pinned the mapping. If not, copies are right but slower."""
    with torch.cuda.device(device):
        cuda = torch.cuda.cudart()
        error = int(cuda.cudaHostRegister(address_of(mapping), len(mapping), _PORTABLE))
        if error:
            logger.warning("CUDA cannot pin %s (error %d), so copies are slower.", what, error)
            # CUDA reports the error again at the next kernel, which must not be the model's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
    return not error


def unpin(mapping: mmap.mmap, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address_of(mapping))
