"""Walking nested containers and records, and naming places in them."""

import contextlib
import copy
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tk_ckpt._base import records

Place = tuple[Any, ...]  # An entry's name, then the keys and indices below it.

MAX_DEPTH = 100
ATOMS = frozenset({type(None), bool, int, float, str})
DICTS = frozenset({dict, OrderedDict, Counter, defaultdict})
SEQUENCES = frozenset({list, tuple, deque})


def label(place: Place) -> str:
    """Return a name such as `optimizer/state/0/exp_avg`."""
    text = "/".join(map(str, place))
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def listing(items: Iterable[object], most: int = 5) -> str:
    """Join the first few items for a message."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def check_depth(place: Place) -> None:
    if len(place) > MAX_DEPTH:
        raise ValueError(
            f"'{label(place[:4])}/...' contains itself or is nested more than {MAX_DEPTH} levels "
            "deep. Flatten it."
        )


@contextlib.contextmanager
def blaming(place: Place) -> Iterator[None]:
    """Add the entry's name to an exception from the user's own code, and keep its type."""
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"Entry '{label(place)}': {error.args[0]}",)
        else:
            error.add_note(f"Raised by the entry '{label(place)}'.")
        raise


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's keys, indices or fields with its items, or None for anything else."""
    if type(value) in DICTS:
        return value.items()  # type: ignore[no-any-return]
    if type(value) in SEQUENCES:
        return enumerate(value)
    return records.fields(value).items() if records.kind_of(value) else None


def below(value: Any, keys: Place, default: Any) -> Any:
    """Return the part of a value at these keys, indices or fields."""
    for key in keys:
        if type(value) in SEQUENCES:
            value = value[key] if type(key) is int and key < len(value) else default
        else:
            items = value if type(value) in DICTS else dict(children(value) or ())
            value = items.get(key, default)
    return value


def replaced(container: Any, changes: dict[Any, Any]) -> Any:
    """Return a copy of a container in which some keys, indices or fields have other items."""
    if records.kind_of(container):
        return records.build(type(container), records.fields(container) | changes)
    # A copy keeps a state dict's `_metadata`, a default factory and a deque's length.
    result = list(container) if type(container) is tuple else copy.copy(container)
    for key, item in changes.items():
        result[key] = item
    return tuple(result) if type(container) is tuple else result


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield everything in `value` but containers, numbers, strings and None."""
    items = children(value)
    if items is None:
        if type(value) not in ATOMS:
            yield place, value
        return
    check_depth(place)
    for key, item in items:
        if type(item) not in ATOMS:
            yield from leaves(item, (*place, key))


def map_leaves(function: Callable[[Place, Any], Any], value: Any, place: Place = ()) -> Any:
    """Copy the containers of `value`, with `function(place, leaf)` for each of its `leaves`."""
    items = children(value)
    if items is None:
        return value if type(value) in ATOMS else function(place, value)
    check_depth(place)
    others = ((key, item) for key, item in items if type(item) not in ATOMS)
    return replaced(value, {key: map_leaves(function, item, (*place, key)) for key, item in others})
