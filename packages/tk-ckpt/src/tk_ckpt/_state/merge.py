"""Turning saved trees back into values, made of the live ones wherever those can hold them."""

import array
import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt import _torch
from tk_ckpt._base import records
from tk_ckpt._base.tensors import backup_of, copy_into, identity, is_real
from tk_ckpt._base.tree import ATOMS, DICTS, SEQUENCES, Place, children, label, leaves, listing
from tk_ckpt._common import generators
from tk_ckpt._format import columns
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.stand_ins import DEEP_FIELD, DELETED, SKIPPED, Mark, Member
from tk_ckpt._state import baseline
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.objects import contents


class Kept:
    """Stands in a saved tree for a live object that is restored by other means."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj


class _Later:
    """A value that is known only when all others are: a reference, or a tuple that holds one."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


def _now(value: Any) -> Any:
    return value.get() if type(value) is _Later else value


def build(saved: Any, live: Any, place: Place, classes: Classes | None) -> Any:
    """Return a saved tree as new values. `live` supplies only classes and functions."""
    merger = Merger(classes, {}, None)
    result = merger.merge(live, saved, place)
    merger.commit()
    result = _now(result)
    merger.close()
    return None if result is ABSENT else result


class Merger:
    """One restore's changes to data. `merge` only plans them, and `undo` takes them back.

    Args:
        classes: Without it, records and objects stay stand-ins.
        live: What a reference leads to if nothing is merged there, by place.
        writable: The places where a live tensor, array, set or deque may be overwritten. One that
            the run had replaced instead may still be in use, as what that place began as. With
            None, no live value is changed at all.
    """

    def __init__(
        self, classes: Classes | None, live: Mapping[str, Any], writable: set[Place] | None
    ) -> None:
        self._classes, self._live = classes, live
        self._in_place = writable is not None
        self._writable = set() if writable is None else writable
        self._taken: dict[Hashable, Any] = {}  # The live values that have been given a saved one.
        self._results: dict[Place, Any] = {}
        self._labeled: dict[str, Any] = {}
        self._fills: list[tuple[Any, dict[Any, Any], Any]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any, Any]] = []  # With the old and the new state.
        self._undo: list[Callable[[], object]] = []

    def merge(self, live: Any, saved: Any, place: Place) -> Any:
        """Return what `place` will hold after `commit`, for `resolve`. It may be ABSENT."""
        kind = type(saved)
        if kind in ATOMS:
            return saved
        if kind is Kept:
            return saved.obj
        if kind is Member:
            return self._classes.member(saved, live, place) if self._classes else saved
        if kind is Mark:
            if saved.place is None:
                return ABSENT if saved == DELETED else live
            return _Later(lambda: self._referent(saved.place, live))
        if kind in DICTS or kind in SEQUENCES or kind in (set, frozenset):
            result = self._container(live, saved, place)
        elif (record := records.kind_of(saved)) == "columns":
            result = self._columns(live, saved, place)
        elif record:
            result = self._record(live, saved, place)
        else:
            result = self._leaf(live, saved, place) if self._in_place else saved
        self._results[place] = result
        return result

    resolve = staticmethod(_now)

    def commit(self) -> None:
        """Fill the containers and objects, and set the generators. Tensors wait for `flush`."""
        self._labeled = {}
        for target, items, versions in self._fills:
            if id(target) in self._taken:
                old = dict.fromkeys(target) if type(target) is set else dict(contents(target) or ())
                self.on_undo(_fill, target, old, _torch.metadata(target) if versions else None)
            _fill(target, {_now(key): _now(item) for key, item in items.items()}, versions)
        self._fills = []
        self._set_generators()

    def flush(self, *, undoable: bool) -> None:
        copies, self._copies = self._copies, []
        for live, saved in copies:
            write: Any = np.copyto if type(live) is np.ndarray else copy_into
            if undoable:
                self.on_undo(write, live, live.copy() if write is np.copyto else backup_of(live))
            write(live, saved)

    def _set_generators(self) -> None:
        for generator, _, state in self._generators:
            generators.set_state(generator, state)

    def on_undo(self, function: Callable[..., object], *arguments: Any) -> None:
        self._undo.append(functools.partial(function, *arguments))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._generators = [(live, old, old) for live, old, _ in reversed(self._generators)]

    def close(self) -> None:
        """Drop what refers back to this object, so that the saved tensors are freed at once."""
        self._set_generators()  # An object's loading code may have drawn from them.
        self._results, self._labeled, self._fills = {}, {}, []

    def reserve(self, live: torch.Tensor, saved: Any, *, copy: bool) -> None:
        """Note that a tensor gets this value, so that no other is copied into it."""
        self._taken[_key(live)] = saved
        if copy:
            self._copies.append((live, saved))

    def _take(self, live: Any, place: Place) -> bool:
        """Claim a live value. One that is in two places, as in `[[]] * 2`, is filled only once."""
        if not self._in_place or (id(live) in self._taken and len(place) > 1):
            return False
        self._taken[id(live)] = live
        return True

    def _referent(self, place: str, live: Any) -> Any:
        self._labeled = self._labeled or {label(at): value for at, value in self._results.items()}
        return _now(self._labeled[place]) if place in self._labeled else self._live.get(place, live)

    def _items(self, live: Any, items: Any, place: Place) -> dict[Any, Any]:
        """Merge the keys and items of a container, or the fields of a record."""
        known, result = dict(contents(live) or ()), {}
        for key, item in items:
            live_key = key
            if type(key) is Mark:
                key, live_key = self.merge(ABSENT, key, place), self._live.get(key.place or "")
            elif type(key) not in ATOMS and not _is_flat(key):
                key = live_key = build(key, next(iter(known), None), place, self._classes)
            if type(item) not in ATOMS:
                now = known.get(live_key, ABSENT)
                needs_code = type(item) is defaultdict or records.kind_of(item) == "object"
                if now is ABSENT and needs_code and getattr(live, "default_factory", None):
                    now = live.default_factory()
                item = self.merge(now, item, (*place, live_key))
            result[key] = item
        return result

    def _container(self, live: Any, saved: Any, place: Place, items: Any = None) -> Any:
        kind = type(saved)
        if kind in (set, frozenset):
            items = self._items(ABSENT, dict.fromkeys(saved).items(), place)
        elif items is None:
            items = self._items(live, children(saved), place)
        if kind in (tuple, frozenset):
            return _immutable(kind, [*(items.values() if kind is tuple else items)])
        fits = type(live) is kind or (len(place) == 1 and {type(live), kind} <= DICTS)
        fits = fits and (kind not in (set, deque) or place in self._writable)
        target = live if fits and self._take(live, place) else saved
        self._fills.append(
            (target, items, _torch.metadata(saved) if type(target) is kind else None)
        )
        return target

    def _columns(self, live: Any, saved: Any, place: Place) -> Any:
        """Build the items straight from the columns, unless they need a look one by one."""
        present = [item for _, item in children(live) or ()]

        def class_for(columns_of: Any) -> type:
            if self._classes is None:
                return type(columns_of)
            cls = self._classes.of(columns_of, present[0] if present else None, place)
            if records.declared_fields(cls) not in ((), tuple(records.fields(columns_of))):
                raise columns.UnlikeError
            return cls

        with contextlib.suppress(columns.UnlikeError):
            is_plain = not any(type(leaf) in (Mark, Member) for _, leaf in leaves(saved))
            if is_plain and _are_immutable(present):
                items = dict(children(value := columns.unpack(saved, class_for)) or ())
                if not _are_immutable(items.values()):  # Other places may refer to them.
                    self._results.update(((*place, key), item) for key, item in items.items())
                return self._container(live, value, place, items)
        return self.merge(live, columns.unpack(saved), place)

    def _record(self, live: Any, saved: Any, place: Place) -> Any:
        cls = self._classes.of(saved, live, place) if self._classes else type(saved)
        values = self._items(live, (fields := records.fields(saved)).items(), place)
        values.pop(DEEP_FIELD, None)  # References lead to its items.
        if self._classes and records.kind_of(saved) != "object":
            values = self._classes.fitted(cls, values, live, place)
        elif type(live) is cls:
            values |= _left_to_the_script(live, values)
        if issubclass(cls, tuple):
            return _immutable(functools.partial(tuple.__new__, cls), [*values.values()])
        is_frozen = getattr(getattr(cls, "__dataclass_params__", None), "frozen", False)
        fits = type(live) is cls and not is_frozen
        if fits and cls is np.ndarray:
            fits = (live.dtype, live.shape) == (object, values["shape"])
        elif fits and issubclass(cls, array.array):
            fits = live.typecode == values["typecode"]
        target = live if fits and self._take(live, place) else records.blank(cls, values)
        lost = [k for k, v in values.items() if v is ABSENT and fields.get(k) == SKIPPED]
        if lost and target is not live and self._classes:
            self._classes.warnings.setdefault(
                cls.__name__,
                f"'{label(place)}' comes back without {listing(lost)}, as functions, locks and "
                f"files are not saved. Make the {cls.__name__} before restore().",
            )
        self._fills.append((target, values, None))
        return target

    def _leaf(self, live: Any, saved: Any, place: Place) -> Any:
        if generators.is_generator(live) and (state := state_for(live, saved)) is not None:
            self._generators.append((live, generators.get_state(live), state))
            return live
        if place not in self._writable:
            return saved
        if is_real(live) and isinstance(saved, torch.Tensor):
            fits = (live.shape, live.layout) == (saved.shape, saved.layout)
            if not fits or self._taken.setdefault(_key(live), saved) is not saved:
                return saved.to(live.device)
        elif not (
            type(live) is type(saved) is np.ndarray
            and (live.shape, live.dtype, True) == (saved.shape, saved.dtype, live.flags.writeable)
            and self._take(live, place)
        ):
            return saved
        self._copies.append((live, saved))
        return live


def state_for(generator: Any, saved: Any) -> Any:
    """Return the state that a saved value has for a live generator, or None if it is no such."""
    if isinstance(generator, torch.Generator) and isinstance(saved, torch.Tensor):
        return saved
    kind = generators.is_generator(saved) and generators.generator_kind(saved)
    return generators.get_state(saved) if kind == generators.generator_kind(generator) else None


def _left_to_the_script(live: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Return an object's device, and the attributes that the script has given it since the save."""
    start = baseline.start_of(live)
    return {
        name: value
        for name, value in records.fields(live).items()
        if type(value) is torch.device
        or (name not in saved and (start is None or name in start.attributes))
    }


def _is_flat(key: Any) -> bool:
    return type(key) is tuple and ATOMS.issuperset(map(type, key))


def _are_immutable(items: Any) -> bool:
    return all(issubclass(kind, columns.IMMUTABLE) for kind in set(map(type, items)))


def _immutable(make: Callable[[Any], Any], items: list[Any]) -> Any:
    def get() -> Any:
        return make(None if (item := _now(one)) is ABSENT else item for one in items)

    return _Later(functools.cache(get)) if _Later in map(type, items) else get()


def _key(tensor: torch.Tensor) -> Hashable:
    return identity(tensor) if tensor.layout == torch.strided else id(tensor)


def _fill(target: Any, items: dict[Any, Any], versions: Any) -> None:
    kind = type(target)
    if kind in (list, deque):
        records.refill(target, [None if item is ABSENT else item for item in items.values()], kind)
        return
    items = {key: item for key, item in items.items() if item is not ABSENT and key is not ABSENT}
    if kind is set or kind in DICTS:
        records.refill(target, items, kind)
    else:
        records.assign(target, items)
    if versions is not None:
        _torch.set_metadata(target, versions)
