"""What `state` consists of, and one walk over it."""

import io
import operator
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._base import records
from tk_ckpt._base.tree import ATOMS, DICTS, SEQUENCES, Place, children
from tk_ckpt._format.columns import MANY
from tk_ckpt._format.stand_ins import DEEP
from tk_ckpt._format.values import LEAVES
from tk_ckpt._state.baseline import start_of
from tk_ckpt._state.per_rank import PerRank

_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # Flags of a class. Python's own have only the second.
_TRANSPARENT = (*records.CONTAINERS[:-1], *DICTS, types.SimpleNamespace)
_BUILT_IN = ATOMS | DICTS | SEQUENCES | {set, frozenset}
_STATELESS = (
    *(type, types.ModuleType, types.MappingProxyType, types.EllipsisType, io.IOBase, re.Pattern),
    *(torch.layout, torch.memory_format, torch.finfo, torch.iinfo, torch.Stream, torch.Event),
)
# The modules whose classes are locks, loggers, files and other tools of a script.
_TOOLS = re.compile(
    r"(_thread|threading|concurrent|multiprocessing\.synchronize|_?weakref\w*|functools|tempfile"
    r"|_?csv|logging|loguru|tqdm|rich|wandb|tensorboardX?|triton|tk_\w+"
    r"|torch\.(_C\._distributed_c10d|distributed|cuda|_ops|utils\.hooks|utils\.tensorboard))(\.|$)"
)
_MOST_WEIGHTS = 4096  # A container of more tensors is data, and no list of a model's weights.
_OTHER_PROCESSES = ("multiprocessing.", "subprocess.")


def is_stateful(value: object) -> bool:
    """Tell whether a value has a state dict, perhaps as a proxy of something that has."""
    try:
        methods = value.state_dict, value.load_state_dict  # type: ignore[attr-defined]
    except (AttributeError, LookupError):  # A config may take any attribute for a key.
        return False
    return all(map(callable, methods)) and not isinstance(value, type)


def is_from_torch_or_tk(obj: object) -> bool:
    """Tell whether the object's state dict is known to be whole, and its loading self-contained."""
    return type(obj).__module__.startswith(("torch.", "tk_"))


@records.per_class
def nature(cls: type) -> str:
    """Return how the values of a class that is no plain container are saved.

    A "leaf" is stored as it is, and an "object" by its attributes. A "tool", such as a function or
    a lock, holds no state of a run. The rest is "opaque".
    """
    if issubclass(cls, LEAVES):
        return "leaf"
    modules = [f"{base.__module__}." for base in cls.__mro__]
    if cls is object or issubclass(cls, _STATELESS) or any(map(_TOOLS.match, modules)):
        return "tool"
    if any(module.startswith(_OTHER_PROCESSES) for module in modules):
        return "opaque"
    if records.record_kind(cls) or not any(map(_has_hidden_memory, cls.__mro__)):
        return "object"
    is_function = "__call__" in vars(cls) and cls.__module__.startswith(("builtins", "numpy", "op"))
    return "tool" if is_function else "opaque"


def nature_of(value: Any) -> str:
    """Like `nature`. An iterator that has nothing left holds no state, so it counts as a tool."""
    kind = nature(type(value))
    is_iterator = kind == "opaque" and hasattr(type(value), "__next__")
    return "tool" if is_iterator and not operator.length_hint(value, 1) else kind


def _has_hidden_memory(cls: type) -> bool:
    """Tell whether a class is written in C, and keeps more in an instance than Python can see."""
    has_own_new = type(vars(cls).get("__new__")) is types.BuiltinFunctionType
    in_c = has_own_new or cls.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE
    return in_c and cls.__basicsize__ > object.__basicsize__ and cls not in _TRANSPARENT


def is_object(value: Any) -> bool:
    """Tell whether a value that has no state dict is saved by its attributes."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype == object  # type: ignore[no-any-return]
    return kind not in _BUILT_IN and nature(kind) == "object"


def contents(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what `children` does, and also a live object's attributes."""
    if (items := children(value)) is None and is_object(value):
        return records.fields(value).items()
    return items


def walk(state: Mapping[str, Any]) -> Iterator[tuple[Place, Any]]:
    """Yield all but numbers and text. A value is saved at the first place that is yielded for it.

    What is listed comes before what objects hold. Last comes what has moved in mid-run, as by
    `self.task = self.tasks[i]`, because a rerun has another object there. Each value is entered
    once. The walk enters no object that has a state dict, and of a long container it yields only
    such objects and weights.
    """
    listed: deque[tuple[Place, Any]] = deque(((name,), state[name]) for name in sorted(state))
    held: deque[tuple[Place, Any]] = deque()
    moved: deque[tuple[Place, Any]] = deque()
    entered: dict[int, Any] = {}  # Holding them keeps their ids from being used again.
    while queue := listed or held or moved:
        place, value = queue.popleft()
        if type(value) in ATOMS or (queue is not listed and len(place) > DEEP):
            continue
        if queue is held and (start := start_of(value)) and start.place not in (None, place):
            moved.append((place, value))
            continue
        yield place, value
        if isinstance(value, PerRank):
            queue.appendleft((place, value.obj))
            continue
        is_container = type(value) in DICTS or type(value) in SEQUENCES
        if id(value) in entered or (not is_container and is_stateful(value)):
            continue
        entered[id(value)], items = value, contents(value) or ()
        if is_container and len(value) > MANY:
            entered.update((id(item), item) for _, item in bulk_objects(value))
            kinds = set(map(type, value.values() if type(value) in DICTS else value))
            sought = {PerRank, torch.nn.Parameter, len(value) <= _MOST_WEIGHTS and torch.Tensor}
            kinds = {kind for kind in kinds if hasattr(kind, "state_dict") or kind in sought}
            items = [pair for pair in items if type(pair[1]) in kinds] if kinds else ()
        (queue if is_container else held).extend(((*place, key), item) for key, item in items)


def bulk_objects(value: Any) -> list[tuple[Any, Any]]:
    """Return the plain objects in a long container with their keys. Other values have none."""
    if not ((is_dict := type(value) in DICTS) or type(value) in SEQUENCES) or len(value) <= MANY:
        return []
    kinds = set(map(type, value.values() if is_dict else value)) - _BUILT_IN
    kinds = {kind for kind in kinds if nature(kind) == "object" and not issubclass(kind, tuple)}
    return [pair for pair in children(value) or () if type(pair[1]) in kinds] if kinds else []


def stateful_objects(state: Mapping[str, Any]) -> list[tuple[Place, Any]]:
    """Return the objects in `state` that have a state dict, each with its first place."""
    found: dict[int, tuple[Place, Any]] = {}
    for place, value in walk(state):
        if is_stateful(value):
            found.setdefault(id(value), (place, value))
    return list(found.values())
