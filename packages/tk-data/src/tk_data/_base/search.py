"""Finds objects of given types among all that a dataset refers to, without walking its samples."""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset

from tk_data._base.references import (
    TK_PACKAGES,
    Variables,
    attributes,
    global_variables,
    hidden_parts,
    package,
)

# In a container, more items of one type than this are taken for samples, and only a few are probed.
_MANY = 64
_PROBES = 8
# A container up to this long is sorted by type, and is searched in full if its probes find things.
LONGEST = 4096
# The most objects, and containers within containers, that one walk visits for each dataset.
_MOST_OBJECTS, _MOST_NESTED = 10_000, 1000
THIS_PROCESS = "[this process]"

_LEAVES = (
    *(type(None), int, float, complex, str, bytes, bytearray, range, np.generic, np.dtype),
    *(torch.Tensor, torch.dtype, ModuleType, CodeType, FrameType),
)
_CONTAINERS = (dict, list, tuple, deque, set, frozenset, np.ndarray)
# These packages deal with forks themselves, or lead to everything in the process.
_CLOSED = {*TK_PACKAGES, "logging", "threading", "multiprocessing", "pathlib", "pymongo", "wandb"}


class Found(NamedTuple):
    value: Any
    path: str  # As in `dataset.transforms[0].rng`. It is the same in every run of a script.


@dataclass
class _Probed:
    """A long container, of which only some items are searched."""

    path: str
    probes: int
    rest: list[tuple[Any, Any]] | None  # Keys and items; `None` if there are too many.
    hits: set[int] = field(default_factory=set)


_Probe = tuple[_Probed, int] | None  # Through which an object was reached.


class Search:
    """A breadth-first search through attributes, items, closures and the globals that code uses.

    Attributes:
        found: Each object whose type is `wanted`, once, under its shortest path.
        too_long: The paths of containers whose items each hold one, and were not all searched.
        integers: The attributes that are integers, by path.
    """

    def __init__(self, root: Any, name: str, wanted: Callable[[type], bool]) -> None:
        self.found: list[Found] = []
        self.too_long: list[str] = []
        self.integers: dict[str, int] = {}
        self._wanted = functools.cache(wanted)
        self._objects: deque[tuple[Any, str, _Probe]] = deque()
        self._nested: deque[tuple[Any, str, _Probe]] = deque()
        # Where an object may appear later. Each place is watched until it changes once.
        self._watched: set[tuple[int, str | None]] = set()
        self._variables: list[tuple[Variables, str, int, str]] = []
        self._sizes: list[tuple[Any, int, str, bool]] = []
        self._add(root, name, None)
        self._walk()

    def refresh(self) -> bool:
        """Search what has been set or filled since, and tell whether more was found."""
        if not (self._variables or self._sizes):
            return False
        count = len(self.found)
        if changed := [v for v in self._variables if id(v[0].get(v[1])) != v[2]]:
            self._variables = [v for v in self._variables if id(v[0].get(v[1])) == v[2]]
            for variables, name, _, path in changed:
                self._add(variables.get(name), path, None)
            self._walk()
        if grown := [entry for entry in self._sizes if len(entry[0]) != entry[1]]:
            self._sizes = [entry for entry in self._sizes if len(entry[0]) == entry[1]]
            for container, _, path, is_namespace in grown:
                before = len(self.found)
                if is_namespace:
                    self._add_variables(container, list(container), path, None, watch=True)
                else:
                    self._add_items(container, path, None)
                self._walk()
                if len(self.found) > before and len(container) < _MANY:
                    self._sizes.append((container, len(container), path, is_namespace))
        return len(self.found) > count

    def _add(self, value: Any, path: str, probe: _Probe, is_item: bool = False) -> None:
        kind: type = type(value)
        if not _is_closed(kind):
            nested = is_item and kind in _CONTAINERS
            (self._nested if nested else self._objects).append((value, path, probe))

    def _walk(self) -> None:
        seen = {id(found.value): found.value for found in self.found}  # Keeps each id in use.
        objects, nested = _MOST_OBJECTS, _MOST_NESTED
        while (self._objects and objects) or (self._nested and nested):
            is_object = bool(self._objects and objects)
            value, path, probe = (self._objects if is_object else self._nested).popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            objects, nested = objects - is_object, nested - (not is_object)
            if issubclass(type(value), Dataset):
                objects, nested = objects + _MOST_OBJECTS, nested + _MOST_NESTED // 10
            self._visit(value, path, probe)
        self._objects.clear()
        self._nested.clear()

    def _visit(self, value: Any, path: str, probe: _Probe) -> None:
        kind: type = type(value)
        if self._wanted(kind):
            self.found.append(Found(value, path))
            if probe:
                self._hit(*probe)
            return
        if issubclass(kind, _CONTAINERS):
            self._add_items(value, path, probe)
            if kind in _CONTAINERS:
                return
        if (variables := attributes(value)) is not None:
            # Watching keeps an object's attributes alive, so leave out what may be a cached sample.
            watch = "[" not in path or callable(value) or issubclass(kind, Dataset)
            if issubclass(kind, ConcatDataset):
                for number, member in enumerate(variables.get("datasets", ())):
                    self._add(member, f"{path}.datasets[{number}]", probe)
            self._add_variables(variables, list(variables)[:LONGEST], path, probe, watch)
            if watch and kind is not FunctionType and self._is_unwatched(variables, None):
                self._sizes.append((variables, len(variables), path, True))
        for name, part in hidden_parts(value):
            self._add(part, f"{path}.{name}", probe)
        if kind is FunctionType:
            for variables, name in global_variables(value):
                self._add_variables(variables, [name], f"{path}.__globals__", probe, watch=True)

    def _add_variables(
        self, variables: Variables, names: list[str], path: str, probe: _Probe, watch: bool
    ) -> None:
        for name in names:
            value: Any = variables.get(name)
            kind: type = type(value)
            if kind is int:
                self.integers[f"{path}.{name}"] = value
            elif value is None or not _is_closed(kind):
                if str(name).endswith("_hooks") and issubclass(kind, dict) and not value:
                    continue  # Every module has a dozen of these.
                self._add(value, place := f"{path}.{name}", probe)
                if watch and self._is_unwatched(variables, name):
                    self._variables.append((variables, name, id(value), place))
                    if issubclass(kind, dict | list) and len(value) < _PROBES:
                        self._sizes.append((value, len(value), place, False))

    def _is_unwatched(self, variables: Variables, name: str | None) -> bool:
        new = (id(variables), name) not in self._watched
        self._watched.add((id(variables), name))
        return new

    def _add_items(self, container: Any, path: str, probe: _Probe) -> None:
        items, is_whole = _items(container)
        groups: dict[type, list[tuple[Any, Any]]] = {}
        for item in items:
            groups.setdefault(type(item[1]), []).append(item)
        for kind, group in groups.items():
            if kind is int and "fd" in path.rpartition(".")[2]:
                self.integers.update((f"{path}[{key}]", item) for key, item in group)
            if _is_closed(kind):
                continue
            if is_whole and (len(group) <= _MANY or issubclass(kind, Dataset)):
                self._add_each(group, path, probe)
                continue
            step = max(1, (len(group) - 1) // (_PROBES - 1))
            chosen = group[::step]
            probed = _Probed(path, len(chosen), group if is_whole else None)
            for number, item in enumerate(chosen):
                self._add_each([item], path, (probed, number))

    def _add_each(self, items: Iterable[tuple[Any, Any]], path: str, probe: _Probe) -> None:
        for key, item in items:
            if type(key) is int and key > _MANY and key in (os.getpid(), threading.get_ident()):
                label = THIS_PROCESS
            else:
                label = f"[{key!r}]" if type(key) in (str, int) else "[...]"
            self._add(item, path + label, probe, is_item=True)

    def _hit(self, probed: _Probed, number: int) -> None:
        """Note a find under a probe. Finds under several mean that the items do not share one."""
        if number in probed.hits:
            return
        probed.hits.add(number)
        if probed.rest is not None and len(probed.hits) == 2:
            self._add_each(probed.rest, probed.path, None)
        elif probed.rest is None and 1 < len(probed.hits) == probed.probes:
            self.too_long.append(probed.path)


@functools.lru_cache(1024)
def _is_closed(kind: type) -> bool:
    if issubclass(kind, Dataset):  # tk's own hold the user's transforms and datasets.
        return False
    return issubclass(kind, _LEAVES) or any(package(b.__module__) in _CLOSED for b in kind.__mro__)


def _items(container: Any) -> tuple[list[tuple[Any, Any]], bool]:
    """Return the keys and items of a container, or a few from its ends, and whether that is all."""
    base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
    if base is np.ndarray:
        if container.dtype != object:
            return [], True
        flat, size = np.asarray(container).flat, container.size
        ends = range(size) if size <= LONGEST else (*range(4), *range(size - 4, size))
        return [(number, flat[number]) for number in ends], size <= LONGEST
    size = base.__len__(container)
    if base in (set, frozenset):  # Their order differs from run to run.
        members = list(base.__iter__(container)) if size <= _MANY else []
        return [(None, item) for item in sorted(members, key=lambda m: type(m).__name__)], True
    if base is dict:
        view = dict.items(container)
        if size <= LONGEST:
            return list(view), True
        return [*itertools.islice(view, 4), *itertools.islice(reversed(view), 4)], False
    if size <= LONGEST:
        return list(enumerate(base.__iter__(container))), True
    places = [*range(4), *range(size - 4, size)]
    return [(number, base.__getitem__(container, number)) for number in places], False
