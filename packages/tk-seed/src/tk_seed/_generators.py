"""Reading and seeding each global generator. What a seed gives must never change."""

import ctypes
import hashlib
from typing import Any

import numpy as np
import torch

from tk_seed import _torch

STOCK_LIMIT = 2**32  # NumPy's global generator and torch's CPU generator take no larger seed.

# In the state of torch's CPU generator, each of the Mersenne Twister's 624 words takes 8 bytes.
_TORCH_WORDS = slice(24, 24 + 624 * 8)


def numpy_seed(seed: int) -> int | list[int]:
    """Return what to pass to `numpy.random.seed`."""
    if seed < STOCK_LIMIT:
        return seed
    # Without the third word, NumPy's stream would be that of Python's `random.seed(seed)`.
    return [seed % STOCK_LIMIT, seed // STOCK_LIMIT, 1]


def numpy_bit_generator() -> Any:
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


def numpy_state() -> Any:
    """Return an argument for `numpy.random.set_state`, several times faster than `get_state`.

    It draws one number, so the caller must seed the generator or set its state afterwards.
    """
    twister = numpy_bit_generator()
    if type(twister) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = (ctypes.c_uint32 * 625).from_address(twister.ctypes.state_address)
    *words, position = np.frombuffer(bytes(memory), np.uint32).tolist()
    gaussian = np.random.standard_normal()
    if memory[624] == position:  # The draw used no random bits, so this Gaussian was cached.
        return "MT19937", words, position, 1, gaussian
    return "MT19937", words, position, 0, 0.0


def seed_torch_cpu(generator: torch.Generator, seed: int) -> None:
    """Seed a CPU generator with all bits of `seed`; `manual_seed` keeps the low 32."""
    generator.manual_seed(seed)
    if seed >= STOCK_LIMIT:
        words = hashlib.shake_128(seed.to_bytes(8, "little")).digest(624 * 4)
        state = generator.get_state()
        state.numpy()[_TORCH_WORDS].view(np.uint64)[:] = np.frombuffer(words, "<u4")
        generator.set_state(state)


def accelerator() -> Any:
    """Return the module of the accelerator that this process can use, such as `torch.cuda`.

    Its generators live on the host, so reading or setting one opens no context on its device.
    """
    module = torch.get_device_module()
    if module is torch.cpu or _torch.is_in_bad_fork(module):  # Such as a loader's worker.
        return None
    return module if module.is_available() else None


def accelerator_type() -> str | None:
    module = accelerator()
    return module.__name__.rpartition(".")[2] if module else None


def other_gpus_in_use() -> list[int]:
    """Return the GPUs besides the current one on which this process has a CUDA context.

    A script can train on "cuda:1", or on several GPUs, without ever calling `set_device`.
    """
    if accelerator() is not torch.cuda:
        return []
    others = set(range(torch.cuda.device_count())) - {torch.cuda.current_device()}
    return sorted(filter(_torch.has_cuda_context, others))
