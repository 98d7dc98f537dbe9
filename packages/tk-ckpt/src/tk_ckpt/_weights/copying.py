"""Checking and copying one value into one of the model's tensors."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from tk_ckpt._base.tensors import Box, is_dtensor, local, local_box
from tk_ckpt._weights.formats.mapped import MappedFiles, is_plain
from tk_ckpt._weights.formats.rebuild import describe


@dataclass(frozen=True, eq=False)
class Unread:
    """A tensor, or a box of it, that is read, joined or converted only when it is needed."""

    shape: Sequence[int]
    dtype: torch.dtype
    fetch: Callable[[Box], torch.Tensor]
    box: Box | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read(value: Any) -> Any:
    if isinstance(value, Unread):
        return value.fetch(value.box or Box.whole(tuple(value.shape)))
    return value


def whole(value: Any) -> Any:
    """Return a tensor, an array or a DTensor as one plain tensor."""
    return value.full_tensor() if is_dtensor(value) else from_numpy(read(value))


def tie(value: Any) -> Hashable:
    """Return a key that tied tensors share, also those that have no address."""
    if is_plain(value) and (address := value.data_ptr()):
        return address, value.device, value.dtype, value.shape, value.stride()
    return id(value)


def from_numpy(value: Any) -> Any:
    """Return an array of numbers as a tensor, and any other value as it is."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        # torch has neither the other byte order nor long doubles.
        code = {"g": "d", "G": "D"}.get(value.dtype.char, value.dtype.char)
        return torch.from_numpy(np.require(value, np.dtype(code), ["C", "W", "E"]))
    return value


def misfit(value: Any, target: torch.Tensor) -> str | None:
    """Return why `value` cannot be copied into `target`, if it cannot."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or is_lazy(value):
            return "a tensor without data in the source"
        if value.layout is not target.layout:
            return f"{value.layout} in the source, {target.layout} in the model"
    elif not isinstance(value, Unread):
        return f"{describe(value)} in the source, not a tensor"
    if not is_lazy(target) and value.shape != target.shape:
        return f"{tuple(value.shape)} in the source, {tuple(target.shape)} in the model"
    if value.dtype is not target.dtype and not _converts(value.dtype, target.dtype):
        return f"{value.dtype} in the source, {target.dtype} in the model"
    return None


@functools.cache
def _converts(source: torch.dtype, target: torch.dtype) -> bool:
    if source.is_complex and not target.is_complex:
        return False
    try:
        torch.empty(1, dtype=source, device="cpu").to(target)
    except RuntimeError:
        return False
    return True


def local_parts(name: str, value: Any, target: Any) -> tuple[Any, torch.Tensor]:
    """Return this rank's part of `value` and of `target`. Only a DTensor value is gathered."""
    sharding = is_dtensor(target) and (target.device_mesh, target.placements)
    if is_dtensor(value):
        if sharding == (value.device_mesh, value.placements):
            return local(value), local(target)
        value = value.full_tensor()
    if not sharding:
        return value, target
    shard = local(target)
    if not shard.numel():
        return shard, shard
    box = local_box(name, target.shape, *sharding)
    if box.shape != shard.shape:
        raise ValueError(f"Cannot load {name}: it is not sharded as {target.placements} says.")
    if isinstance(value, Unread):
        return replace(value, box=box), shard
    return value[box.within(Box.whole(value.shape))], shard


def cannot_fail(value: Any, target: torch.Tensor) -> bool:
    """Tell whether copying a value that fits is sure to succeed."""
    return (
        (is_plain(value) or isinstance(value, Unread))
        and is_plain(target)
        and (target.is_contiguous() or 0 not in target.stride())
        and (not target.is_inference() or torch.is_inference_mode_enabled())
    )


def same_values(first: Any, second: Any, mapped: MappedFiles) -> bool:
    if tie(first) == tie(second):
        return True
    first, second = read(first), read(second)
    if not (is_plain(first) and is_plain(second)):
        return True  # Each rank could compare only its own shard, and they must all agree.
    for one, other in mapped.pieces(first, second):
        other = other.to(one)
        if not (torch.equal(one, other) or ((one == other) | (one.isnan() & other.isnan())).all()):
            return False
    return True
