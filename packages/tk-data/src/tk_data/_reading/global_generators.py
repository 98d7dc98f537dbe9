"""Seeds Python's, NumPy's and torch's global CPU generators from a 64-bit key.

All three are Mersenne Twisters. Two of them keep only 32 bits of a seed, so some samples of a large
dataset would draw the same. So all 624 words are set. Saved runs depend on those words.
"""

import contextlib
import ctypes
import pickle
import random
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._base.ahead import wait_for_caller
from tk_data._common.generators import get_state, set_state
from tk_data._order.hashing import mix

_WORDS = 624
_SALTS = mix(0, np.arange(3 * _WORDS)).astype(np.uint32).reshape(3, _WORDS)
_PYTHON: Any = random.seed
_NUMPY: Any = np.random  # Its stubs lack get_bit_generator and set_bit_generator.
GLOBAL_GENERATORS = _PYTHON.__self__, _NUMPY.rand.__self__, torch.default_generator

# NumPy's words and then its position, through its ctypes interface. The `state` setter is slow.
_TWISTER = np.random.MT19937(0)
_NUMPY_STATE = np.ctypeslib.as_array(
    (ctypes.c_uint32 * (_WORDS + 1)).from_address(_TWISTER.ctypes.state_address)
)
# torch's state is the seed, two counters, and then each word in 8 bytes.
_TORCH_STATE = torch.Generator().manual_seed(0).get_state().numpy().view(np.uint64)
# Inside `borrowed_globals`, the other generators to put back, with their states.
_borrowed: ContextVar[dict[Any, Any] | None] = ContextVar("borrowed", default=None)


def seed_globals(key: int) -> None:
    """Call this in a worker, or inside `borrowed_globals`."""
    words = _words(key)
    random.setstate((3, (*words[0].tolist(), _WORDS), None))
    _NUMPY_STATE[:_WORDS], _NUMPY_STATE[_WORDS] = words[1], _WORDS
    _NUMPY.set_bit_generator(_TWISTER)  # Also drops a cached Gaussian.
    seed_torch(torch.default_generator, key, words)


def seed_torch(generator: torch.Generator, key: int, words: NDArray[Any] | None = None) -> None:
    state = _TORCH_STATE.copy()
    state[0], state[3 : 3 + _WORDS] = key, (_words(key) if words is None else words)[2]
    generator.set_state(torch.from_numpy(state.view(np.uint8)))


def _words(key: int) -> NDArray[Any]:
    words: NDArray[Any] = (_SALTS ^ np.uint32(key % 2**32)) * np.uint32(key >> 32 | 1)
    words ^= words >> 16
    return words


def fingerprint() -> object:
    """Return a value that changes when anything draws from a global generator."""
    states = [g.get_state().numpy().tobytes() for g in _torch_generators()]
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False)), states


def _torch_generators() -> list[torch.Generator]:
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *gpus]


def borrow(generators: Iterable[Any]) -> None:
    """Have `borrowed_globals` put these back too, since the training loop may use them."""
    if (states := _borrowed.get()) is not None:
        states.update({one: get_state(one) for one in generators if one not in states})


@contextlib.contextmanager
def borrowed_globals() -> Iterator[None]:
    """Run a block on one torch thread, then put the global generators back. It must seed first."""
    wait_for_caller()
    python, twister = random.getstate(), _NUMPY.get_bit_generator()
    numpy, threads = _NUMPY.get_state(legacy=False), torch.get_num_threads()
    # A dataset that calls torch.manual_seed reseeds the GPUs too.
    states = [(generator, generator.get_state()) for generator in _torch_generators()]
    others: dict[Any, Any] = {}
    token = _borrowed.set(others)
    try:
        if threads != 1:  # Each call also empties oneDNN's cache.
            torch.set_num_threads(1)
        yield
    finally:
        _borrowed.reset(token)
        for generator, state in others.items():
            set_state(generator, state)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        random.setstate(python)
        _NUMPY.set_bit_generator(twister)
        if numpy["has_gauss"] or twister is _TWISTER:  # The latter if a dataset uses a Loader.
            np.random.set_state(numpy)
        for generator, state in states:
            # Setting even an equal state would make cuDNN's recurrent layers reseed their dropout.
            if not torch.equal(generator.get_state(), state):
                generator.set_state(state)
