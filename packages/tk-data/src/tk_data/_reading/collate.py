"""What `default_collate` does, but into given memory, such as a worker's slot."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from tk_data._torch import collate, collate_tensor_fn, default_collate_fn_map

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]

_KIND = operator.attrgetter("dtype", "requires_grad")
# From this size on, copying a tensor while it is in the cache saves more than the call costs.
_EAGER_BYTES = 64 * 1024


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
    """Collates one list of `count` samples.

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
        functions = {**default_collate_fn_map, torch.Tensor: self._stack}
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


def _fields_of(sample: Any) -> dict[Any, Any]:
    if type(sample) is torch.Tensor:
        return {None: sample}
    if type(sample) in (tuple, list):
        return dict(enumerate(sample))
    return dict(sample) if type(sample) is dict else {}


def _alike(trait: Callable[[Any], Any], items: Sequence[Any]) -> bool:
    return len(set(map(trait, items))) == 1
