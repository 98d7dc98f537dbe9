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
_MULTIPLIERS = mix(0, np.arange(3 * _WORDS)) | np.uint64(1)
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]


class Streams:
    """`follow` runs for every sample, so each view that it needs is made here, once."""

    def __init__(self) -> None:
        self._products = np.empty_like(_MULTIPLIERS)
        high_halves = self._products.view(np.uint32)[sys.byteorder == "little" :: 2]
        self._for_python, self._for_numpy, self._for_torch = high_halves.reshape(3, _WORDS)

        python = _python_memory()
        self._python = None if python is None else (python[:1].data, python[1:])
        self._twister = np.random.MT19937(0)
        self._numpy = _view(self._twister.ctypes.state_address)
        self._numpy_words, self._numpy_position = self._numpy[:_WORDS], self._numpy[_WORDS:].data
        # torch's state is the seed, two counters, and then each word in 8 bytes.
        self._torch_state = torch.Generator().manual_seed(0).get_state()
        fields = self._torch_state.numpy().view(np.uint64)
        self._key, self._torch_words = fields[0, ...], fields[3 : 3 + _WORDS]

    def follow(self, key: int) -> None:
        self._key[()] = key
        np.multiply(_MULTIPLIERS, self._key, self._products)
        if self._python is None:
            random.setstate((3, (*self._for_python.tolist(), _WORDS), None))
        else:
            position, words = self._python
            position[0], words[...], _PYTHON.gauss_next = _WORDS, self._for_python, None
        self._numpy_position[0], self._numpy_words[...] = _WORDS, self._for_numpy
        np.random.set_bit_generator(self._twister)  # Also drops a cached Gaussian.
        self._torch_words[...] = self._for_torch
        torch.default_generator.set_state(self._torch_state)

    def fingerprint(self) -> object:
        """Return a value that changes when anything draws."""
        return random.getstate(), self._numpy.tobytes(), torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """Run a block that starts with `follow` on one torch thread, then put everything back."""
    wait_for_caller()
    python, twister = random.getstate(), np.random.get_bit_generator()
    numpy = _numpy_state_beyond(twister)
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
        if numpy is not None:
            np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _numpy_state_beyond(twister: np.random.BitGenerator) -> Any:
    """Return NumPy's state, or `None` if putting `twister` back restores all of it.

    A cached Gaussian is kept outside the bit generator. `get_state` takes 60 us to tell of one, so
    draw a Gaussian, see whether that took any bits, and undo it.
    """
    if type(twister) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    memory = _view(twister.ctypes.state_address)
    before = memory.copy()
    gaussian = np.random.standard_normal()
    if memory[_WORDS] == before[_WORDS]:
        return "MT19937", before[:_WORDS].tolist(), int(before[_WORDS]), 1, gaussian
    memory[:] = before
    return None


def _view(address: int) -> NDArray[np.uint32]:
    return np.frombuffer((ctypes.c_uint32 * (_WORDS + 1)).from_address(address), np.uint32)


def _python_memory() -> NDArray[np.uint32] | None:
    """Return the position and words inside Python's generator, if they are where CPython has them.

    Writing there is many times faster than `random.setstate`, which needs 625 Python integers.
    """
    header = object.__basicsize__
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < header + 4 * 625:
        return None
    probe = random.Random(0)
    *words, position = probe.getstate()[1]
    if _view(id(probe) + header).tolist() != [position, *words]:
        return None
    return _view(id(_PYTHON) + header)
