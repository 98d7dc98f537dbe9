"""Makes batches: of a table's rows by its types, and of all else as `default_collate` does."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tk_data._torch import collate, collate_tensor_fn, default_collate_fn_map

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

_KIND = operator.attrgetter("dtype", "requires_grad")
# From this size on, copying a tensor while it is in the cache saves more than the call costs.
_EAGER_BYTES = 64 * 1024
# For a column whose file states no type, as in JSON.
_INFERRED = {
    frozenset([bool]): "bool",
    frozenset([int]): "int64",
    frozenset([float]): "float64",
    frozenset([int, float]): "float64",
}


def merge_types(tables: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return a NumPy type that holds each column's numbers in all tables, or else ""."""
    merged: dict[str, str] = {}
    for name, dtype in itertools.chain.from_iterable(table.items() for table in tables):
        if (other := merged.setdefault(name, dtype)) != dtype:
            # "int" and "uint" differ here too, since only floats hold both int64 and uint64.
            merged[name] = np.promote_types(dtype, other).name if dtype[:1] == other[:1] else ""
    return merged


def collate_rows(rows: Sequence[Mapping[str, Any]], types: Mapping[str, str]) -> dict[str, Any]:
    """Return each column of any row, with an item for each row: a tensor, or else a list."""
    names = dict.fromkeys(itertools.chain.from_iterable(rows))
    return {name: _column([row.get(name) for row in rows], types.get(name)) for name in names}


def _column(values: list[Any], dtype: str | None) -> Any:
    shape, flat = [len(values)], values
    while (kinds := frozenset(map(type, flat))) == {list} and _alike(len, flat):
        shape.append(len(flat[0]))
        flat = list(itertools.chain.from_iterable(flat))
    # NumPy would turn None into NaN, and "1" into 1. Older pyarrows give NumPy's float16.
    if not (kinds in _INFERRED or (dtype and kinds <= {np.float16})):
        return values
    if len(kinds) > 1 and any(type(value) is int and abs(value) > 2**53 for value in flat):
        return values  # A float would round it.
    try:
        return torch.from_numpy(np.array(flat, dtype or _INFERRED[kinds]).reshape(shape))
    except (OverflowError, ValueError):  # Too large for int64, or nested too deeply.
        return values


def allocate_private(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def is_plain(tensor: Any) -> bool:
    """Tell whether this is a dense CPU tensor with no subclass, gradient or quantization."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def stock_stacking() -> bool:
    """Tell whether nobody has registered another way to collate tensors."""
    return default_collate_fn_map[torch.Tensor] is collate_tensor_fn


class Collator:
    """Collates one list of `count` samples into given memory, such as a worker's slot.

    Tensors come out contiguous, with and without workers. A bare `torch.stack` may choose
    channels-last, and a convolution's bits depend on that.
    """

    def __init__(self, count: int, allocate: Allocate) -> None:
        self._count, self._allocate = count, allocate
        # For each large field of a sample: the batch's tensor, and its rows so far.
        self._fields: dict[Any, tuple[torch.Tensor, list[torch.Tensor]]] | None = None

    def absorb(self, sample: Any) -> Any:
        """Move a fresh sample's large tensors into the batch; return it with views of them."""
        if self._fields is None:
            self._fields = {
                key: (self._allocate((self._count, *value.shape), value.dtype), [])
                for key, value in _fields_of(sample).items()
                if is_plain(value) and value.nbytes >= _EAGER_BYTES and stock_stacking()
            }
        if not self._fields or not (values := _fields_of(sample)):
            return sample
        for key, (whole, rows) in self._fields.items():
            value: Any = values.get(key)
            if is_plain(value) and (value.shape, value.dtype) == (whole.shape[1:], whole.dtype):
                values[key] = whole[len(rows)].copy_(value)
                rows.append(values[key])
        if type(sample) is torch.Tensor:
            return values[None]
        return values if type(sample) is dict else type(sample)(values.values())

    def collate(self, samples: Any) -> Any:
        if not stock_stacking():
            return default_collate(samples)
        functions = {**default_collate_fn_map, torch.Tensor: self._stack, np.ndarray: _stack_arrays}
        return collate(samples, collate_fn_map=functions)

    def _stack(self, batch: Sequence[torch.Tensor], **_: Any) -> Any:
        for whole, rows in (self._fields or {}).values():
            if len(rows) == len(batch) and all(map(operator.is_, rows, batch)):
                return whole
        first = batch[0]
        if is_plain(first) and _alike(type, batch) and _alike(_KIND, batch):
            out = self._allocate((len(batch), *first.shape), first.dtype)
            return torch.stack(tuple(batch), out=out)
        return collate_tensor_fn(batch)


def _stack_arrays(batch: Sequence[Any], **options: Any) -> Any:
    """torch refuses arrays in the other byte order, such as those of FITS and of MNIST's files."""
    if not all(array.dtype.isnative for array in batch if isinstance(array, np.ndarray)):
        batch = [array.astype(array.dtype.newbyteorder("=")) for array in batch]
    return default_collate_fn_map[np.ndarray](batch, **options)


def _fields_of(sample: Any) -> dict[Any, Any]:
    if type(sample) is torch.Tensor:
        return {None: sample}
    if type(sample) in (tuple, list):
        return dict(enumerate(sample))
    return dict(sample) if type(sample) is dict else {}


def _alike(trait: Callable[[Any], Any], items: Sequence[Any]) -> bool:
    return len(set(map(trait, items))) == 1
