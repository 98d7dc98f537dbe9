"""Muon for sharded or stacked matrices, with the plain optimizer's bits on any mesh.

torch's Muon runs its Newton-Schulz iteration on DTensors. That takes dozens of collectives for each
matrix, and adds bfloat16 partial products in an order that depends on the mesh and on the network.
Here each matrix goes whole to one rank, which orthogonalizes it and sends the shards back. So the
collectives only move bytes, and the ranks share the work.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tk_optim import _torch
from tk_optim._tensors import mesh_of
from tk_optim._torch import local

_Muon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)  # From torch 2.9.


class _Cut(NamedTuple):
    """What one dimension of the mesh does to a matrix."""

    group: Any
    dim: int | None  # None if its ranks hold copies.


class _Block(NamedTuple):
    values: Tensor  # This rank's part of a matrix.
    splits: list[list[int]]  # For each cut still to undo, the lengths that its ranks hold.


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
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            layouts = defaultdict(list)
            # By size, so that the ranks of one round have about the same work.
            for parameter in sorted(group["params"], key=Tensor.numel):
                if parameter.grad is not None:
                    placements = getattr(parameter, "placements", ())
                    layouts[mesh_of(parameter), placements, parameter.ndim].append(parameter)
            for (mesh, placements, ndim), parameters in layouts.items():
                # A cut between the matrices of a stack leaves them whole.
                cuts = [cut for cut in _cuts(mesh, placements) if (ndim, cut.dim) != (3, 0)]
                # A round has one matrix for each rank, which bounds the memory.
                ranks = math.prod(cut.group.size() for cut in cuts)
                for start in range(0, len(parameters), ranks):
                    self._update(group, parameters[start : start + ranks], cuts)
        return loss

    def _update(self, group: dict[str, Any], parameters: list[Tensor], cuts: list[_Cut]) -> None:
        blocks = [_block(p, self._direction(group, p), cuts) for p in parameters]
        options = {key: group[key] for key in ("ns_coefficients", "ns_steps", "eps")}
        updates = _on_whole_matrices(partial(_orthogonalize, **options), blocks, cuts)
        lr = group["lr"].squeeze() if isinstance(group["lr"], Tensor) else group["lr"]
        for parameter, update in zip(parameters, updates, strict=True):
            rate = _torch.muon_lr(lr, group["adjust_lr_fn"], parameter.shape[-2:])
            weights = local(parameter)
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
        return direction.to(device, torch.bfloat16, copy=True)


def _orthogonalize(values: Tensor, **options: Any) -> Any:
    if values.ndim == 2:
        return _torch.orthogonalize(values, **options)
    for matrix in values:  # A clone is aligned, wherever the matrix lies in its shard.
        matrix.copy_(_torch.orthogonalize(matrix.clone(), **options))
    return values


def _cuts(mesh: Any, placements: tuple[Any, ...]) -> list[_Cut]:
    """Return the mesh's cuts, the last that was made first."""
    # FSDP2 cuts what tensor parallelism has left it, though its dimension comes earlier in the
    # mesh. torch marks such a placement with a `split_factor`.
    order = sorted(enumerate(placements), key=lambda pair: hasattr(pair[1], "split_factor"))
    return [
        _Cut(mesh.get_group(axis), getattr(placement, "dim", None))
        for axis, placement in reversed(order)
        if mesh.size(axis) > 1
    ]


def _block(parameter: Any, values: Tensor, cuts: list[_Cut]) -> _Block:
    shape, splits = list(parameter.shape), []
    for group, dim in reversed(cuts):
        lengths = []
        if dim is not None:
            chunk = -(-shape[dim] // group.size())  # As in torch.chunk, the last may be empty.
            lengths = [max(0, min(chunk, shape[dim] - n * chunk)) for n in range(group.size())]
            shape[dim] = lengths[group.rank()]
        splits.append(lengths)
    if shape[-2:] != list(values.shape[-2:]):
        raise ValueError(
            f"Muon expected a shard of shape {shape} from a matrix of shape "
            f"{list(parameter.shape)} with the placements {parameter.placements}, but this rank "
            f"holds {list(values.shape)}. Shard it evenly, or give it to another optimizer."
        )
    return _Block(values, splits[::-1])


def _on_whole_matrices(
    function: Callable[[Tensor], Tensor], blocks: list[_Block], cuts: list[_Cut]
) -> list[Tensor]:
    """Return this rank's part of `function` of each matrix, which one rank computes.

    The ranks of the first cut deal the matrices out among themselves, and each joins the blocks of
    its own. The ranks of the next cut then hold the same matrices, and do likewise.
    """
    if not cuts or not blocks:
        return [function(block.values) for block in blocks]
    (group, dim), like = cuts[0], blocks[0].values
    size = group.size()
    mine = blocks[group.rank() :: size]
    dealt = [[block.values for block in blocks[rank::size]] for rank in range(size)]
    if dim is None:
        joined = [block.values for block in mine]
    else:
        shapes = [[_shape_on(rank, block, dim) for block in mine] for rank in range(size)]
        received = _all_to_all(dealt, shapes, group, like)
        joined = [torch.cat(parts, dim) for parts in zip(*received, strict=True)]

    larger = [_Block(values, block.splits[1:]) for values, block in zip(joined, mine, strict=True)]
    results = _on_whole_matrices(function, larger, cuts[1:])

    parts = [
        [result] * size if dim is None else result.split(block.splits[0], dim)
        for result, block in zip(results, mine, strict=True)
    ]
    outgoing = [[of_matrix[rank] for of_matrix in parts] for rank in range(size)]
    returned = _all_to_all(outgoing, [[list(v.shape) for v in sent] for sent in dealt], group, like)
    return [returned[index % size][index // size] for index in range(len(blocks))]


def _shape_on(rank: int, block: _Block, dim: int) -> list[int]:
    shape = list(block.values.shape)
    shape[dim] = block.splits[0][rank]
    return shape


def _all_to_all(
    outgoing: list[list[Tensor]], shapes: list[list[list[int]]], group: Any, like: Tensor
) -> list[list[Tensor]]:
    """Send each rank its list of tensors, and return the lists of these shapes that they sent."""
    sizes = [list(map(math.prod, of_rank)) for of_rank in shapes]
    sent = torch.cat([like.new_empty(0), *(t.flatten() for of_rank in outgoing for t in of_rank)])
    counts = list(map(sum, sizes))
    received = like.new_empty(sum(counts))
    sent_counts = [sum(tensor.numel() for tensor in of_rank) for of_rank in outgoing]
    dist.all_to_all_single(received, sent, counts, sent_counts, group=group)
    pieces = iter(received.split([size for of_rank in sizes for size in of_rank] or [0]))
    return [[next(pieces).view(shape) for shape in of_rank] for of_rank in shapes]
