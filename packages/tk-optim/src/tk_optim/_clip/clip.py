"""Clipping gradients by their total norm."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._clip.sharded_norm import exact_norm
from tk_optim._clip.stages import warn_if_stage
from tk_optim._config import number
from tk_optim._tensors import is_misaligned, local, mesh_of, runs

_HALVES = (torch.float16, torch.bfloat16)
# The most elements of misaligned gradients that are copied at once.
_COPY_ELEMENTS = 2**25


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
    if limit <= 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}; math.inf turns clipping off.")
    if order <= 0:
        raise ValueError(f"norm_type must be above 0, such as 2 or math.inf, not {norm_type}.")

    # Multi-tensor kernels take one device and dtype at a time.
    plain, sharded = defaultdict(list), defaultdict(list)
    for parameter in (unique := _unique(parameters)):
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

    norm = _total_norm(plain.values(), sharded.values(), order)
    if limit == torch.inf:
        return norm
    if not torch.compiler.is_compiling():
        warn_if_stage(unique)

    batches = [*plain.values(), *([local(grad) for grad in grads] for grads in sharded.values())]
    clipping = (norm > limit) & (norm < torch.inf)
    # The 1e-6 is torch's, so that the result is that of `clip_grad_norm_`.
    scale = torch.where(clipping, limit / (norm + 1e-6), 1.0)
    for grads in batches:
        _scale(grads, scale)
    if halves := [grads for grads in batches if grads[0].dtype in _HALVES]:
        # Rounding to so few bits can leave the norm above the limit. If so, move each element to
        # the next value toward zero, which is what a factor of 1 - eps / 2 does.
        too_large = clipping & (_total_norm(plain.values(), sharded.values(), order) > limit)
        for grads in halves:
            factor = torch.where(too_large, 1 - torch.finfo(grads[0].dtype).eps / 2, 1.0)
            _torch.foreach_mul_(grads, factor.to(grads[0]))
    return norm


def _total_norm(
    plain: Iterable[list[Tensor]], sharded: Iterable[list[Tensor]], order: float
) -> Tensor:
    norms = [_norm(grads, order, torch.float32) for grads in plain]
    if batches := list(map(_summed, sharded)):
        norms.append(_sharded_norm(batches, order))
    if len(norms) == 1:
        return norms[0]
    stacked = torch.stack([norm.to(norms[0].device) for norm in norms])
    total: Tensor = torch.linalg.vector_norm(stacked, order)
    return total


def _unique(parameters: nn.Module | Tensor | Iterable[Tensor]) -> Collection[Tensor]:
    """Return each parameter once: a tied one must not be counted or scaled twice."""
    if isinstance(parameters, Tensor):
        return [parameters]
    if isinstance(parameters, nn.Module):
        # `parameters()` builds every name, which takes longer than clipping does on a GPU.
        found: dict[int, Tensor] = {}
        _collect(parameters, found)
        return found.values()
    found = {id(parameter): parameter for parameter in parameters}
    for parameter in found.values():
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"Expected a model or its parameters(), but got a {type(parameter).__name__} "
                "among the parameters."
            )
    return found.values()


def _collect(module: nn.Module, found: dict[int, Tensor]) -> None:
    for parameter in _torch.own_parameters(module).values():
        if parameter is not None:
            found[id(parameter)] = parameter
    for child in _torch.own_modules(module).values():
        if child is not None:
            _collect(child, found)


def _norm(grads: list[Tensor], order: float, at_least: torch.dtype) -> Tensor:
    dtype = torch.promote_types(grads[0].dtype, at_least)
    if order == torch.inf:  # An empty tensor, such as a small parameter's shard, has no maximum.
        grads = [grad for grad in grads if grad.numel()] or [grads[0].new_zeros(1)]
    if grads[0].is_cpu and dtype.is_floating_point:
        # By rows: torch sums a whole tensor on one thread, 0.3% off at 40 million elements.
        grads = [
            torch.linalg.vector_norm(grad.flatten(1), order, dim=1, dtype=dtype)
            if grad.numel() > 2**17 and grad.ndim > 1 and grad.is_contiguous()
            else grad
            for grad in grads
        ]
    if grads[0].is_cpu or not any(map(is_misaligned, grads)):
        norms = list(_torch.foreach_norm(grads, order, dtype=dtype))
    else:
        norms = [
            norm
            for run in runs(grads, _COPY_ELEMENTS)
            for norm in _torch.foreach_norm(_aligned(grads[run]), order, dtype=dtype)
        ]
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    return total


def _aligned(grads: list[Tensor]) -> list[Tensor]:
    """Return the list with fresh copies in place of the misaligned tensors."""
    moved = list(filter(is_misaligned, grads))
    # Times 1 is a copy that allocates its results, with one launch for many tensors.
    copies = dict(zip(moved, _torch.foreach_mul(moved, 1), strict=True)) if moved else {}
    return [copies.get(grad, grad) for grad in grads]


def _summed(grads: list[Any]) -> list[Any]:
    """Return DTensors of one placement with any partial sums added up."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in grads[0].placements]
    if tuple(placements) == grads[0].placements:
        return grads
    return [grad.redistribute(placements=placements) for grad in grads]


def _sharded_norm(batches: list[list[Any]], order: float) -> Tensor:
    parts = [_estimate(grads, order) for grads in batches]
    norm: Tensor = torch.linalg.vector_norm(torch.stack([p.to(parts[0]) for p in parts]), order)
    dtype = functools.reduce(torch.promote_types, (one[0].dtype for one in batches), torch.float32)
    if order in (1, 2) and not dtype.is_complex:
        norm = exact_norm(batches, norm, order)
    return norm.to(dtype.to_real())


def _estimate(grads: list[Any], order: float) -> Tensor:
    """Return the norm in float64, where only its last bits depend on the sharding."""
    mesh, placements = grads[0].device_mesh, grads[0].placements
    norm = _norm([local(grad) for grad in grads], order, torch.float64).to(mesh.device_type)
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate():
            # Not all_reduce, whose maximum drops a NaN on some ranks.
            parts = norm.new_empty(mesh.size(dimension), 1)
            dist.all_gather(list(parts), norm.reshape(1), group=mesh.get_group(dimension))
            norm = torch.linalg.vector_norm(parts, order)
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
