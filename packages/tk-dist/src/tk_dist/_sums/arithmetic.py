"""Elementwise operations whose bits are the same wherever an element lies."""

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    """Return half-precision floats as float32, in which their sum does not overflow."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def divide(tensor: Tensor, divisor: int, *, out: Tensor) -> Tensor:
    """Divide, with bits that do not depend on where in the tensor an element lies."""
    if divisor == 1:
        out.copy_(tensor)  # Integers stay integers.
    elif tensor.is_complex():
        # Vector and scalar code round a complex quotient differently.
        torch.div(torch.view_as_real(tensor), divisor, out=torch.view_as_real(out))
    else:
        torch.div(tensor, divisor, out=out)
    return out


def add_any(left: Tensor, right: Tensor) -> Tensor:
    """Add two tensors, either of which may be sparse and coalesced. May overwrite either."""
    if left.is_sparse and right.is_sparse:
        return (left + right).coalesce()
    return right.add_(left) if left.is_sparse else left.add_(right)
