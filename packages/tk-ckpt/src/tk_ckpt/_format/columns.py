"""Many small like items, as in a replay buffer, stored as a few arrays. See docs/formats.md."""

import copy
import enum
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tk_ckpt._base import records
from tk_ckpt._base.tensors import dim_order
from tk_ckpt._base.tree import ATOMS, DICTS
from tk_ckpt._format.stand_ins import Mark, stand_in

MANY = 256  # A container with more items is stored by columns, if it can be.
_LARGEST_ITEM = 64 << 10
_MOST_COLUMNS, _DEEPEST = 64, 8
_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
IMMUTABLE = (*ATOMS, bytes, tuple, np.number, np.bool_, enum.Enum, Mark)

Column = tuple[Any, ...]  # Its kind, and then what that kind has.
# A check of items of one type, and of whether they are nested in the container's items. It returns
# them, with a `Mark` for each that is saved elsewhere, or raises `UnlikeError`.
Screen = Callable[[Sequence[Any], bool], Sequence[Any]]


class UnlikeError(Exception):
    """The items have to be handled one by one."""


def pack(container: Any, items: list[Any], screen: Screen) -> Any:
    """Return a list, tuple, deque or dict with these items as a stand-in of the kind "columns"."""
    kind = type(container)
    argument = {deque: ((), getattr(container, "maxlen", None))}.get(kind, ())
    empty = defaultdict(container.default_factory) if kind is defaultdict else kind(*argument)
    keys = {"keys": _column(list(container), screen, 1)} if kind in DICTS else {}
    values = {"empty": empty, **keys, "items": _column(items, screen, 0)}
    return stand_in("columns", kind.__name__, values)


def _column(items: Sequence[Any], screen: Screen, depth: int) -> Column:
    def inner(parts: Sequence[Any]) -> Column:
        return _column(parts, screen, depth + 1)

    if depth > _DEEPEST:
        raise UnlikeError
    if not items:
        return "numbers", np.zeros(0)
    if len(set(types := list(map(type, items)))) > 1:
        return _grouped(items, types, lambda group: _column(group, screen, depth))
    likeness, items = _likeness(types[0]), screen(items, depth > 0)
    keys = [None if type(item) is Mark else likeness(item) for item in items] if likeness else []
    return _grouped(items, keys, lambda group: _like_column(group, inner))


def _grouped(items: Sequence[Any], keys: list[Any], column: Callable[[Any], Column]) -> Column:
    if (count := len(set(keys))) < 2:
        return column(items)
    if count > _MOST_COLUMNS:
        raise UnlikeError
    groups: dict[Any, list[Any]] = {}
    for key, item in zip(keys, items, strict=True):
        groups.setdefault(key, []).append(item)
    return "mixed", _indices(keys, groups), list(map(column, groups.values()))


def _likeness(kind: type) -> Callable[[Any], Any] | None:
    """Return a function that is equal for the items of one type that can share a column."""
    if kind is np.ndarray:
        return lambda array: (array.dtype, array.ndim, array.shape[1:])
    if kind is torch.Tensor:
        return lambda tensor: (tensor.dtype, tensor.ndim, tensor.shape[1:], tensor.device)
    if kind is dict:
        return lambda item: (*item, *map(type, item))
    if kind is tuple:
        return len
    return None if issubclass(kind, (list, *IMMUTABLE)) else lambda obj: tuple(records.fields(obj))


def _like_column(items: Sequence[Any], column: Callable[[Any], Any]) -> Column:
    first, kind = items[0], type(items[0])
    if kind in _NUMBERS:
        try:
            return "numbers", np.array(items, _NUMBERS[kind])
        except OverflowError:
            raise UnlikeError from None
    if isinstance(first, np.number | np.bool_) and first.dtype.kind != "m":
        return "scalars", np.array(items, kind)
    if kind in (np.ndarray, torch.Tensor):
        return _arrays(items)
    if kind in (str, bytes):
        joined = first[:0].join(items)
        data = joined.encode(errors="surrogatepass") if kind is str else joined
        return "texts" if kind is str else "slices", _counts(map(len, items)), data
    if kind is list:
        return "lists", _counts(map(len, items)), column([x for item in items for x in item])
    if (
        first is None
        or isinstance(first, enum.Enum | Mark)
        or (kind in (tuple, dict) and not first)
    ):
        choices = {None: first} if kind is dict else {item: item for item in items}
        keys = [None] * len(items) if kind is dict else items
        return "choices", _indices(keys, choices), list(choices.values())
    names: Sequence[Any]
    if kind is tuple or records.kind_of(first) == "namedtuple":
        names, rows = records.declared_fields(kind) or range(len(first)), items
    elif isinstance(first, IMMUTABLE):  # A subclass of int, say.
        raise UnlikeError
    else:
        by_name = items if kind is dict else list(map(records.fields, items))
        names, rows = list(by_name[0]), [list(item.values()) for item in by_name]
    if not 0 < len(names) <= _MOST_COLUMNS or not {*map(type, names)} <= {str, int}:
        raise UnlikeError
    parts: Any = {
        name: column(list(map(operator.itemgetter(i), rows))) for i, name in enumerate(names)
    }
    if kind in (tuple, dict):
        return f"{kind.__name__}s", parts
    return "records", stand_in(records.record_kind(kind) or "object", kind.__name__, parts)


def _arrays(items: Sequence[Any]) -> Column:
    first = items[0]
    if is_tensor := type(first) is torch.Tensor:
        if any(t.requires_grad or t.layout != torch.strided or dim_order(t) for t in items):
            raise UnlikeError
    elif first.dtype.hasobject or not first.dtype.isnative:
        raise UnlikeError
    if max(map(operator.attrgetter("nbytes"), items)) > _LARGEST_ITEM:
        raise UnlikeError
    library: Any = torch if is_tensor else np
    if not first.ndim:
        return "rows", library.stack(items)
    return "slices", _counts(item.shape[0] for item in items), library.concatenate(items)


def _counts(numbers: Any) -> Any:
    array = np.fromiter(numbers, np.int64)
    return array.astype(np.min_scalar_type(array.max()))


def _indices(keys: Sequence[Any], distinct: Any) -> Any:
    return _counts(map({key: index for index, key in enumerate(distinct)}.__getitem__, keys))


def unpack(packed: Any, class_for: Callable[[Any], type] = type) -> Any:
    """Undo `pack`, once the arrays have been read. `class_for` a stand-in builds its items."""
    items: Any = _items(packed.items, class_for)
    result = copy.copy(packed.empty)
    if type(result) is tuple:
        return tuple(items)
    if type(result) in DICTS:
        items = dict(zip(_items(packed.keys, class_for), items, strict=True))
    records.refill(result, items, type(result))
    return result


def _items(column: Any, class_for: Callable[[Any], type]) -> list[Any]:
    match column:
        case "numbers", array:
            return array.tolist()  # type: ignore[no-any-return]
        case "scalars", array:
            return list(array)
        case "rows", array:
            return [array[index, ...] for index in range(len(array))]
        case "slices" | "texts" | "lists" as kind, lengths, whole:
            if kind != "slices":
                is_text = kind == "texts"
                whole = (
                    whole.decode(errors="surrogatepass") if is_text else _items(whole, class_for)
                )
            ends = itertools.accumulate(lengths.tolist(), initial=0)
            return [whole[begin:end] for begin, end in itertools.pairwise(ends)]
        case "choices", indices, choices:
            return [{} if choices[i] == {} else choices[i] for i in indices.tolist()]
        case "mixed", indices, parts:
            rests = [iter(_items(part, class_for)) for part in parts]
            return [next(rests[index]) for index in indices.tolist()]
        case "tuples" | "dicts" | "records" as kind, parts:
            cls = class_for(parts) if kind == "records" else tuple if kind == "tuples" else dict
            parts = records.fields(parts) if kind == "records" else parts
            rows = zip(*(_items(part, class_for) for part in parts.values()), strict=True)
            if issubclass(cls, tuple):
                return list(
                    rows if cls is tuple else map(tuple.__new__, itertools.repeat(cls), rows)
                )
            dicts = [dict(zip(parts, row, strict=True)) for row in rows]
            return dicts if cls is dict else [records.build(cls, values) for values in dicts]
    raise ValueError("A checkpoint has a column of an unknown kind.")
