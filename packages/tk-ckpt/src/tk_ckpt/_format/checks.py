"""Checks on a manifest's fields. The manifest turns their ValueError into a report of damage."""

from typing import Any


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def counts(values: Any) -> tuple[int, ...]:
    for value in values:
        if type(value) is not int or not 0 <= value < 2**63:
            raise ValueError(f"{value!r:.40} is not a count")
    return tuple(values)
