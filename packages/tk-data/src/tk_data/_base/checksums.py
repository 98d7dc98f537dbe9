"""A running checksum of samples, which shows whether the data gives the same ones again.

Saved states depend on all of it. It covers only the start of a long value, to stay cheap.
"""

import array
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import numpy as np
import torch

# Of all that is exact, and of floats, whose last bits may differ on another kind of processor.
Sums = tuple[int, int]

_MOST_ELEMENTS, _MOST_ITEMS, _DEEPEST = 4096, 64, 6
# Where webdataset found a sample. The data may move.
_PLACES = frozenset({"__url__", "__local_path__"})


def parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):
        # Sorted, since a dict that was built from a set has another order in each process.
        return (value[key] for key in sorted(value, key=str) if key not in _PLACES)
    if dataclasses.is_dataclass(value):
        return (getattr(value, field.name, None) for field in dataclasses.fields(value))
    return ()


def add(sums: Sums, value: Any, depth: int = 0, parts: Callable[[Any], Any] = parts) -> Sums:
    """Return `sums` after `value`. An object of an unknown kind leaves them as they are."""
    exact, floats = sums
    if isinstance(value, torch.Tensor):
        value = _to_numpy(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind not in "biufc":
            return sums
        data = value.ravel()[:_MOST_ELEMENTS].data
        if value.dtype.kind in "fc":
            return crc32(b"%d" % value.size, exact), crc32(data, floats)
        return crc32(data, exact), floats
    if isinstance(value, int):
        return crc32(b"%x " % value, exact), floats
    if isinstance(value, float):
        return exact, crc32(value.hex().encode(), floats)
    if isinstance(value, str):
        return crc32(value[:_MOST_ELEMENTS].encode(errors="replace"), exact), floats
    if isinstance(value, bytes | bytearray):
        return crc32(value[:_MOST_ELEMENTS], exact), floats
    if isinstance(value, list | tuple) and len(value) > 8 and type(value[0]) is int:
        with contextlib.suppress(TypeError, OverflowError):  # Token ids, at the speed of C.
            return crc32(array.array("q", value[:_MOST_ELEMENTS]), exact), floats
    if depth < _DEEPEST:
        for item in itertools.islice(parts(value), _MOST_ITEMS):
            sums = add(sums, item, depth + 1, parts)
    return sums


def _to_numpy(tensor: torch.Tensor) -> Any:
    with contextlib.suppress(TypeError, RuntimeError):  # It is sparse, or NumPy lacks its type.
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
    return None
