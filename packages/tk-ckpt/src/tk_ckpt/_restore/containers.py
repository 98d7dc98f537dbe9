"""Entries that are containers of objects, such as a dict of optimizers, taken item by item."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from tk_ckpt._base import records
from tk_ckpt._base.tree import DICTS, SEQUENCES, Place, children, label, leaves, replaced
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.values import Encoder, decode
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.compare import summary
from tk_ckpt._state.objects import is_stateful
from tk_ckpt._state.per_rank import PerRank
from tk_ckpt._state.targets import Rebind


def members(
    place: Place, live: Any, rebind: Rebind, saved: Any, classes: Classes
) -> Iterator[tuple[Place, Any, Rebind]]:
    """Yield the place, live value and rebinder of each item that the live or saved one has."""
    items = dict(children(live) or ())
    if type(live) in DICTS and type(saved) in DICTS:
        items = dict.fromkeys(classes.apply(dict.fromkeys(saved), None, place), ABSENT) | items
    elif records.kind_of(live) and records.kind_of(live) == records.kind_of(saved):
        if not isinstance(live, tuple):
            items = dict.fromkeys(records.fields(saved), ABSENT) | items
    elif not (type(live) in SEQUENCES and type(saved) in SEQUENCES and len(live) == len(saved)):
        raise ValueError(
            f"'{label(place)}' is a {type(live).__name__} of {len(items)} but was saved as "
            f"{summary(saved)}. Before restore(), give it the objects that it had at the save."
        )
    holder = [live]  # A tuple or a frozen dataclass is replaced at each change.
    for key, item in items.items():
        yield (*place, key), item, rebinder(live, key, rebind, holder)


def holds_objects(value: Any) -> bool:
    return children(value) is not None and any(
        isinstance(leaf, PerRank) or is_stateful(leaf) for _, leaf in leaves(value)
    )


def below(saved: Any, keys: Place) -> Any:
    """Return the part of a saved value at these keys, or ABSENT."""
    for key in keys:
        if records.kind_of(saved):
            saved = records.fields(saved).get(key, ABSENT)
        elif type(saved) in DICTS:
            saved = saved.get(key if key in saved else _as_saved(key), ABSENT)
        else:
            inside = type(saved) in SEQUENCES and type(key) is int and key < len(saved)
            saved = saved[key] if inside else ABSENT
    return saved


def _as_saved(key: Any) -> Any:
    """Return a live dict's key as it is read back: an enum's member, say, as a `Member`."""
    return decode(Encoder().encode(key, (), key=True))


def rebinder(container: Any, key: Any, outer: Rebind, holder: list[Any] | None = None) -> Rebind:
    """Return what replaces one item. `outer` replaces the container, which `holder` holds."""
    is_record = bool(records.kind_of(container))

    def in_place(value: Any) -> None:
        if is_record:
            values = records.fields(container) | {key: value}
            records.assign(container, {k: v for k, v in values.items() if v is not ABSENT})
        elif value is ABSENT:
            del container[key]
        else:
            container[key] = value

    def by_copy(value: Any) -> None:
        assert holder is not None
        assert outer is not None
        holder[0] = replaced(holder[0], {key: value})
        outer(holder[0])

    if isinstance(container, tuple) or (is_record and records.is_frozen(container)):
        return by_copy if outer is not None and holder is not None else None
    immutable = isinstance(container, Mapping) and not isinstance(container, MutableMapping)
    return None if immutable else in_place
