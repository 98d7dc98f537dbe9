"""Giving saved enum members and records the script's own classes.

A class comes from the live state, or from a module that is running the restore or has defined
something in the state. Nothing is imported, and no constructor is called.
"""

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tk_ckpt._base import records
from tk_ckpt._base.tree import ATOMS, DICTS, Place, children, label, listing, replaced
from tk_ckpt._format.stand_ins import Member, is_stand_in

_FIX = "Define or import the class at the top level of the script that restores."


class Classes:
    def __init__(self, live: Iterable[Any]) -> None:
        self._live = live  # Searched only if the live value at the same place is no help.
        self.warnings: dict[str, str] = {}  # By the name of the class.

    def apply(self, saved: Any, live: Any, place: Place) -> Any:
        """Return `saved` with real classes. `live` is the live value at the same place, if any."""
        if type(saved) is Member:
            return self._member(saved, live, place)
        if type(saved) in (set, frozenset):
            return type(saved)(self.apply(item, None, place) for item in saved)
        items = children(saved)
        if items is None:
            return saved
        if type(saved) in DICTS and not all(type(key) in ATOMS for key in saved):
            pairs = [(self.apply(key, None, place), item) for key, item in items]
            saved = replaced(saved, {})
            saved.clear()
            for key, item in pairs:
                saved[key] = item
            items = pairs
        known = dict(children(live) or ())
        changes = {}
        for key, item in items:
            new = item if type(item) in ATOMS else self.apply(item, known.get(key), (*place, key))
            if new is not item:
                changes[key] = new
        if records.kind_of(saved):
            return self._record(saved, records.fields(saved) | changes, live, place)
        return replaced(saved, changes) if changes else saved

    def _member(self, saved: Member, live: Any, place: Place) -> enum.Enum:
        named = self._candidates(saved.enum, live, isinstance(live, enum.Enum))
        for cls in (cls for cls in named if issubclass(cls, enum.Enum)):
            if saved.name is not None and saved.name in cls.__members__:
                return cls[saved.name]
            if saved.name is None and issubclass(cls, enum.Flag):
                return cls(saved.value)
        raise ValueError(
            f"'{label(place)}' was saved as {saved!r}, but no enum with that member is at hand. "
            + _FIX
        )

    def _record(self, saved: Any, values: dict[str, Any], live: Any, place: Place) -> Any:
        name, kind = type(saved).__name__, records.kind_of(saved)
        alike = records.kind_of(live) == kind and records.fields(live).keys() == values.keys()
        if is_stand_in(saved):
            named = self._candidates(name, live, alike)
            cls = next((cls for cls in named if records.record_kind(cls) == kind), None)
        else:
            cls = type(live) if alike else type(saved)
        if cls is None:
            self.warnings.setdefault(
                name,
                f"'{label(place)}' was saved as a {name}, but no such class is at hand. It gets a "
                f"stand-in with the same fields and no methods. {_FIX}",
            )
            return records.build(type(saved), values)
        return records.build(cls, self._fitted(cls, values, live, place))

    def _fitted(self, cls: type, values: dict[str, Any], live: Any, place: Place) -> dict[str, Any]:
        """Return values for the class as it is now, which may have gained or lost fields."""
        declared = records.declared_fields(cls)
        present = records.fields(live) if type(live) is cls else {}
        new = {k: v for k, v in (_defaults(cls) | present).items() if k not in values}
        required = _required(cls)
        if missing := [name for name in required if name not in values and name not in new]:
            raise ValueError(
                f"'{label(place)}' was saved without {listing(missing)}, which {cls.__name__} now "
                "has. Give the field a default."
            )
        takes_any = cls.__dictoffset__ and not issubclass(cls, tuple)
        gone = [] if takes_any else [name for name in values if name not in declared]
        if new or gone:
            changes = [f"{listing(new)} was not saved, and stays as the script sets it"] * bool(new)
            changes += [f"the saved {listing(gone)} is dropped"] * bool(gone)
            text = f"The fields of '{label(place)}' have changed: {'; '.join(changes)}."
            self.warnings.setdefault(cls.__name__, text)
        merged = {name: value for name, value in (values | new).items() if name not in gone}
        return {name: merged[name] for name in declared if name in merged} | merged

    def _candidates(self, name: str, live: Any, renamed: bool) -> Iterator[type]:
        """Yield classes of this name; then the live value's, in case it has been `renamed`."""
        if type(live).__name__ == name and not is_stand_in(live):
            yield type(live)
        yield from self._known.get(name, ())
        if renamed and not is_stand_in(live):
            yield type(live)

    @functools.cached_property
    def _known(self) -> dict[str, list[type]]:
        found: dict[Any, None] = dict.fromkeys(
            cls for value in self._live for cls in _classes_in(value)
        )
        scopes = []
        frame = inspect.currentframe()
        while frame is not None:
            scopes.append(frame.f_globals)
            frame = frame.f_back
        scopes += [vars(sys.modules[c.__module__]) for c in found if c.__module__ in sys.modules]
        for scope in {id(scope): scope for scope in scopes}.values():
            found.update((v, None) for v in list(scope.values()) if issubclass(type(v), type))
        known: dict[str, list[type]] = {}
        for cls in found:
            is_value = issubclass(cls, enum.Enum) or records.record_kind(cls)
            if is_value and not hasattr(cls, "_stands_in"):
                known.setdefault(cls.__name__, []).append(cls)
        return known


def _classes_in(value: Any) -> Iterator[type]:
    if type(value) in ATOMS:
        return
    yield type(value)
    if type(value) in (set, frozenset) or type(value) in DICTS:
        for key in value:
            yield from _classes_in(key)
    for _, item in children(value) or ():
        yield from _classes_in(item)


def _defaults(cls: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(cls):
        return dict(getattr(cls, "_field_defaults", {}))
    missing = dataclasses.MISSING
    return {f.name: f.default for f in dataclasses.fields(cls) if f.default is not missing}


def _required(cls: Any) -> list[str]:
    """Return the fields that every instance has. One that `__init__` skips may be unset."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls) if field.init]
    return list(records.declared_fields(cls))
