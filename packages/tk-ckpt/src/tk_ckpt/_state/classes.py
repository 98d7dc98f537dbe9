"""Finding the script's own classes for saved enum members, records and objects.

A class comes from the live state, or from a module that is running the restore or has defined
something in the state. Nothing is imported, and no constructor is called.
"""

import array
import contextlib
import dataclasses
import enum
import functools
import inspect
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._base import records
from tk_ckpt._base.tree import Place, label, listing
from tk_ckpt._format.stand_ins import Member, is_stand_in
from tk_ckpt._state.objects import is_object, is_stateful, nature, walk

_FIX = "Define or import the class at the top level of the script that restores."


class Classes:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state  # Searched only if the live value at the same place is no help.
        self._met: dict[str, type] = {"ndarray": np.ndarray, "array": array.array}
        self.warnings: dict[str, str] = {}  # By the name of the class.

    def member(self, saved: Member, live: Any, place: Place) -> enum.Enum:
        def fits(cls: type) -> bool:
            if not issubclass(cls, enum.Enum):
                return False
            return saved.name in cls.__members__ if saved.name else issubclass(cls, enum.Flag)

        cls: Any = self._find(saved.enum, fits, live, renamed=True)
        if cls is None:
            raise ValueError(
                f"'{label(place)}' was saved as {saved!r}, but no enum with that member is at "
                f"hand. {_FIX}"
            )
        return cls[saved.name] if saved.name else cls(saved.value)  # type: ignore[no-any-return]

    def of(self, saved: Any, live: Any, place: Place) -> type:
        """Return the class for a saved record or object. `live` is the value at its place."""
        name, kind = type(saved).__name__, records.kind_of(saved)

        def fits(cls: type) -> bool:
            if kind != "object" or is_stand_in(cls):
                return records.record_kind(cls) == kind and not is_stand_in(cls)
            # A `__del__` would run on attributes that come from a file.
            is_safe = cls is type(live) or not hasattr(cls, "__del__")
            return cls is np.ndarray or (
                is_safe and nature(cls) == "object" and not issubclass(cls, tuple)
            )

        alike = (is_object(live) or records.kind_of(live)) and not is_stateful(live)
        alike = alike and records.fields(live).keys() == records.fields(saved).keys()
        if not is_stand_in(type(saved)):
            return type(live) if alike and fits(type(live)) else type(saved)
        if (cls := self._find(name, fits, live, renamed=bool(alike))) is None:
            self.warnings.setdefault(
                name,
                f"'{label(place)}' was saved as a {name}, but no such class is at hand. It gets a "
                f"stand-in with no methods, or stays as it is in a module. {_FIX}",
            )
        return cls or type(saved)

    def fitted(self, cls: type, values: dict[str, Any], live: Any, place: Place) -> dict[str, Any]:
        """Return values for a record's class as it is now, which may have gained or lost fields."""
        declared = records.declared_fields(cls)
        present = records.fields(live) if type(live) is cls else {}
        new = {k: v for k, v in (_defaults(cls) | present).items() if k not in values}
        if missing := [name for name in _required(cls) if name not in values | new]:
            raise ValueError(
                f"'{label(place)}' was saved without {listing(missing)}, which {cls.__name__} now "
                "has. Give the field a default."
            )
        takes_any = cls.__dictoffset__ and not issubclass(cls, tuple)
        gone = [] if takes_any else [name for name in values if name not in declared]
        if new or gone:
            self.warnings.setdefault(
                cls.__name__,
                f"The fields of '{label(place)}' have changed: the new {[*new]} stay as the script "
                f"sets them, and the saved {gone} are dropped.",
            )
        merged = {name: value for name, value in (values | new).items() if name not in gone}
        return {name: merged[name] for name in declared if name in merged} | merged

    def _find(self, name: str, fits: Any, live: Any, *, renamed: bool) -> type | None:
        """Return a class of this name; or else the live value's, in case it has been `renamed`."""
        for cls in (type(live), self._met.get(name)):
            if cls is not None and cls.__name__ == name and fits(cls):
                self._met[name] = cls
                return cls
        return next(filter(fits, [*self._known.get(name, ()), *[type(live)] * renamed]), None)

    @functools.cached_property
    def _known(self) -> dict[str, list[type]]:
        """The classes in `state`, those that they refer to, and those at the top of modules."""
        values = [value for _, value in walk(self._state)]
        models = [value for value in values if isinstance(value, torch.nn.Module)]
        holders = [*filter(is_stateful, values), *(m for model in models for m in model.modules())]
        inside = {str(i): getattr(holder, "__dict__", None) for i, holder in enumerate(holders)}
        values += [*holders, *(value for _, value in walk(inside))]
        used = list(dict.fromkeys(base for value in values for base in type(value).__mro__))
        values += [*used, *(part for cls in used for part in _members(cls))]
        scopes = [frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe())]
        scopes += [vars(sys.modules[c.__module__]) for c in used if c.__module__ in sys.modules]
        values += [v for scope in {id(s): s for s in scopes}.values() for v in list(scope.values())]
        known: dict[str, list[type]] = {}
        for cls in dict.fromkeys(value for value in values if issubclass(type(value), type)):
            known.setdefault(cls.__name__, []).append(cls)
        return known


def _members(cls: type) -> Iterator[Any]:
    """Yield a class's attributes, and what its methods use of the function that defined it."""
    for member in vars(cls).values():
        yield member
        for cell in member.__closure__ or () if type(member) is types.FunctionType else ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents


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
