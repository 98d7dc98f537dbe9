"""Seeds Python's, NumPy's and torch's global CPU generators from a 64-bit key.

All three are Mersenne Twisters. Their own seeding is slow, and two of them keep only 32 bits of a
seed, so samples of a large dataset would draw the same. Their 624 words are written directly.
"""

import contextlib
import ctypes
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._base.ahead import wait_for_caller
from tk_data._order.hashing import Words, mix

_WORDS = 624
_SALTS = mix(0, np.arange(3 * _WORDS)).astype(np.uint32)
# The words for this many keys are computed together, and still fit the processor's cache.
_ROWS = 16
_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random  # Its stubs lack get_bit_generator and set_bit_generator.
GLOBAL_GENERATORS = _PYTHON, _NUMPY.rand.__self__, torch.default_generator


class TorchSeeder:
    """Seeds a CPU generator of torch with all 64 bits of a key. `manual_seed` would keep 32."""

    def __init__(self) -> None:
        # torch's state is the seed, two counters, and then each word in 8 bytes.
        self.state = torch.Generator().manual_seed(0).get_state()
        fields = self.state.numpy().view(np.uint64)
        self.key, self.words = fields.data, fields[3 : 3 + _WORDS]

    def seed(self, generator: torch.Generator, key: int) -> None:
        words = (_SALTS[2 * _WORDS :] ^ np.uint32(key % 2**32)) * np.uint32(key >> 32 | 1)
        self.key[0], self.words[...] = key, words ^ words >> np.uint32(16)
        generator.set_state(self.state)


class GlobalSeeder:
    """Seeding happens for every sample, so each view that it needs is made here, once."""

    def __init__(self) -> None:
        self._block, self._shifted = np.empty((2, _ROWS, 3 * _WORDS), np.uint32)
        self._rows = [(a.data, b.data, c) for a, b, c in self._block.reshape(_ROWS, 3, _WORDS)]
        self._python = _python_memory()
        self._twister = np.random.MT19937(0)
        self._numpy = _view(self._twister.ctypes.state_address)  # The words, then the position.
        self._torch = TorchSeeder()

    def seed(self, key: int) -> None:
        next(self.seed_each(np.array([key], np.uint64)))

    def seed_each(self, keys: Words) -> Iterator[int]:
        """Yield each key, after seeding the generators with it."""
        python, numpy = self._python, self._numpy
        torch_state, torch_key, torch_words = self._torch.state, self._torch.key, self._torch.words
        set_twister, set_torch = _NUMPY.set_bit_generator, torch.default_generator.set_state
        lows = keys.astype(np.uint32)[:, None]
        highs = (keys >> np.uint64(32)).astype(np.uint32)[:, None] | np.uint32(1)
        for number, key in enumerate(keys.tolist()):
            if not (row := number % _ROWS):
                self._fill(lows[number : number + _ROWS], highs[number : number + _ROWS])
            for_python, for_numpy, torch_words[...] = self._rows[row]
            if python is None:
                random.setstate((3, (*for_python, _WORDS), None))
            else:
                python[0], python[1:], _PYTHON.gauss_next = _WORDS, for_python, None
            numpy[:_WORDS], numpy[_WORDS] = for_numpy, _WORDS
            set_twister(self._twister)  # Also drops a cached Gaussian.
            torch_key[0] = key
            set_torch(torch_state)
            yield key

    def _fill(self, lows: NDArray[np.uint32], highs: NDArray[np.uint32]) -> None:
        words, shifted = self._block[: len(lows)], self._shifted[: len(lows)]
        np.bitwise_xor(_SALTS, lows, words)
        words *= highs
        words ^= np.right_shift(words, np.uint32(16), shifted)

    def fingerprint(self) -> object:
        """Do what the function `fingerprint` does, but faster. Call `seed` first."""
        return random.getstate(), self._numpy.tobytes(), torch.get_rng_state().numpy().tobytes()


def fingerprint() -> object:
    """Return a value that changes when anything draws from a global generator."""
    states = [
        g.get_state().numpy().tobytes() for g in (torch.default_generator, *_gpu_generators())
    ]
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), states


def _gpu_generators() -> tuple[torch.Generator, ...]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """Run a block on one torch thread, then put the global generators back. It must seed first."""
    wait_for_caller()
    python, twister = random.getstate(), _NUMPY.get_bit_generator()
    numpy = _numpy_state_beyond(twister)
    # A dataset that calls torch.manual_seed reseeds the GPUs too.
    gpus = _gpu_generators()
    cpu, *states = (generator.get_state() for generator in (torch.default_generator, *gpus))
    threads = torch.get_num_threads()
    try:
        if threads != 1:
            torch.set_num_threads(1)
        yield
    finally:
        random.setstate(python)
        _NUMPY.set_bit_generator(twister)
        if numpy is not None:
            np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for generator, state in zip(gpus, states, strict=True):
            # Setting even an equal state would make cuDNN's recurrent layers reseed their dropout.
            if not torch.equal(generator.get_state(), state):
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
    before = np.array(memory)
    gaussian = np.random.standard_normal()
    if memory[_WORDS] == before[_WORDS]:
        return "MT19937", before[:_WORDS].tolist(), int(before[_WORDS]), 1, gaussian
    memory[:] = before.data
    return None


def _view(address: int) -> Any:
    return memoryview((ctypes.c_char * (4 * _WORDS + 4)).from_address(address)).cast("B").cast("I")


def _python_memory() -> Any:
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
