"""Tensors from their descriptions in a `torch.save` file, checked before torch sees them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# `expand` can describe a tensor of any size with one stored element.
MAX_EXPANDED = 2**28
_MAX_DIMENSIONS = 64

STORAGE_DTYPES = {
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
}
_COMPRESSED_LAYOUTS = {
    str(layout): layout
    for layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
}


class Storage:
    """A block of a file's bytes, which tensors are views of."""

    def __init__(self, data: torch.Tensor, dtype: torch.dtype) -> None:
        self.data, self.dtype = data, dtype


def _strided(
    storage: Any, offset: Any, size: Any, stride: Any, dtype: Any = None, flags: Any = None
) -> torch.Tensor:
    if not (
        type(storage) is Storage
        and isinstance(dtype := dtype or storage.dtype, torch.dtype)
        and not str(dtype).startswith(("torch.qint", "torch.quint"))
        and len(size) == len(stride) <= _MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 2**63 for n in (offset, *size, *stride))
    ):
        raise ValueError("its pickle has a malformed tensor")
    count, available = math.prod(size), storage.data.nbytes // dtype.itemsize
    if count == 0:
        return torch.empty(tuple(size), dtype=dtype, device="cpu")
    last = offset + sum([(n - 1) * step for n, step in zip(size, stride, strict=True)])
    if last >= available or count > max(available, MAX_EXPANDED):
        raise ValueError(f"a tensor of shape {tuple(size)} has only {available} stored elements")
    tensor: torch.Tensor = storage.data.view(dtype).as_strided(size, stride, offset)
    if flags and flags.get("conj"):
        tensor = tensor.conj()
    if flags and flags.get("neg"):
        tensor = torch._neg_view(tensor)
    return tensor


# The fifth and sixth arguments are requires_grad and the backward hooks.
def _tensor_v2(*arguments: Any) -> torch.Tensor:
    storage, offset, size, stride, _, _, *flags = arguments
    return _strided(storage, offset, size, stride, None, *flags)


def _tensor_v3(*arguments: Any) -> torch.Tensor:
    return _strided(*arguments[:4], *arguments[6:])


def _wrapped(data: Any, *_: Any) -> torch.Tensor:
    if not isinstance(data, torch.Tensor | np.ndarray):
        raise ValueError("its pickle has a malformed tensor")
    return torch.as_tensor(data, device="cpu")


def _sparse(layout: Any, parts: Any) -> torch.Tensor:
    coordinates = layout == "torch.sparse_coo"
    *tensors, size = parts[: 3 if coordinates else 4]
    if not all(type(tensor) is torch.Tensor for tensor in tensors):
        raise ValueError("its pickle has a malformed sparse tensor")
    # Copied, so that the indices stay as they were when torch checked them.
    arguments: Any = [*(tensor.clone() for tensor in tensors), size]
    if coordinates:
        return torch.sparse_coo_tensor(*arguments, device="cpu", check_invariants=True)
    return torch.sparse_compressed_tensor(
        *arguments, layout=_COMPRESSED_LAYOUTS[layout], device="cpu", check_invariants=True
    )


TENSOR_BUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "torch._utils._rebuild_tensor": _strided,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _wrapped,
    "torch._utils._rebuild_parameter_with_state": _wrapped,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "torch._utils._rebuild_device_tensor_from_numpy": _wrapped,
    "torch._utils._rebuild_xla_tensor": _wrapped,
    "torch.nn.parameter.Parameter": _wrapped,
}
