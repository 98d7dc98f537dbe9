"""Points Python's, NumPy's and torch's CPU generators at the streams of a 64-bit key.

All three are Mersenne Twisters. Their own seeding is slow, and two of them keep only 32 bits of a
seed, so samples of a large dataset would share streams. Their 624 words are written directly.
"""

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._ahead import wait_for_caller
from tk_data._order import mix

_WORDS = 624
_MULTIPLIERS = mix(np.uint64(0), np.arange(3 * _WORDS)) | np.uint64(1)
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]


class Streams:
    def __init__(self) -> None:
        self._products = np.empty_like(_MULTIPLIERS)
        high_halves = self._products.view(np.uint32)[sys.byteorder == "little" :: 2]
        self._for_python, self._for_numpy, self._for_torch = high_halves.reshape(3, _WORDS)

        self._python = _python_memory()
        self._twister = np.random.MT19937(0)
        self._numpy = _view(self._twister.ctypes.state_address)  # The words, then the position.
        # torch's state is the seed, two counters, and then each word in 8 bytes.
        self._torch_state = torch.Generator().manual_seed(0).get_state()
        self._torch = self._torch_state.numpy().view(np.uint64)
        self._torch_words = self._torch[3 : 3 + _WORDS]

    def follow(self, key: np.uint64) -> None:
        np.multiply(_MULTIPLIERS, key, self._products)
        if self._python is None:
            random.setstate((3, (*self._for_python.tolist(), _WORDS), None))
        else:
            self._python[0] = _WORDS
            self._python[1:] = self._for_python
            _PYTHON.gauss_next = None
        self._numpy[:_WORDS] = self._for_numpy
        self._numpy[_WORDS] = _WORDS
        np.random.set_bit_generator(self._twister)  # Also drops a cached Gaussian.
        self._torch[0] = key
        self._torch_words[:] = self._for_torch
        torch.default_generator.set_state(self._torch_state)

    def fingerprint(self) -> object:
        """Return a value that changes when anything draws."""
        return random.getstate(), self._numpy.tobytes(), torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """Run the block with one torch thread, then put back the thread count and all generators."""
    wait_for_caller()
    python, twister = random.getstate(), np.random.get_bit_generator()
    numpy: Any = np.random.get_state(legacy=False)
    # A dataset that calls torch.manual_seed reseeds the GPUs too.
    generators = (torch.default_generator, *torch.cuda.default_generators)
    states = [generator.get_state() for generator in generators]
    threads = torch.get_num_threads()
    try:
        if threads != 1:
            torch.set_num_threads(1)
        yield
    finally:
        random.setstate(python)
        np.random.set_bit_generator(twister)
        if numpy["has_gauss"]:  # The rest of that state was out of the block's reach.
            np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _view(address: int) -> NDArray[np.uint32]:
    return np.frombuffer((ctypes.c_uint32 * (_WORDS + 1)).from_address(address), np.uint32)


def _python_memory() -> NDArray[np.uint32] | None:
    """Return the position and words inside Python's generator, if they are where CPython has them.

    Writing there takes a twentieth of the time of `random.setstate`.
    """
    header = object.__basicsize__
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < header + 4 * 625:
        return None
    probe = random.Random(0)
    *words, position = probe.getstate()[1]
    if _view(id(probe) + header).tolist() != [position, *words]:
        return None
    return _view(id(_PYTHON) + header)
