"""Seeds the generator objects that a dataset or a `collate_fn` holds, as albumentations does.

Left alone, each worker would start each epoch with a copy of the same state. A generator's seed
comes from the sample's key and from its path in the dataset, so no two draw alike.
"""

import contextlib
import hashlib
import multiprocessing
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from tk_data._base.search import Scanned, Search
from tk_data._common.generators import get_state, set_state
from tk_data._reading.global_generators import GLOBAL_GENERATORS, TorchSeeder
from tk_data._reading.wrappers import member_at

_TYPES = (
    *(random.Random, torch.Generator),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)


class Generators:
    """The generators that can be reached from one object."""

    def __init__(self, root: Any, name: str, scanned: Scanned | None = None) -> None:
        self._search = Search(root, name, _is_generator, {} if scanned is None else scanned)
        self.members: dict[int, tuple[bytes, Any]] = {}  # By id: the path, and the generator.
        self._seeders: dict[int, Callable[[bytes], object]] = {}
        self._adopt()

    def seed(self, key: int, only: Iterable[int] | None = None) -> None:
        """Seed all members, or those with the given ids."""
        prefix = key.to_bytes(8, "little")
        for identity in self.members if only is None else only:
            digest = hashlib.blake2b(prefix + self.members[identity][0], digest_size=32).digest()
            self._seeders[identity](digest)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put all their states back after the block."""
        states = [(generator, get_state(generator)) for _, generator in self.members.values()]
        try:
            yield
        finally:
            for generator, state in states:
                set_state(generator, state)

    def fingerprint(self) -> list[bytes]:
        """Return a value that changes when any of them draws."""
        states = (get_state(generator) for _, generator in self.members.values())
        return [pickle.dumps(s.numpy() if isinstance(s, torch.Tensor) else s) for s in states]

    def refresh(self) -> bool:
        """Tell whether a generator has appeared, as one does that is made on first use."""
        return self._search.refresh() and self._adopt()

    def _adopt(self) -> bool:
        count = len(self.members)
        for value, path in self._search.found:
            if isinstance(value, np.random.Generator):
                value = value.bit_generator
            if id(value) not in self.members and not any(value is g for g in GLOBAL_GENERATORS):
                self.members[id(value)] = path.encode(errors="replace"), value
                self._seeders[id(value)] = _seeder(value)
        return len(self.members) > count


class OwnGenerators:
    """The generators of a dataset and of a collate function."""

    def __init__(
        self, dataset: Any, concatenated: bool, collate_fn: Any, scanned: Scanned | None
    ) -> None:
        self._dataset = dataset
        self.of_dataset = Generators(dataset, "dataset", scanned)
        self._of_collate_fn = Generators(collate_fn, "collate_fn")
        # Of a thousand concatenated datasets, only the one that is read needs seeding.
        self._by_member: dict[int, Generators] | None = {} if concatenated else None
        self._to_restore: contextlib.ExitStack[Any] | None = None
        self._preserved: set[Generators] = set()

    def seed_sample(self, index: int, key: int) -> None:
        generators = self.of_dataset
        if self._by_member is not None:
            member = member_at(self._dataset, index)
            if id(member) not in self._by_member:
                self._by_member[id(member)] = Generators(member, "dataset")
            generators = self._by_member[id(member)]
        self._seed(generators, key)

    def seed_collate_fn(self, key: int) -> None:
        self._seed(self._of_collate_fn, key)

    def refresh(self) -> bool:
        if new := self.of_dataset.refresh() | self._of_collate_fn.refresh():
            self._preserved.clear()
            self._by_member = self._by_member and {}
        return new

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put back each generator that the block seeds, since the training loop may use it too."""
        self._preserved.clear()
        with contextlib.ExitStack() as self._to_restore:
            yield

    def _seed(self, generators: Generators, key: int) -> None:
        if self._to_restore and generators.members and generators not in self._preserved:
            self._preserved.add(generators)
            self._to_restore.enter_context(generators.preserved())
        generators.seed(key)


def _is_generator(kind: type) -> bool:
    return issubclass(kind, _TYPES) and not issubclass(kind, random.SystemRandom)


def _seeder(generator: Any) -> Callable[[bytes], object]:
    if isinstance(generator, random.Random):
        return lambda data: random.Random.seed(generator, _number(data))
    if isinstance(generator, torch.Generator):
        if generator.device.type == "cpu":
            seeder = TorchSeeder()
            return lambda data: seeder.seed(generator, _number(data[:8]))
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
