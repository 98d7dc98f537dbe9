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
from typing import Any, NamedTuple

import numpy as np
import torch

from tk_data._base.search import Search
from tk_data._reading.global_generators import GLOBAL_GENERATORS, TorchSeeder
from tk_data._reading.wrappers import member_at

_TYPES = (
    *(random.Random, torch.Generator),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)


class _Generator(NamedTuple):
    """One interface for all kinds."""

    seed: Callable[[bytes], object]  # Takes 32 random bytes.
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


class Generators:
    """The generators that can be reached from one object."""

    def __init__(self, root: Any, name: str) -> None:
        self.search = Search(root, name, _is_generator)
        self.members: dict[int, tuple[bytes, _Generator]] = {}  # By id, with the path.
        self.adopt()

    def seed(self, key: int, only: Iterable[int] | None = None) -> None:
        """Seed all members, or those with the given ids."""
        prefix, members = key.to_bytes(8, "little"), self.members
        for path, generator in members.values() if only is None else map(members.__getitem__, only):
            generator.seed(hashlib.blake2b(prefix + path, digest_size=32).digest())

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Put all their states back after the block."""
        states = [(generator, generator.get_state()) for _, generator in self.members.values()]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)

    def fingerprint(self) -> list[bytes]:
        """Return a value that changes when any of them draws."""
        states = (generator.get_state() for _, generator in self.members.values())
        return [pickle.dumps(s.numpy() if isinstance(s, torch.Tensor) else s) for s in states]

    def adopt(self) -> bool:
        """Add what the search has found, and tell whether any of it is new."""
        count = len(self.members)
        for value, path in self.search.found:
            if isinstance(value, np.random.Generator):
                value = value.bit_generator
            if id(value) not in self.members and not any(value is g for g in GLOBAL_GENERATORS):
                self.members[id(value)] = path.encode(errors="replace"), _wrap(value)
        return len(self.members) > count


class OwnGenerators:
    """The generators of a dataset and of a collate function."""

    def __init__(self, dataset: Any, concatenated: bool, collate_fn: Any) -> None:
        self._dataset = dataset
        self.of_dataset = Generators(dataset, "dataset")
        self._of_collate_fn = Generators(collate_fn, "collate_fn")
        self.any = bool(self.of_dataset.members or self._of_collate_fn.members)
        # Of a thousand concatenated datasets, only the one that is read needs seeding.
        self._by_member: dict[int, Generators] | None = {} if concatenated else None
        self._borrowed: dict[int, tuple[_Generator, Any]] | None = None

    @property
    def too_long(self) -> list[str]:
        return self.of_dataset.search.too_long + self._of_collate_fn.search.too_long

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
        """Tell whether a generator has appeared, as one does that is made on first use."""
        new = False
        for generators in (self.of_dataset, self._of_collate_fn):
            if generators.search.refresh() and generators.adopt():
                new = self.any = True
        if new and self._by_member:
            self._by_member.clear()
        return new

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put back each generator that the block seeds, since the training loop may use it too."""
        borrowed: dict[int, tuple[_Generator, Any]] = {}
        self._borrowed = borrowed
        try:
            yield
        finally:
            self._borrowed = None
            for generator, state in reversed(borrowed.values()):
                generator.set_state(state)

    def _seed(self, generators: Generators, key: int) -> None:
        if self._borrowed is not None and not self._borrowed.keys() >= generators.members.keys():
            for identity, (_, generator) in generators.members.items():
                if identity not in self._borrowed:
                    self._borrowed[identity] = generator, generator.get_state()
        generators.seed(key)


def _is_generator(kind: type) -> bool:
    return issubclass(kind, _TYPES) and not issubclass(kind, random.SystemRandom)


def _wrap(value: Any) -> _Generator:
    if isinstance(value, random.Random):
        return _Generator(
            lambda data: random.Random.seed(value, _number(data)), value.getstate, value.setstate
        )
    if isinstance(value, torch.Generator):
        return _wrap_torch(value)
    if type(value) is np.random.MT19937:
        value = np.random.RandomState(value)  # It seeds this bit generator in place.
    if isinstance(value, np.random.RandomState):
        return _wrap_legacy(value)
    kind = type(value)
    return _Generator(
        lambda data: setattr(value, "state", _numpy_state(kind, data)),
        lambda: value.state,
        lambda state: setattr(value, "state", state),
    )


def _wrap_torch(generator: torch.Generator) -> _Generator:
    if generator.device.type == "cpu":
        seeder = TorchSeeder()
        return _Generator(
            lambda data: seeder.seed(generator, _number(data[:8])),
            generator.get_state,
            generator.set_state,
        )

    def seed(data: bytes) -> None:
        if not multiprocessing.current_process().daemon:  # A worker must not touch the GPU.
            generator.manual_seed(_number(data[:8]))

    return _Generator(seed, generator.get_state, generator.set_state)


def _wrap_legacy(generator: Any) -> _Generator:
    name = generator.get_state(legacy=False)["bit_generator"]

    def seed(data: bytes) -> None:
        if name == "MT19937":
            generator.seed(np.frombuffer(data, "<u4"))
        else:
            state = _numpy_state(getattr(np.random, name), data)
            generator.set_state({**state, "has_gauss": 0, "gauss": 0.0})

    return _Generator(seed, lambda: generator.get_state(legacy=False), generator.set_state)


def _numpy_state(kind: Any, data: bytes) -> Any:
    if kind not in (np.random.PCG64, np.random.PCG64DXSM):
        return kind(_number(data)).state
    # The kind that `default_rng` makes. Writing its state is ten times faster than making one.
    state = {"state": _number(data[:16]), "inc": _number(data[16:]) | 1}
    return {"bit_generator": kind.__name__, "state": state, "has_uint32": 0, "uinteger": 0}


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
