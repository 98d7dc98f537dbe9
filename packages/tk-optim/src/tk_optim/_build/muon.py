"""Muon for sharded or stacked matrices, with the plain optimizer's bits on any mesh.

torch's Muon runs its Newton-Schulz iteration on DTensors. That takes dozens of collectives for each
matrix, and adds bfloat16 partial products in an order that depends on the mesh and on the network.
Here each matrix goes whole to one rank, which orthogonalizes it and sends the shards back. So the
collectives only move bytes, and the ranks share the matrices of each shape.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tk_optim import _torch
from tk_optim._tensors import mesh_of
from tk_optim._torch import local

_Muon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)  # From torch 2.9.


class _Cut(NamedTuple):
    """What one dimension of the mesh does to a stack of matrices."""

    group: Any
    dim: int | None  # -2 for rows, -1 for columns, or None if its ranks hold copies.
    lengths: list[int]  # How many rows or columns each of its ranks holds.


def build_muon(groups: list[dict[str, Any]], **options: Any) -> Any:
    """Return torch's own Muon, unless a parameter is sharded or is a stack of matrices."""
    if all(p.ndim == 2 and mesh_of(p) is None for group in groups for p in group["params"]):
        return _Muon(groups, **options)
    optimizer = ShardedMuon([torch.empty(0, 0)], **options)  # The constructor refuses stacks.
    optimizer.param_groups.clear()
    for group in groups:
        optimizer.add_param_group(group)
    return optimizer


class ShardedMuon(_Muon):  # type: ignore[misc]
    """`torch.optim.Muon`, with the same options and state. Call `step` on all ranks."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    alike[p.shape, p.device, mesh_of(p), getattr(p, "placements", ())].append(p)
            for parameters in alike.values():
                cuts = _cuts(parameters[0])
                # A round has one parameter for each rank, which bounds the memory.
                ranks = math.prod(cut.group.size() for cut in cuts)
                for start in range(0, len(parameters), ranks):
                    self._update(group, parameters[start : start + ranks], cuts)
        return loss

    def _update(self, group: dict[str, Any], parameters: list[Tensor], cuts: list[_Cut]) -> None:
        directions = torch.stack([self._direction(group, p) for p in parameters])
        options = {key: group[key] for key in ("ns_coefficients", "ns_steps", "eps")}
        updates = _orthogonalized(directions.flatten(0, -3), cuts, options).view_as(directions)
        lr = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
        rate = _torch.muon_lr(lr, group["adjust_lr_fn"], parameters[0].shape[-2:])
        for weights, update in zip(map(local, parameters), updates, strict=True):
            weights.mul_(1 - lr * group["weight_decay"])
            weights.add_(update.to(weights.device), alpha=-rate)

    def _direction(self, group: dict[str, Any], parameter: Any) -> Tensor:
        """Advance the momentum, and return this rank's shard of what is to be orthogonalized."""
        state, grad, mesh = self.state[parameter], parameter.grad, mesh_of(parameter)
        if parameter.is_complex():  # The cast to bfloat16 would drop the imaginary part.
            raise RuntimeError("Muon takes no complex parameters. Give them to another optimizer.")
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        if mesh is not None and grad.placements != parameter.placements:
            grad = grad.redistribute(placements=parameter.placements)
        grad, buffer = local(grad), local(state["momentum_buffer"])
        buffer.lerp_(grad, 1 - group["momentum"])
        direction = grad.lerp(buffer, group["momentum"]) if group["nesterov"] else buffer
        # Offloaded shards are in CPU memory, which NCCL cannot send.
        device = direction.device if mesh is None else mesh.device_type
        return direction.to(device, torch.bfloat16)


def _cuts(parameter: Any) -> list[_Cut]:
    """Return how the mesh has cut a parameter's matrices, the last cut first."""
    shape, cuts = list(parameter.shape), []
    placements = enumerate(getattr(parameter, "placements", ()))
    # FSDP2 cuts what tensor parallelism has left it, though its dimension comes earlier in the
    # mesh. torch marks such a placement with a `split_factor`.
    for axis, placement in sorted(placements, key=lambda pair: hasattr(pair[1], "split_factor")):
        group, dim, lengths = parameter.device_mesh.get_group(axis), None, []
        if not placement.is_replicate():
            dim = placement.dim % len(shape) - len(shape)
            chunk = -(-shape[dim] // group.size())  # As in torch.chunk, the last may be empty.
            lengths = [max(0, min(chunk, shape[dim] - n * chunk)) for n in range(group.size())]
            shape[dim] = lengths[group.rank()]
        if group.size() > 1 and dim != -3:  # A cut between a stack's matrices leaves them whole.
            cuts.append(_Cut(group, dim, lengths))
    if shape[-2:] != list(local(parameter).shape[-2:]):
        raise ValueError(
            f"Muon expected a shard of shape {shape} under {parameter.placements}, but this rank "
            f"holds {list(local(parameter).shape)}. Shard it evenly, or use another optimizer."
        )
    return cuts[::-1]


def _orthogonalized(stack: Tensor, cuts: list[_Cut], options: dict[str, Any]) -> Tensor:
    """Return this rank's shards of the results, given its shards of a stack of matrices.

    The ranks of the first cut deal the matrices out among themselves, and each joins the shards of
    its own. The ranks of the next cut then hold the same matrices, and do likewise.
    """
    if not cuts or not len(stack):
        for matrix in stack:  # A clone is aligned, wherever the matrix lies in the stack.
            matrix.copy_(_torch.orthogonalize(matrix.clone(), **options))
        return stack
    group, dim, lengths = cuts[0]
    dealt = stack.tensor_split(group.size())
    mine = dealt[group.rank()]
    if dim is not None:
        shapes = [(*mine.shape[:dim], length, *mine.shape[dim:][1:]) for length in lengths]
        mine = torch.cat(_all_to_all(dealt, shapes, group), dim)
    results = _orthogonalized(mine, cuts[1:], options)
    parts = [results] * group.size() if dim is None else results.split(lengths, dim)
    return torch.cat(_all_to_all(parts, [part.shape for part in dealt], group))


def _all_to_all(parts: Sequence[Tensor], shapes: Sequence[Any], group: Any) -> list[Tensor]:
    """Send each rank its part, and return the parts of these shapes that the ranks sent."""
    sent, sizes = torch.cat([part.flatten() for part in parts]), list(map(math.prod, shapes))
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], group=group)
    return list(map(Tensor.view, received.split(sizes), shapes))
