"""Sparse tensors, stored as one run of bytes: the indices, and then the values."""

import math
from typing import Any

import torch

from tk_ckpt import _torch
from tk_ckpt._base.tensors import DTYPES, dtype_name
from tk_ckpt._format.tensor_info import Sparse, Stored

_LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}
_NAMES = {layout: name for name, layout in _LAYOUTS.items()}
_ALIGNMENT = 16  # That of the widest dtype.


def is_sparse(tensor: torch.Tensor) -> bool:
    return tensor.layout in _NAMES


def pack(tensor: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return a sparse tensor's bytes, on its device, and the fields that describe them.

    Duplicate indices stay. Summing them, as `coalesce()` does, would change later results.
    """
    tensor, layout = tensor.detach(), _NAMES[tensor.layout]
    parts: tuple[torch.Tensor, ...]
    if layout == "coo":
        parts = _torch.coo_parts(tensor)
    elif layout in ("csr", "bsr"):
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
    else:
        parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    described = [{"dtype": dtype_name(part.dtype), "shape": list(part.shape)} for part in parts]
    packed = torch.zeros(_size(described), dtype=torch.uint8, device=tensor.device)
    for view, part in zip(_views(packed, described), parts, strict=True):
        view.copy_(part)
    fields = {"layout": layout, "shape": list(tensor.shape), "parts": described}
    return packed, fields | ({"coalesced": tensor.is_coalesced()} if layout == "coo" else {})


def unpacking(stored: Stored, fields: dict[str, Any]) -> Stored:
    """Return the marker for a sparse tensor whose bytes are `stored`."""
    layout, parts, shape = _LAYOUTS[fields["layout"]], fields["parts"], tuple(fields["shape"])
    sizes = [*shape, *(size for part in parts for size in part["shape"])]
    if not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError(f"the sparse tensor '{stored.name}' has an impossible shape")
    if (stored.dtype, stored.shape) != (torch.uint8, (_size(parts),)):
        raise ValueError(f"the sparse tensor '{stored.name}' has the wrong size")

    def unpack(packed: torch.Tensor) -> torch.Tensor:
        arrays: Any = [view.clone() for view in _views(packed, parts)]
        # An index out of range would corrupt memory later, so torch checks them now.
        options: Any = {"size": shape, "device": "cpu", "check_invariants": True}
        try:
            if layout == torch.sparse_coo:
                return torch.sparse_coo_tensor(*arrays, is_coalesced=coalesced, **options)
            return torch.sparse_compressed_tensor(*arrays, layout=layout, **options)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"The sparse tensor '{stored.name}' is invalid: {error}") from error

    coalesced, dtype = bool(fields.get("coalesced")), DTYPES[parts[-1]["dtype"]]
    marker = stored.becoming(f"sparse {fields['layout']} {dtype_name(dtype)} {[*shape]}", unpack)
    marker.sparse = Sparse(layout, dtype, shape)
    return marker


def _nbytes(part: dict[str, Any]) -> int:
    return int(math.prod(part["shape"]) * DTYPES[part["dtype"]].itemsize)


def _size(parts: list[dict[str, Any]]) -> int:
    return sum(nbytes + -nbytes % _ALIGNMENT for nbytes in map(_nbytes, parts))


def _views(packed: torch.Tensor, parts: list[dict[str, Any]]) -> list[torch.Tensor]:
    return [
        packed[_size(parts[:index]) :][: _nbytes(part)]
        .view(DTYPES[part["dtype"]])
        .view(part["shape"])
        for index, part in enumerate(parts)
    ]
