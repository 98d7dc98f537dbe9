"""The norm of many gradients, with bits that depend neither on their addresses nor on sharding."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tk_optim import _torch
from tk_optim._tensors import is_misaligned, runs, widened
from tk_optim._torch import local

# Elements worked on at once: what fits a CPU's cache, and enough to keep a GPU busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 2**17, 2**25
# Arbitrary, so that a round norm such as 1 is far from where the choice of scale changes.
_OFFSET = 1.2345678


def total_norm(
    plain: Collection[list[Tensor]], sharded: Collection[list[Any]], order: float
) -> Tensor:
    """Each list has one dtype, and one device or else one mesh and placement."""
    norms = [_norm(grads, order, torch.float32) for grads in plain]
    if sharded:
        norms.append(_sharded_norm(list(map(_summed, sharded)), order))
    return norms[0] if len(norms) == 1 else _joined([n.to(norms[0].device) for n in norms], order)


def _joined(norms: list[Tensor], order: float) -> Tensor:
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms), order)
    return total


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
        return _joined(list(_torch.foreach_norm(grads, order, dtype=dtype)), order)
    norms: list[Tensor] = []
    for run in runs(grads, _GPU_ELEMENTS):
        moved = list(filter(is_misaligned, grads[run]))
        # Times 1 is a copy that allocates its results, with one launch for many tensors.
        copies = dict(zip(moved, _torch.foreach_mul(moved, 1), strict=True)) if moved else {}
        norms += _torch.foreach_norm([copies.get(g, g) for g in grads[run]], order, dtype=dtype)
        del copies  # So that the next run can take its memory.
    return _joined(norms, order)


def _summed(grads: list[Any]) -> list[Any]:
    """Return DTensors of one placement with any partial sums added up."""
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in grads[0].placements]
    if tuple(placements) == grads[0].placements:
        return grads
    return [grad.redistribute(placements=placements) for grad in grads]


def _sharded_norm(batches: list[list[Any]], order: float) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (one[0].dtype for one in batches), torch.float32)
    is_on_cpu = all(grads[0].device_mesh.device_type == "cpu" for grads in batches)
    if (order, dtype, is_on_cpu) == (2, torch.float32, True):
        low, high = _bounds(batches).unbind()
        if low == high:
            return low
    parts = [_estimate(grads, order) for grads in batches]
    norm = _joined([part.to(parts[0]) for part in parts], order)
    if order in (1, 2) and not dtype.is_complex:
        norm = _exact_norm(batches, norm, order)
    return norm.to(dtype.to_real())


def _bounds(batches: list[list[Any]]) -> Tensor:
    """Return float32 bounds on the 2-norm of `_exact_norm`, from one cheap pass. Most often equal.

    This adds the same float32 squares in float64, without cutting them to integers. A GPU has no
    use for it, since comparing the bounds would wait for the device.
    """
    total = torch.zeros((), dtype=torch.float64)
    for grads in batches:
        sums = [flat.float().square().sum(dtype=torch.float64) for flat in _pieces(grads)]
        total += _sum_over_shards(torch.stack(sums).sum(), grads[0])
    if not 2.0**-60 < total < 2.0**100:  # Unscaled, squares may underflow or overflow.
        return torch.tensor([0, torch.inf])
    error = total * (sum(grad.numel() for grads in batches for grad in grads) * 2.0**-58 + 2.0**-35)
    return torch.stack([total - error, total + error]).sqrt().float()


def _estimate(grads: list[Any], order: float) -> Tensor:
    """Return the norm in float64, where only its last bits depend on the sharding."""
    mesh = grads[0].device_mesh
    norm = _norm(list(map(local, grads)), order, torch.float64).to(mesh.device_type)
    for group in _shard_groups(grads[0]):
        # Not all_reduce, whose maximum drops a NaN on some ranks.
        parts = norm.new_empty(group.size(), 1)
        dist.all_gather(list(parts), norm.reshape(1), group=group)
        norm = torch.linalg.vector_norm(parts, order)
    return norm


def _exact_norm(batches: list[list[Any]], estimate: Tensor, order: float) -> Tensor:
    """Return the 1-norm or 2-norm in float64, given an estimate of it that all ranks share.

    The gradients are scaled by a power of two so that their terms add up to just under 2**62. The
    terms are then cut to integers, whose sum is the same in any order. That loses less than
    2**-59 of the total for each element.
    """
    exponent = torch.frexp(estimate * _OFFSET).exponent.long().clamp(-900, 900)
    # Made from its bits, since `pow` need not be exact.
    scale = ((1023 + int(62 / order) - exponent) << 52).view(torch.float64)
    total = torch.zeros_like(estimate, dtype=torch.int64)
    for grads in batches:
        factor = scale.to(local(grads[0]).device, widened(grads[0].dtype))
        part = factor.new_zeros((), dtype=torch.int64)
        for flat in _pieces(grads):
            terms = flat.to(factor.dtype) * factor
            part += (terms.mul_(terms) if order == 2 else terms.abs_()).long().sum()
        total += _sum_over_shards(part, grads[0]).to(total.device)
    scaled = total.double().sqrt() if order == 2 else total.double()
    # Zero, infinity and NaN are the same in any order. The others here are beyond the scales.
    in_range = (estimate > 2.0**-90) & (estimate < 2.0**120)
    return torch.where(in_range, scaled / scale, estimate)


def _pieces(grads: list[Any]) -> Iterator[Tensor]:
    """Yield this rank's elements in flat tensors of about the size to work on at once."""
    limit = _CPU_ELEMENTS if local(grads[0]).is_cpu else _GPU_ELEMENTS
    pieces = [piece for grad in grads for piece in local(grad).flatten().split(limit)]
    for run in runs(pieces, limit):
        yield pieces[run.start] if len(pieces[run]) == 1 else torch.cat(pieces[run])


def _sum_over_shards(part: Tensor, like: Any) -> Tensor:
    part = part.to(like.device_mesh.device_type)
    for group in _shard_groups(like):
        dist.all_reduce(part, group=group)
    return part


def _shard_groups(tensor: Any) -> list[Any]:
    """Return the process groups over which a DTensor is split."""
    placements = enumerate(tensor.placements)
    return [tensor.device_mesh.get_group(axis) for axis, p in placements if not p.is_replicate()]
