"""Seeds Python's, NumPy's and torch's global CPU generators from a 64-bit key.

All three are Mersenne Twisters. Their own seeding is slow, and two of them keep only 32 bits of a
seed, so samples of a large dataset would draw the same. So all 624 words are set.
"""

import contextlib
import ctypes
import pickle
import random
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
_PYTHON: Any = random.seed
_NUMPY: Any = np.random  # Its stubs lack get_bit_generator and set_bit_generator.
GLOBAL_GENERATORS = _PYTHON.__self__, _NUMPY.rand.__self__, torch.default_generator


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
        self._twister = np.random.MT19937(0)
        # NumPy's words and then its position. Its `state` setter would take longer than the rest.
        memory = (ctypes.c_uint32 * (_WORDS + 1)).from_address(self._twister.ctypes.state_address)
        self._numpy: Any = memoryview(memory).cast("B").cast("I")
        self._torch = TorchSeeder()

    def seed(self, key: int) -> None:
        next(self.seed_each(np.array([key], np.uint64)))

    def seed_each(self, keys: Words) -> Iterator[int]:
        """Yield each key, after seeding the generators with it."""
        numpy = self._numpy
        torch_state, torch_key, torch_words = self._torch.state, self._torch.key, self._torch.words
        set_twister, set_torch = _NUMPY.set_bit_generator, torch.default_generator.set_state
        lows = keys.astype(np.uint32)[:, None]
        highs = (keys >> np.uint64(32)).astype(np.uint32)[:, None] | np.uint32(1)
        for number, key in enumerate(keys.tolist()):
            if not (row := number % _ROWS):
                self._fill(lows[number : number + _ROWS], highs[number : number + _ROWS])
            for_python, for_numpy, torch_words[...] = self._rows[row]
            random.setstate((3, (*for_python.tolist(), _WORDS), None))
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
    numpy = _NUMPY.get_state(legacy=False)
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
        if numpy["has_gauss"]:  # A cached Gaussian is kept outside the bit generator.
            np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for generator, state in zip(gpus, states, strict=True):
            # Setting even an equal state would make cuDNN's recurrent layers reseed their dropout.
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
