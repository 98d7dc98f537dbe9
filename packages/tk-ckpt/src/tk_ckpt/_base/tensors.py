"""Facts about tensors: their bytes, their layout, and the part of them that a rank holds."""

import ctypes
import functools
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tk_ckpt._torch import local_shard, shard_shape_and_offset, storage_id

DTYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and not str(value).startswith(("torch.qint", "torch.quint"))
}
_Everything = ctypes.c_char * (1 << 48)


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def whole(shape: tuple[int, ...]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        start = tuple(map(max, self.start, other.start))
        ends = zip(*self, *other, start, strict=True)
        shape = tuple(min(a + m, b + n) - first for a, m, b, n, first in ends)
        return Box(start, shape) if all(size > 0 for size in shape) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index of this box in an array that holds `outer`."""
        sides = zip(*self, outer.start, strict=True)
        return tuple(slice(start - base, start - base + size) for start, size, base in sides)


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory(tensor: torch.Tensor) -> memoryview:
    """Return the bytes of a contiguous CPU tensor, which the caller must keep alive.

    `Tensor.numpy()` lacks some dtypes, and bars the storage from ever being resized.
    """
    if not tensor.nbytes:
        return memoryview(bytearray())
    # One array type for all sizes, as ctypes takes 20 microseconds to make a new one.
    return memoryview(_Everything.from_address(tensor.data_ptr())).cast("B")[: tensor.nbytes]


def dim_order(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """Return the dimensions from the outermost in memory to the innermost; None if row-major."""
    if tensor.is_contiguous():
        return None
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
    return None if 0 in strides or order == sorted(order) else tuple(order)


def with_order(tensor: torch.Tensor, order: tuple[int, ...] | None) -> torch.Tensor:
    """Return a row-major tensor's values in the layout that `dim_order` described."""
    if order is None:
        return tensor
    result = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    return result.copy_(tensor)


def is_dtensor(value: object) -> bool:
    if type(value) is torch.Tensor:
        return False
    # Importing DTensor takes a second, and nobody holds one before that.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """Return the memory that this rank holds of a tensor, outside autograd."""
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    held: torch.Tensor = local_shard(tensor) if is_dtensor(tensor) else tensor
    return held.detach() if held.requires_grad or type(held) is not torch.Tensor else held


def is_real(value: Any) -> bool:
    """Tell whether a value is a tensor, and not a lazy module's placeholder for one."""
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def is_expanded(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or 0 not in (strides := tensor.stride()):
        return False
    return any(stride == 0 and size > 1 for stride, size in zip(strides, tensor.shape, strict=True))


def copy_into(live: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(live.is_inference()):
        if live.layout == torch.strided:
            if (held := local(live)).numel():
                held.copy_(local(saved))
            return
        with torch.no_grad():  # A detached sparse tensor would get indices of its own.
            if live.layout == torch.sparse_coo:
                live.sparse_resize_and_clear_(saved.shape, saved.sparse_dim(), saved.dense_dim())
            else:
                live.resize_as_sparse_(saved.to(live.device))
            live.copy_(saved.to(live.device))


def backup_of(tensor: torch.Tensor) -> torch.Tensor:
    """Copy this rank's part of a tensor, off the accelerator."""
    return local(tensor).to("cpu", copy=True)


def identity(tensor: torch.Tensor) -> Hashable:
    """Return a key that tied tensors share, for as long as they live."""
    held = local(tensor)
    if is_dtensor(tensor):
        # A rank whose shard is empty must see the same ties as the others.
        return storage_id(held), held.storage_offset(), tensor.shape, tensor.stride()
    if not held.numel():
        return id(tensor)
    flags = held.is_conj(), held.is_neg()
    # Flat, since the garbage collector soon stops tracking a tuple that holds no container.
    return held.device, held.data_ptr(), held.dtype, *flags, *held.shape, *held.stride()


def local_box(name: str, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Box:
    """Return the part of a DTensor that this rank holds."""
    dims = [getattr(placement, "dim", None) for placement in placements]
    for index, placement in enumerate(placements):
        # FSDP2 over tensor parallelism strides its shards so that each is one block after all.
        later = math.prod(
            mesh.size(other) for other in range(index + 1, len(dims)) if dims[other] == dims[index]
        )
        if placement.is_partial() or getattr(placement, "split_factor", later) != later:
            raise TypeError(
                f"'{name}' is a DTensor placed as {placement!r}, so a rank holds no single block "
                "of it. Redistribute it to Shard or Replicate."
            )
    if mesh.get_coordinate() is None:
        return Box.whole((0,) * max(len(shape), 1))
    size, start = shard_shape_and_offset(shape, mesh, placements)
    return Box(tuple(start), tuple(size))


class LocalBoxes:
    """`local_box`, worked out once for all the tensors of a model that are laid out alike."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Box] = {}

    def get(self, name: str, shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> Box:
        key = tuple(shape), id(mesh), tuple(placements)
        if key not in self._known:
            self._known[key] = local_box(name, shape, mesh, placements)
        return self._known[key]


def describe(tensor: Any) -> dict[str, Any]:
    """Return what a manifest says of a tensor, its pieces aside. Like tensors share the dict."""
    held, sharding = tensor, None
    if is_dtensor(tensor):
        held = local_shard(tensor)
        sharding = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
    device = "cpu" if held.is_cpu else held.device.type
    # A DTensor's own strides are the same on all ranks; those of a thin shard are not.
    return _facts(held.dtype, tensor.shape, device, dim_order(tensor), sharding)


@functools.lru_cache(maxsize=1024)
def _facts(
    dtype: torch.dtype, shape: torch.Size, device: str, order: Any, sharding: Any
) -> dict[str, Any]:
    facts = {"dtype": dtype_name(dtype), "shape": list(shape), "device": device}
    optional = {"order": order, "sharding": sharding}
    return facts | {name: list(value) for name, value in optional.items() if value}
