"""Where two saved values differ."""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tk_ckpt._base import records
from tk_ckpt._base.tensors import dtype_name
from tk_ckpt._base.tree import DICTS, SEQUENCES, Place
from tk_ckpt._common import generators
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.tensor_info import Stored

# Says how two tensors of one dtype and shape differ, or returns None.
CompareTensors = Callable[[Stored, Stored], str | None]


def summary(value: Any) -> str:
    """Describe a value in a few words."""
    if value is ABSENT:
        return "absent"
    if isinstance(value, Stored):
        if value.generator:
            return f"torch.Generator({value.generator})"
        if value.kind.startswith(("ndarray", "sparse")):
            return value.kind
        kind = dtype_name(value.dtype) if value.kind == "tensor" else value.kind
        return f"{kind} {[*value.shape]}"
    if type(value) in DICTS or type(value) in SEQUENCES:
        return f"{type(value).__name__} of {len(value)}"
    if records.kind_of(value) == "columns":
        return f"{type(value).__name__} by columns"
    if records.kind_of(value):
        return f"{type(value).__name__} of {len(records.fields(value))} fields"
    if generators.is_generator(value):
        return str(generators.generator_kind(value))
    if type(value) is int and value.bit_length() > 128:
        return f"int of {value.bit_length()} bits"
    try:
        text = repr(value)
    except ValueError:  # It holds an int of more digits than Python prints.
        text = type(value).__name__
    return text if len(text) <= 60 else f"{text[:57]}..."


def _bits(value: Any) -> Any:
    """Return something whose == tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to NaN."""
    kind = type(value)
    if kind in (float, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if kind in (tuple, set, frozenset):
        return kind, (tuple if kind is tuple else frozenset)(map(_bits, value))
    if records.kind_of(value):
        return kind.__name__, _bits(tuple(records.fields(value).items()))
    return kind, repr(value) if kind is itertools.count else value


def _stream(generator: Any) -> Any:
    """Return a generator's state, less a seed that has not been used to spawn others."""
    state = generators.get_state(generator)
    if isinstance(state, dict) and not (state.get("seed_seq") or {}).get("n_children_spawned"):
        state.pop("seed_seq", None)  # NumPy's `jumped()` gives a generator a random one.
    return state


def differences(
    a: Any, b: Any, place: Place, tensors: CompareTensors
) -> Iterator[tuple[Place, str]]:
    """Yield each place whose bits differ, and how. The order of a dict's keys does not count."""
    if isinstance(a, Stored) and isinstance(b, Stored):
        if (a.kind, a.dtype, a.shape) != (b.kind, b.dtype, b.shape):
            yield place, f"{summary(a)} vs {summary(b)}"
        elif how := tensors(a, b):
            yield place, how
    elif type(a) in DICTS and type(b) is type(a):
        left, right = ({_bits(key): (key, item) for key, item in v.items()} for v in (a, b))
        for bits, (key, _) in (left | right).items():
            x, y = (side.get(bits, (key, ABSENT))[1] for side in (left, right))
            yield from differences(x, y, (*place, key), tensors)
    elif type(a) in SEQUENCES and type(b) is type(a) and len(a) == len(b):
        for index, (x, y) in enumerate(zip(a, b, strict=True)):
            yield from differences(x, y, (*place, index), tensors)
    elif records.kind_of(a) and records.kind_of(b) and type(a).__name__ == type(b).__name__:
        yield from differences(records.fields(a), records.fields(b), place, tensors)
    elif generators.is_generator(a) and summary(a) == summary(b) and type(a) is type(b):
        if _stream(a) != _stream(b):
            yield place, f"{summary(a)} in another state"
    elif type(a) is not type(b) or type(a) in SEQUENCES or _bits(a) != _bits(b):
        yield place, f"{summary(a)} vs {summary(b)}"
