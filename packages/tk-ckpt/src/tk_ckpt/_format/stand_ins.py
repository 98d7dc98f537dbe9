"""What saved enum members, records and objects are read as. A checkpoint never supplies a class."""

import argparse
import collections
import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

from tk_ckpt._base.records import build, declared_fields

KINDS = ("namedtuple", "dataclass", "namespace", "object", "columns")
# An object's field for those that it holds more than `DEEP` levels down, as in a linked list.
DEEP_FIELD, DEEP = "_tk_deep", 50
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


@dataclasses.dataclass(frozen=True)
class Mark:
    """Stands where no value is stored. The kind "same" means the very object at `place`."""

    kind: str
    place: str | None = None

    def __repr__(self) -> str:
        return f"({self.kind})" if self.place is None else f"(same as {self.place})"


SKIPPED = Mark("skipped")  # A function, a lock or the like, which stays as the script made it.
DELETED = Mark("deleted")  # An attribute that the run has deleted.


def stand_in(kind: str, name: str, values: dict[str, Any]) -> Any:
    """Return a record with these values, whose class has the saved name and no methods."""
    if not all(type(key) is str and not key.startswith("__") for key in (name, *values)):
        raise ValueError(f"a {kind} has a reserved name, or one that is not text")
    return build(_class(kind, name, tuple(values) if kind in KINDS[:2] else ()), values)


def is_stand_in(cls: type) -> bool:
    return "_stands_in" in vars(cls)


@functools.lru_cache(maxsize=1024)
def _class(kind: str, name: str, fields: tuple[str, ...]) -> type:
    if len(fields) > _MOST_FIELDS:
        raise ValueError(f"a {kind} has more than {_MOST_FIELDS} fields")
    cls: Any
    if kind == "namedtuple":
        cls = _named_tuple("Record", fields, rename=True)
    elif kind == "dataclass":
        cls = dataclasses.make_dataclass("Record", fields, kw_only=True, unsafe_hash=True)
    elif kind == "namespace" and name in ("Namespace", "SimpleNamespace"):
        return argparse.Namespace if name == "Namespace" else SimpleNamespace
    else:
        cls = type(name, (SimpleNamespace,), {})
    if declared_fields(cls) != fields:
        raise ValueError(f"the fields of a {kind} are not names")
    cls.__name__ = cls.__qualname__ = name
    cls.__module__, cls._stands_in = "checkpoint", kind
    return cls  # type: ignore[no-any-return]
