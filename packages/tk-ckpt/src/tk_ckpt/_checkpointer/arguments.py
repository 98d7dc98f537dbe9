"""Checking what users pass to a Checkpointer."""

import math
import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from tk_ckpt._save.retention import Best


def count(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} must be an integer.")
    if not least <= (number := operator.index(value)) < 2**63:
        raise ValueError(f"{name}={value!r} must be at least {least}, and below 2**63.")
    return number


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value, least=1)


def seconds(name: str, value: Any) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} must be a number or None.")
    if not float(value) > 0:
        raise ValueError(f"{name}={value!r} must be above 0, or None.")
    return float(value)


def names(value: Any) -> list[str]:
    """Return the entries that `skip` names."""
    found = [value] if isinstance(value, str) else list(value or ())
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f'skip={value!r:.80} must be names of entries, as in ["optimizer"].')
    return found


def best(value: Any) -> Best | None:
    if value is None:
        return None
    match value:
        case [str(name), "max" | "min" as mode]:
            return Best(name, mode, 1)
        case [str(name), "max" | "min" as mode, kept]:
            return Best(name, mode, count(f"best={value!r}: the count", kept, least=1))
    raise ValueError(
        f'best={value!r} must be a metric\'s name, "max" or "min", and optionally how many to '
        'keep, as in ("accuracy", "max") or ("loss", "min", 3).'
    )


def metrics(given: Any, best: Best | None) -> dict[str, Any]:
    """Return the metrics as built-in numbers and text."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise TypeError(f'metrics={given!r} must map names to numbers, as in {{"loss": 0.5}}.')
    result = {}
    for name, value in given.items():
        is_array = isinstance(value, torch.Tensor | np.ndarray | np.generic)
        value = value.item() if is_array and math.prod(value.shape) == 1 else value
        allowed = (bool, int, float) if best and name == best.metric else (bool, int, float, str)
        if not isinstance(name, str) or (value is not None and type(value) not in allowed):
            raise TypeError(f"The metric {name!r} must be one number by name, not {value!r:.80}.")
        result[name] = value
    return result
