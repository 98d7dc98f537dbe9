"""Tensors, arrays and numbers as plain Python values."""

import numbers
from collections.abc import Mapping
from typing import Any

from tk_log._base.collectives import whole

Scalar = bool | int | float | str | None


def scalar(key: str, value: Any, caller: str) -> Scalar:
    """Return `value` as a plain Python value, or raise an error that names `key`."""
    if is_array(value):
        value = only_element(key, value, caller).item()
    if value is None or type(value) in (float, int, bool):
        return value  # type: ignore[no-any-return]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Integral) and hasattr(value, "__index__"):
        return int(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return float(value)
    raise TypeError(f"{key!r} is of type {type(value).__name__}; give {caller} a number or tensor.")


def is_array(value: object) -> bool:
    # NumPy's dates and durations would pass for integers in a unit that nobody sees.
    is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
    return hasattr(value, "shape") and hasattr(value, "item") and not is_time


def only_element(key: str, array: Any, caller: str) -> Any:
    """Return a tensor or NumPy array of one element with no dimensions. It never reads it."""
    if any(length != 1 for length in array.shape):
        raise ValueError(f"{key!r} has shape {tuple(array.shape)}; reduce it to one number first.")
    array = whole(key, array, caller)
    return array.reshape(()) if array.shape else array


def require_mapping(values: object) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"values must map names to values, and not be a {type(values).__name__}.")
    for key in values:
        if not isinstance(key, str):
            raise TypeError(f"The key {key!r} is not a string; name each value with text.")
