"""What saved enum members and records are read as. A checkpoint never supplies a class."""

import argparse
import collections
import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

from tk_ckpt._base.records import build, declared_fields

_MODULE = "checkpoint"  # What the stand-in classes give as their module.
_MOST_FIELDS = 10_000
_named_tuple: Any = collections.namedtuple  # mypy takes only literal fields.


@dataclasses.dataclass(frozen=True)
class Member:
    """A member of the enum called `enum`. A combination of flags has no name."""

    enum: str
    name: str | None
    value: Any = dataclasses.field(hash=False)

    def __repr__(self) -> str:
        return f"{self.enum}({self.value!r})" if self.name is None else f"{self.enum}.{self.name}"


def stand_in(kind: str, name: str, values: dict[str, Any]) -> Any:
    """Return a record with these values, whose class has the saved name and no methods."""
    if not all(type(key) is str and not key.startswith("__") for key in (name, *values)):
        raise ValueError(f"a {kind} has a reserved name, or one that is not text")
    return build(_class(kind, name, () if kind == "namespace" else tuple(values)), values)


def is_stand_in(value: object) -> bool:
    return type(value).__module__ == _MODULE and hasattr(type(value), "_stands_in")


@functools.lru_cache(maxsize=1024)
def _class(kind: str, name: str, fields: tuple[str, ...]) -> type:
    if len(fields) > _MOST_FIELDS:
        raise ValueError(f"a {kind} has more than {_MOST_FIELDS} fields")
    cls: Any
    if kind == "namespace":
        if name in ("Namespace", "SimpleNamespace"):
            return argparse.Namespace if name == "Namespace" else SimpleNamespace
        cls = type(name, (SimpleNamespace,), {})
    elif kind == "namedtuple":
        cls = _named_tuple("Record", fields, rename=True)
    else:
        cls = dataclasses.make_dataclass("Record", fields, kw_only=True, unsafe_hash=True)
    if declared_fields(cls) != fields:
        raise ValueError(f"the fields of a {kind} are not names")
    cls.__name__ = cls.__qualname__ = name
    cls.__module__, cls._stands_in = _MODULE, True
    return cls  # type: ignore[no-any-return]
