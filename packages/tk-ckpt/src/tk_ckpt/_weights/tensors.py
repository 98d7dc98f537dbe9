"""Checking and copying one value into one of the model's tensors."""

import functools
import math
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from tk_ckpt._weights.entries import describe
from tk_ckpt._weights.pages import Pages, is_plain


def is_dtensor(value: Any) -> bool:
    # Slow to import, and there is no DTensor until someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def identity(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for tied tensors."""
    if is_plain(tensor) and tensor.numel():
        return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def adapt(value: Any, target: torch.Tensor) -> Any:
    """Return `value` as the tensor it stands for, without reading a mapped one."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        native = value.dtype.newbyteorder("=")
        value = torch.from_numpy(np.require(value, native, ["C", "W", "E"]))
    # torch 0.3 had no tensors of zero dimensions.
    if is_plain(value) and value.shape == (1,) and not is_lazy(target) and target.ndim == 0:
        return value[0]
    return value


def misfit(value: Any, target: torch.Tensor) -> str | None:
    """Return why `value` cannot be copied into `target`, if it cannot."""
    if not isinstance(value, torch.Tensor):
        return f"{describe(value)} in the source, not a tensor"
    if is_lazy(value) or value.is_meta:
        return "a tensor without data in the source"
    if not is_lazy(target) and value.shape != target.shape:
        return f"{tuple(value.shape)} in the source, {tuple(target.shape)} in the model"
    if value.layout != target.layout:
        return f"{value.layout} in the source, {target.layout} in the model"
    if value.dtype != target.dtype and not _converts(value.dtype, target.dtype):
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


def cannot_fail(value: torch.Tensor, target: torch.Tensor) -> bool:
    """Tell whether copying a value that fits is sure to succeed."""
    if is_dtensor(target):
        target = target._local_tensor  # type: ignore[attr-defined]
    return (
        (is_plain(value) or is_dtensor(value))
        and is_plain(target)
        and (target.is_contiguous() or 0 not in target.stride())
    )


def local_parts(
    name: str, value: torch.Tensor, target: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return this rank's part of `value` and of `target`. Only a DTensor value is gathered."""
    whole: Any = value
    sharded: Any = target
    if is_dtensor(value):
        if is_dtensor(target) and _spread(value) == _spread(target):
            return whole._local_tensor, sharded._local_tensor
        whole = whole.full_tensor()
    if not is_dtensor(target):
        return whole, target
    local, mesh = sharded._local_tensor, sharded.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # This rank is not in the mesh.
        return local, local
    cuts = [
        (placement, mesh.size(axis), coordinate[axis])
        for axis, placement in enumerate(sharded.placements)
        if not placement.is_replicate()
    ]
    # FSDP2 over tensor parallelism marks its cut as strided: it comes after the later ones.
    strided = [cut for cut in cuts if hasattr(cut[0], "split_factor")]
    ordinary = [cut for cut in cuts if not hasattr(cut[0], "split_factor")]
    known = all(hasattr(placement, "dim") for placement, _, _ in cuts) and all(
        placement.split_factor == math.prod(n for p, n, _ in ordinary if p.dim == placement.dim)
        for placement, _, _ in strided
    )
    for placement, count, index in ordinary + strided if known else ():
        length = whole.shape[placement.dim]
        size = -(-length // count)  # As torch.chunk cuts.
        start = min(index * size, length)
        whole = whole.narrow(placement.dim, start, min(size, length - start))
    if not known or (whole.shape != local.shape and (whole.numel() or local.numel())):
        raise ValueError(
            f"Cannot load {name}: its placements {sharded.placements} are unsupported."
        )
    return (whole, local) if local.numel() else (local, local)


def _spread(tensor: Any) -> Any:
    return tensor.device_mesh, tensor.placements


def copy(value: torch.Tensor, target: torch.Tensor, pages: Pages) -> None:
    if not (is_plain(value) and is_plain(target)):
        target.copy_(value)
        return
    with torch.inference_mode():  # The only mode in which any tensor may be written.
        for source, destination in pages.pieces(value, target):
            destination.copy_(source)


def copy_all(pairs: list[tuple[torch.Tensor, torch.Tensor]], pages: Pages) -> None:
    # A mapping may hold the model's own tensors, under each other's names.
    targets = {identity(target): index for index, (_, target) in enumerate(pairs)}
    values = [
        value.clone() if targets.get(identity(value), index) < index else value
        for index, (value, _) in enumerate(pairs)
    ]
    for value, (_, target) in zip(values, pairs, strict=True):
        copy(value, target, pages)


def same_values(first: torch.Tensor, second: torch.Tensor, pages: Pages) -> bool:
    if identity(first) == identity(second) or not (is_plain(first) and is_plain(second)):
        return True
    for one, other in pages.pieces(first, second, last_use=False):
        other = other.to(one)
        if not (torch.equal(one, other) or ((one == other) | (one.isnan() & other.isnan())).all()):
            return False
    return True
