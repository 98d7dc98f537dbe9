"""Seeds the generator objects that a dataset or a function holds, as albumentations does.

Left alone, each worker would start each epoch with a copy of the same state. A generator's seed
comes from the sample's key and from its path in the dataset, so no two draw alike.
"""

import hashlib
import multiprocessing
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from tk_data._base.search import Scanned, Search
from tk_data._common.generators import GENERATORS, get_state
from tk_data._reading.global_generators import GLOBAL_GENERATORS, borrow, seed_globals, seed_torch


class Generators:
    """The generators that can be reached from one object."""

    def __init__(self, root: Any, name: str, scanned: Scanned | None = None) -> None:
        self._search = Search(root, name, _is_generator, {} if scanned is None else scanned)
        self.members: dict[Any, tuple[bytes, Callable[[bytes], object]]] = {}  # Path and seeder.
        self._adopt()

    def seed(self, key: int, only: Iterable[Any] | None = None) -> None:
        """Seed the global generators, and these."""
        seed_globals(key)
        if chosen := self.members if only is None else only:
            borrow(chosen)
            for path, seed in map(self.members.__getitem__, chosen):
                seed(hashlib.blake2b(key.to_bytes(8, "little") + path, digest_size=32).digest())

    def fingerprints(self) -> dict[Any, bytes]:
        """Return, for each generator, a value that changes when it draws."""
        states = ((generator, get_state(generator)) for generator in self.members)
        return {g: pickle.dumps(s.numpy() if torch.is_tensor(s) else s) for g, s in states}

    def refresh(self) -> bool:
        """Tell whether a generator has appeared, as one does that is made on first use."""
        return self._search.refresh() and self._adopt()

    def _adopt(self) -> bool:
        count = len(self.members)
        for value, path in self._search.found:
            if isinstance(value, np.random.Generator):
                value = value.bit_generator
            if value not in self.members and value not in GLOBAL_GENERATORS:
                self.members[value] = path.encode(errors="replace"), _seeder(value)
        return len(self.members) > count


def _is_generator(kind: type) -> bool:
    cannot_be_seeded = random.SystemRandom, np.random.SeedSequence
    return issubclass(kind, GENERATORS) and not issubclass(kind, cannot_be_seeded)


def _seeder(generator: Any) -> Callable[[bytes], object]:
    if isinstance(generator, random.Random):
        return lambda data: random.Random.seed(generator, _number(data))
    if isinstance(generator, torch.Generator):
        if generator.device.type == "cpu":
            return lambda data: seed_torch(generator, _number(data[:8]))
        # A worker is a daemon, and must not touch the GPU.
        process = multiprocessing.current_process
        return lambda data: process().daemon or generator.manual_seed(_number(data[:8]))
    if type(generator) is np.random.MT19937:
        generator = np.random.RandomState(generator)  # It seeds this bit generator in place.
    if not isinstance(generator, np.random.RandomState):
        return lambda data: setattr(generator, "state", _numpy_state(type(generator), data))
    if (name := get_state(generator)["bit_generator"]) == "MT19937":
        return lambda data: generator.seed(np.frombuffer(data, "<u4"))
    kind, no_gaussian = getattr(np.random, name), {"has_gauss": 0, "gauss": 0.0}
    return lambda data: generator.set_state(_numpy_state(kind, data) | no_gaussian)


def _numpy_state(kind: Any, data: bytes) -> Any:
    if kind not in (np.random.PCG64, np.random.PCG64DXSM):
        return kind(_number(data)).state
    # The kind that `default_rng` makes. Writing its state is ten times faster than making one.
    state = {"state": _number(data[:16]), "inc": _number(data[16:]) | 1}
    return {"bit_generator": kind.__name__, "state": state, "has_uint32": 0, "uinteger": 0}


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
