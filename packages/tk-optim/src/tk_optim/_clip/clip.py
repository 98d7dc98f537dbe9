"""Clipping gradients by their total norm."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._clip.norms import total_norm
from tk_optim._config import number
from tk_optim._tensors import mesh_of
from tk_optim._torch import local

_HALVES = (torch.float16, torch.bfloat16)


@torch.no_grad()
def clip_grads(
    parameters: nn.Module | Tensor | Iterable[Tensor], max_norm: float = 35, norm_type: float = 2
) -> Tensor | None:
    """Scale gradients in place so that their total norm is at most `max_norm`.

    Returns the norm before clipping as a plain tensor of float32 or wider, or `None` if there is
    no gradient. If the norm is not finite, the gradients stay as they are. `max_norm=math.inf`
    only measures. Nothing waits for the device, unless gradients are sparse or partly on the CPU.

    With DTensor gradients (FSDP2), all ranks must call this, and all get the same norm. The 1-,
    2- and infinity norms have the same bits however the gradients are sharded.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> clip_grads([weight], max_norm=1), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    limit, order = number(max_norm, "max_norm"), number(norm_type, "norm_type")
    if limit <= 0 or order <= 0:
        raise ValueError(f"{max_norm=} and {norm_type=} must be above 0. Both may be math.inf.")
    if isinstance(parameters, nn.Module | Tensor):
        parameters = [parameters] if isinstance(parameters, Tensor) else parameters.parameters()

    # Multi-tensor kernels take one device and dtype at a time.
    plain, sharded = defaultdict(list), defaultdict(list)
    for parameter in dict.fromkeys(parameters):  # A tied one must not be counted or scaled twice.
        grad: Any = parameter.grad
        if grad is None:
            continue
        if type(grad) is not Tensor and mesh_of(grad) is not None:
            sharded[grad.device_mesh, grad.placements, grad.dtype].append(grad)
            continue
        if grad.layout is not torch.strided:
            if grad.is_sparse:  # Entries of one index must be added before they are squared.
                grad = parameter.grad = grad.coalesce()
            grad = grad.values()
        plain[grad.device, grad.dtype].append(grad)
    if not plain and not sharded:
        return None

    norm = total_norm(plain.values(), sharded.values(), order)
    if limit == torch.inf:
        return norm

    batches = [*plain.values(), *([local(grad) for grad in grads] for grads in sharded.values())]
    clipping = (norm > limit) & (norm < torch.inf)
    # The 1e-6 is torch's, so that the result is that of `clip_grad_norm_`.
    scale = torch.where(clipping, limit / (norm + 1e-6), 1.0)
    for grads in batches:
        _scale(grads, scale)
    if halves := [grads for grads in batches if grads[0].dtype in _HALVES]:
        # Rounding to so few bits can leave the norm above the limit. If so, move each element to
        # the next value toward zero, which is what a factor of 1 - eps / 2 does.
        too_large = clipping & (total_norm(plain.values(), sharded.values(), order) > limit)
        for grads in halves:
            factor = torch.where(too_large, 1 - torch.finfo(grads[0].dtype).eps / 2, 1.0)
            _torch.foreach_mul_(grads, factor.to(grads[0]))
    return norm


def _scale(grads: list[Tensor], scale: Tensor) -> None:
    if grads[0].is_complex():  # Even times 1, a complex infinity would turn into NaN.
        grads = [torch.view_as_real(grad.conj() if grad.is_conj() else grad) for grad in grads]
    scale = scale.to(grads[0].device)
    if scale.is_cpu and grads[0].dtype != torch.float16:
        _torch.foreach_mul_(grads, scale)
    elif grads[0].dtype in _HALVES:
        # A scale without dimensions would first be rounded to the gradients' dtype: by up to 0.4%
        # in bfloat16, and perhaps to 0 in float16. With one, the product is taken in float32.
        vector = scale.reshape(1)
        _torch.foreach_mul_(grads, [vector if grad.ndim else scale for grad in grads])
    else:
        _torch.foreach_mul_(grads, scale.to(grads[0].dtype))  # The fast kernel needs one dtype.
