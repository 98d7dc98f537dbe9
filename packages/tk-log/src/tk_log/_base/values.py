"""What may be logged, and how it is shown."""

import numbers
from collections.abc import Mapping
from typing import Any

Scalar = bool | int | float | str | None

_PLAIN = (float, int, str, bool, type(None))


def scalar(key: object, value: Any) -> Scalar:
    """Return `value` as a plain Python value, or raise an error that names `key`."""
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if hasattr(value, "shape") and hasattr(value, "item"):
        value = only_element(key, value).item()
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(
        f"{key!r} is of type {type(value).__name__}, which cannot be logged; "
        "give one number, a tensor with one element, text or None for each key."
    )


def only_element(key: object, array: Any) -> Any:
    """Return a tensor or NumPy array of one element with no dimensions. It never reads it."""
    if hasattr(array, "full_tensor"):  # A DTensor, such as a gradient norm under FSDP2.
        array = array.full_tensor()
    if not array.shape:
        return array
    if any(length != 1 for length in array.shape):
        raise ValueError(
            f"{key!r} has shape {tuple(array.shape)}, but must be one number; "
            "reduce it first, for example with .mean()."
        )
    return array.reshape(())


def require_mapping(values: object) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"values must map names to values, as in {{'loss': 0.5}}; got {type(values).__name__}."
        )
    for key in values:
        if not isinstance(key, str):
            raise TypeError(f"The key {key!r} is not a string; name each value with text.")


def printable(text: str) -> str:
    """Spell out control characters, so that text can neither steer a terminal nor break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def brief(value: object) -> str:
    """Return a value as short, printable text."""
    if isinstance(value, float):
        return format(value, ".0f" if 1e4 <= abs(value) < 1e12 else ".5g")
    return printable(str(value))
