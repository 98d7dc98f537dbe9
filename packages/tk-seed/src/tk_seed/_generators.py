"""Access to each generator, and what a 64-bit seed means to it. Saved runs depend on that."""

import ctypes
import hashlib
from typing import Any

import numpy as np
import torch

STOCK_LIMIT = 2**32

# In the state of torch's CPU generator, each of the twister's 624 words takes 8 bytes.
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
    """Return something for `numpy.random.set_state`, several times faster than `get_state` does.

    Until that is set, NumPy's global generator is in no defined state.
    """
    twister = numpy_bit_generator()
    if type(twister) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = (ctypes.c_uint32 * 625).from_address(twister.ctypes.state_address)
    *words, position = np.frombuffer(bytes(memory), np.uint32).tolist()
    gaussian = np.random.standard_normal()
    if memory[624] == position:  # It took no bits, so it had been cached.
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
    # A forked loader worker cannot use its parent's accelerator.
    usable = module is not torch.cpu and not module._is_in_bad_fork() and module.is_available()
    return module if usable else None


def accelerator_type() -> str | None:
    module = accelerator()
    return module.__name__.rpartition(".")[2] if module else None
