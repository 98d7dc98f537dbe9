"""Any value as a digest of each of its parts, so that a meter's times can be told from its loss.

This shares no code with the Checkpointer's own walk, so that it can show what that one misses.
"""

import collections
import dataclasses
import datetime
import enum
import numbers
import pathlib
import queue
import random
import sys
import types
from argparse import Namespace
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from tk_ckpt._base.tensors import local
from tk_ckpt._common.generators import get_state, is_generator
from tk_ckpt._state.per_rank import PerRank

Parts = dict[str, str]  # Digests by path, such as "/sums/loss/0". The value itself is at "".

# A digest's first letter tells its kind. Short text and flags have none, and are shown as they are.
NUMBER, DATA, GENERATOR = "=", "#", "~"
WEIGHTS = "%"  # A tensor that is not in `state`, and is shaped like one that is.
SERIES = "/*"  # In a path: all items of a long container.

ATOMS = frozenset({type(None), bool, int, float, str})
_PRINTED = (enum.Enum, pathlib.PurePath, numbers.Number, datetime.date, datetime.timedelta, range)
_HOLDERS = (Namespace, types.SimpleNamespace, collections.UserList, queue.Queue)
_MOST_FIELDS, _MOST_KEYS = 8, 1000


def differing(ours: dict[Any, str], theirs: dict[Any, str]) -> list[Any]:
    return [] if ours == theirs else [p for p in ours | theirs if ours.get(p) != theirs.get(p)]


def data_in(parts: Parts) -> set[str]:
    return {digest[1:] for digest in parts.values() if digest.startswith((DATA, WEIGHTS))}


def contrast(wrong: str | None, right: str | None) -> str:
    """Say how two digests differ, with their values if they are short enough to be known."""
    if wrong is None or right is None:
        return "is missing" if wrong is None else "should not be there"
    wrong, right = wrong.removeprefix(NUMBER), right.removeprefix(NUMBER)
    if any(digest.startswith((DATA, GENERATOR, WEIGHTS)) for digest in (wrong, right)):
        return "differs"
    return f"is {wrong}, not {right}"


def is_machinery(module: object) -> bool:
    """Tell whether a module's name is of Python itself, of torch or of tk."""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or package == "torch" or package.startswith("tk_")


def is_stateful(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def global_generators() -> Parts:
    states: dict[str, Any]
    states = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(legacy=False)}
    states["python"] = repr(random.getstate())
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state()
    return {f"/{name}": GENERATOR + _hash(Digests().of(state)) for name, state in states.items()}


class Digests:
    """Digests values at one instant. An object counts by its state dict, or else its attributes."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, Parts]] = {}  # By id. Holding a value keeps its id taken.
        self.tensors: dict[tuple[int, torch.Size], torch.Tensor] = {}  # By `address`.

    def of(self, value: Any) -> Parts:
        if type(value) in ATOMS:
            return {"": _atom(value)}
        if id(value) not in self.known:
            self.known[id(value)] = value, {}  # What it is inside itself.
            self.known[id(value)] = value, self._parts(value)
        return self.known[id(value)][1]

    def _parts(self, value: Any) -> Parts:
        kind = type(value)  # Not `isinstance`, which runs a proxy's own code.
        if issubclass(kind, np.generic):
            return self.of(value.item())
        if issubclass(kind, torch.Tensor | np.ndarray):
            return self._array(value)
        if is_generator(value):
            state = get_state(value)
            return {"": GENERATOR + _hash(state.tolist() if torch.is_tensor(state) else state)}
        if issubclass(kind, (bytes, bytearray, str, torch.dtype, torch.device, *_PRINTED)):
            return {"": DATA + _hash(value)}
        if issubclass(kind, PerRank):
            return self.of(value.obj)
        if hasattr(kind, "_holds_global_generators"):
            return global_generators()
        if is_stateful(value):
            return self._stateful(value)
        if issubclass(kind, Mapping):
            return self._mapping(value)
        if issubclass(kind, Set):
            return {"": DATA + _hash(sorted(_hash(self.of(item)) for item in value))}
        if issubclass(kind, list | tuple | collections.deque):
            if len(value) > _MOST_FIELDS or kind is collections.deque:
                return self._series(list(value))
            return {"/length": str(len(value))} | self._fields(enumerate(value))
        return self._object(value)

    def _array(self, array: Any) -> Parts:
        if isinstance(array, np.ndarray):
            if array.dtype.hasobject or array.size == 1:
                return self.of(array.item() if array.size == 1 else array.tolist())
            return {"": DATA + xxhash.xxh3_64_hexdigest(array.tobytes())}
        tensor = local(array).to_dense()
        self.tensors[address(tensor)] = tensor
        if tensor.numel() == 1 and not isinstance(array, nn.Parameter):
            return self.of(tensor.item())
        flat = tensor.cpu().resolve_conj().contiguous().flatten()
        # `as_strided`, since one element counts as contiguous whatever its stride.
        raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
        return {"": DATA + xxhash.xxh3_64_hexdigest(raw.numpy().data)}

    def _stateful(self, value: Any) -> Parts:
        # A Run or a Table only counts rows, and the drill reads the rows themselves.
        has_rows = type(value).__module__.startswith("tk_log") and hasattr(value, "log")
        return {} if has_rows else self._state_dict(value)

    def _state_dict(self, value: Any) -> Parts:
        try:
            state = value.state_dict()
        except Exception:  # ZeRO's optimizer refuses until it has gathered its shards.
            return self._object(value)
        parts = self.of(state)
        if isinstance(value, nn.Module):  # A weight is no measurement, even if it is one number.
            return {path: digest.replace(NUMBER, DATA, 1) for path, digest in parts.items()}
        return parts

    def _object(self, value: Any) -> Parts:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        # Code, locks, files, loggers and the Checkpointer itself hold nothing of the run.
        is_tool = package in sys.stdlib_module_names or package.startswith("tk_")
        is_holder = issubclass(kind, _HOLDERS) or dataclasses.is_dataclass(kind)
        if issubclass(kind, type) or (is_tool and not is_holder):
            return {}
        state: Any = object.__getstate__(value)  # Its attributes, or those and its slots.
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        return self._fields(((attributes or {}) | slots).items())

    def _mapping(self, mapping: Mapping[Any, Any]) -> Parts:
        if not mapping:
            return {"": "empty"}
        if len(mapping) <= _MOST_KEYS and all(type(key) in ATOMS for key in mapping):
            return self._fields(list(mapping.items()))
        # Sorted, since a restart may add the same keys in another order.
        pairs = sorted(((_hash(self.of(k)), v) for k, v in mapping.items()), key=lambda p: p[0])
        keys = DATA + _hash([key for key, _ in pairs])
        return {"/keys": keys} | self._series([item for _, item in pairs])

    def _fields(self, items: Iterable[tuple[Any, Any]]) -> Parts:
        return {f"/{key}{path}": d for key, item in items for path, d in self.of(item).items()}

    def _series(self, items: list[Any]) -> Parts:
        """Digest by column, so that the times in a list of rows leave its other columns alone."""
        columns = collections.defaultdict(list)
        for item in items:
            for path, digest in self.of(item).items():
                columns[path].append(digest)
        parts = {"/length": str(len(items))}
        for path, digests in columns.items():
            kinds = {digest[0] for digest in digests}
            is_alike = kinds in ({NUMBER}, {GENERATOR})
            kind = kinds.pop() if is_alike else WEIGHTS if WEIGHTS in kinds else ""
            parts[SERIES + path] = kind + DATA + _hash(digests)
        return parts


def address(tensor: torch.Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


def _atom(value: object) -> str:
    if type(value) is int and value.bit_length() > 64:  # repr refuses very large ints.
        return DATA + _hash(hex(value))
    text = ascii(value)
    if type(value) in (int, float):
        return NUMBER + text
    return text if len(text) < 40 else DATA + _hash(text)


def _hash(value: object) -> str:
    ordered = sorted(value.items()) if isinstance(value, dict) else value
    return xxhash.xxh3_64_hexdigest(ascii(ordered).encode())
