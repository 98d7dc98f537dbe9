"""Finds objects of given types among all that a dataset refers to."""

import functools
import gc
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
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

# In a container, more items of one type than this are taken for samples. A few are walked, and the
# rest are scanned in bulk, which is a hundred times faster but gives no paths.
_MANY, _PROBES, _CHUNK = 64, 8, 1024
# A container up to this long is sorted by type. No more items than this may each hold a find.
_LONGEST = 4096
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


# The long containers that hold nothing, by id, with their lengths. A later search passes them over.
Scanned = dict[int, tuple[Any, int]]


class Search:
    """A breadth-first search through attributes, items, closures and the globals that code uses.

    Seeds depend on the paths, and so saved runs depend on the order of the walk. Without `scanned`,
    the search leaves out the items that it does not walk.

    Attributes:
        found: Each object whose type is `wanted`, once, under its shortest path.
        integers: The attributes that are integers, and the items of containers named like `fds`.
    """

    def __init__(
        self, root: Any, name: str, wanted: Callable[[type], bool], scanned: Scanned | None = None
    ) -> None:
        self.found: list[Found] = []
        self.integers: set[int] = set()
        self._wanted = functools.cache(wanted)
        self._objects: deque[tuple[Any, str]] = deque()
        self._nested: deque[tuple[Any, str]] = deque()
        self._unwalked: deque[tuple[Any, str | None]] = deque()  # Containers.
        self._scanned, self._scanned_before = scanned, dict(scanned or {})
        (scanned or {}).clear()
        # Where an object may appear later. Each place is watched until it changes once.
        self._watched: set[tuple[int, str | None]] = set()
        self._variables: list[tuple[Variables, str, int, str]] = []
        self._sizes: list[tuple[Any, int, str, bool]] = []
        self._add(root, name)
        self._finish()

    def refresh(self) -> bool:
        """Search what has been set or filled since, and tell whether more was found."""
        count = len(self.found)
        if changed := [v for v in self._variables if id(v[0].get(v[1])) != v[2]]:
            self._variables = [v for v in self._variables if id(v[0].get(v[1])) == v[2]]
            for variables, name, _, path in changed:
                self._add(variables.get(name), path)
            self._finish()
        if grown := [entry for entry in self._sizes if len(entry[0]) != entry[1]]:
            self._sizes = [entry for entry in self._sizes if len(entry[0]) == entry[1]]
            for container, _, path, is_namespace in grown:
                before = len(self.found)
                if is_namespace:
                    self._add_variables(container, list(container), path, watch=True)
                else:
                    self._add_items(container, path)
                self._finish()
                if len(self.found) > before and len(container) < _MANY:
                    self._sizes.append((container, len(container), path, is_namespace))
        return len(self.found) > count

    def _add(self, value: Any, path: str, is_item: bool = False) -> None:
        kind: type = type(value)
        if not _is_closed(kind):
            nested = is_item and kind in _CONTAINERS
            (self._nested if nested else self._objects).append((value, path))

    def _finish(self) -> None:
        seen = {id(found.value): found.value for found in self.found}  # Keeps each id in use.
        self._walk(seen)
        while self._unwalked and self._scanned is not None:
            container, path = self._unwalked.popleft()
            before = len(self.found), len(self._unwalked)
            if self._scanned_before.get(id(container), (None, -1))[1] != len(container):
                self._scan(container, path, seen)
            if (len(self.found), len(self._unwalked)) == before and len(container) > _LONGEST:
                self._scanned[id(container)] = container, len(container)
        self._unwalked.clear()

    def _scan(self, container: Any, path: str | None, seen: dict[int, Any]) -> None:
        """Walk those items that lead to something. Without a path, their keys are their paths."""
        (keys, values), count = _keys_and_items(container), len(self.found)
        # Only a short container's items are watched, since that takes time at each batch.
        leads_on = functools.partial(self._leads_on, seen, set(), len(values) <= _LONGEST)
        for start in range(0, len(values), _CHUNK):
            chunk, names = values[start : start + _CHUNK], keys[start : start + _CHUNK]
            if leads_on(chunk):
                for key, item in zip(names, chunk, strict=False):
                    if leads_on([item]):
                        self._add(item, key if path is None else path + _label(container, key))
                        self._walk(seen)
            if len(self.found) > count + _LONGEST and len(container) > _LONGEST and path:
                raise ValueError(
                    f"The items of `{path}` hold more than {_LONGEST} random generators, too many "
                    "to seed for each sample. Let them share one, or use the global ones."
                )

    def _leads_on(
        self, seen: dict[int, Any], passed: set[int], watch: bool, level: list[Any]
    ) -> bool:
        """Tell whether objects lead to one that is worth a visit. `passed` collects dead ends."""
        reached: set[int] = set()
        for depth in itertools.count():
            kinds: set[type] = set(map(type, level))
            kinds = {kind for kind in kinds if not (_is_closed(kind) or issubclass(kind, type))}
            level = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
            new = dict(zip(map(id, level), level, strict=True))
            ids = set(new).difference(seen).difference(passed).difference(reached)
            if not (level := list(map(new.__getitem__, ids))):
                break
            kinds = set(map(type, level))
            if any(self._wanted(kind) or _is_code(kind) for kind in kinds):
                return True
            if watch and any(kind.__dictoffset__ for kind in kinds) and any(map(_has_gap, level)):
                return True
            reached.update(ids if depth else ())
            level = gc.get_referents(*level)
        passed |= reached
        return False

    def _walk(self, seen: dict[int, Any]) -> None:
        objects, nested = _MOST_OBJECTS, _MOST_NESTED
        while (self._objects and objects) or (self._nested and nested):
            is_object = bool(self._objects and objects)
            value, path = (self._objects if is_object else self._nested).popleft()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            objects, nested = objects - is_object, nested - (not is_object)
            if issubclass(type(value), Dataset):
                objects, nested = objects + _MOST_OBJECTS, nested + _MOST_NESTED // 10
            self._visit(value, path)
        if rest := {path: value for value, path in (*self._objects, *self._nested)}:
            self._unwalked.append((rest, None))
        self._objects.clear()
        self._nested.clear()

    def _visit(self, value: Any, path: str) -> None:
        kind: type = type(value)
        if self._wanted(kind):
            self.found.append(Found(value, path))
            return
        if issubclass(kind, _CONTAINERS):
            self._add_items(value, path)
            if kind in _CONTAINERS:
                return
        if (variables := attributes(value)) is not None:
            # Watching keeps an object's attributes alive, so leave out what may be a cached sample.
            watch = "[" not in path or issubclass(kind, Dataset)
            if not watch and len(self._watched) < 10 * _MOST_OBJECTS:
                watch = callable(value) or _has_gap(value)
            if issubclass(kind, ConcatDataset):
                for number, member in enumerate(variables.get("datasets", ())):
                    self._add(member, f"{path}.datasets[{number}]")
            self._add_variables(variables, list(variables)[:_LONGEST], path, watch)
            if watch and kind is not FunctionType and self._is_unwatched(variables, None):
                self._sizes.append((variables, len(variables), path, True))
        for name, part in hidden_parts(value):
            self._add(part, f"{path}.{name}")
        if kind is FunctionType:
            for variables, name in global_variables(value):
                self._add_variables(variables, [name], f"{path}.__globals__", watch=True)

    def _add_variables(
        self, variables: Variables, names: list[str], path: str, watch: bool
    ) -> None:
        for name in names:
            value: Any = variables.get(name)
            kind: type = type(value)
            if kind is int:
                self.integers.add(value)
            elif value is None or not _is_closed(kind):
                if str(name).endswith("_hooks") and issubclass(kind, dict) and not value:
                    continue  # Every module has a dozen of these.
                self._add(value, place := f"{path}.{name}")
                if watch and self._is_unwatched(variables, name):
                    self._variables.append((variables, name, id(value), place))
                    if issubclass(kind, dict | list) and len(value) < _PROBES:
                        self._sizes.append((value, len(value), place, False))

    def _is_unwatched(self, variables: Variables, name: str | None) -> bool:
        new = (id(variables), name) not in self._watched
        self._watched.add((id(variables), name))
        return new

    def _add_items(self, container: Any, path: str) -> None:
        items, is_whole = _items(container)
        is_walked = is_whole
        groups: dict[type, list[tuple[Any, Any]]] = {}
        for item in items:
            groups.setdefault(type(item[1]), []).append(item)
        for kind, group in groups.items():
            if kind is int and "fd" in path.rpartition(".")[2]:
                self.integers.update(item for _, item in group)
            if _is_closed(kind):
                continue
            if not is_whole or (len(group) > _MANY and not issubclass(kind, Dataset)):
                group, is_walked = group[:: max(1, (len(group) - 1) // (_PROBES - 1))], False
            for key, item in group:
                self._add(item, path + _label(container, key), is_item=True)
        if not is_walked:
            self._unwalked.append((container, path))


def _label(container: Any, key: Any) -> str:
    if type(key) is int and key > _MANY and issubclass(type(container), dict):
        # Another key shows that the dict is not one by process, and that the match is by chance.
        by_process = key == os.getpid() and dict.keys(container) <= {key, os.getppid()}
        if by_process or key == threading.get_ident():
            return THIS_PROCESS
    return f"[{key!r}]" if type(key) in (str, int) else "[...]"


def _has_gap(value: Any) -> bool:
    """Tell whether an attribute is None, as one is that will be made on first use."""
    return any(part is None for part in list((attributes(value) or {}).values()))


def _is_code(kind: type) -> bool:
    return any("__call__" in vars(base) for base in kind.__mro__)


@functools.lru_cache(1024)
def _is_closed(kind: type) -> bool:
    if issubclass(kind, Dataset):  # tk's own hold the user's transforms and datasets.
        return False
    return issubclass(kind, _LEAVES) or any(package(b.__module__) in _CLOSED for b in kind.__mro__)


def _items(container: Any) -> tuple[list[tuple[Any, Any]], bool]:
    """Return the keys and items of a container, or a few from its ends, and whether that is all."""
    base = _base(container)
    if base is np.ndarray and container.dtype != object:
        return [], True
    size = container.size if base is np.ndarray else base.__len__(container)
    if base in (set, frozenset):  # Their order differs from run to run.
        members = list(base.__iter__(container)) if size <= _MANY else []
        return [(None, m) for m in sorted(members, key=lambda m: type(m).__name__)], size <= _MANY
    if size <= _LONGEST:
        return list(zip(*_keys_and_items(container), strict=False)), True
    if base is dict:
        view = dict.items(container)
        return [*itertools.islice(view, 4), *itertools.islice(reversed(view), 4)], False
    item = np.ndarray.item if base is np.ndarray else base.__getitem__
    return [(n, item(container, n)) for n in (*range(4), *range(size - 4, size))], False


def _keys_and_items(container: Any) -> tuple[Sequence[Any], list[Any]]:
    """Return copies, since a dataset's own thread may be filling the container."""
    if (base := _base(container)) is dict:
        return list(dict.keys(container)), list(dict.values(container))
    items = list(np.asarray(container).flat if base is np.ndarray else base.__iter__(container))
    return [None] * len(items) if base in (set, frozenset) else range(len(items)), items


def _base(container: Any) -> Any:
    """Return the built-in type, whose methods run no code of a subclass."""
    return next(base for base in _CONTAINERS if issubclass(type(container), base))
