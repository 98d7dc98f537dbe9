"""Telling whether the ranks of a group are replicas of one model, as averaging over it assumes."""

import itertools
import math
import warnings
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._group import Group, as_bytes, gather_objects, rank_in
from tk_dist._meshes.dtensors import PASS_GROUP, Layout, is_sharded, ranks_of, shard_of
from tk_dist._meshes.stages import stages_of

_SAMPLE = 64  # The elements of each parameter that are compared.

# Each model's first parameter, once checked. A `ModuleList` may be made anew for each step.
_checked = WeakIdKeyDictionary()


class _View(NamedTuple):
    """What one rank sees of its model and the group."""

    holds_other_stages: bool
    split_parameter: str  # The name of one that ranks of the group share, other than by FSDP2.
    fsdp_is_narrower: bool
    checksum: int


def check_once(
    model: nn.Module, layout: Layout, group: Group, call: str, *, weighted: bool, stacklevel: int
) -> None:
    """On a model's first step, warn if it is split over ranks of `group`. All ranks must call."""
    first = next(model.parameters(), None)
    if first is None or first in _checked:
        return
    ranks = ranks_of(group)
    own = _View(
        any(len(ranks & ranks_of(stage.group)) > 1 for stage in stages_of(model)),
        _split_parameter(model, layout, ranks),
        _fsdp_is_narrower(layout, len(ranks)),
        _checksum(layout.replicated),
    )
    views = gather_objects(own, group, call=call)
    _checked[first] = True
    if rank_in(group) == 0 and (problem := _problem(views, group is not None, weighted)):
        warnings.warn(problem, stacklevel=stacklevel)


def _problem(views: Sequence[_View], has_group: bool, weighted: bool) -> str | None:
    name = next((view.split_parameter for view in views if view.split_parameter), None)
    # A group that the script names is trusted: under expert parallelism, peers do differ in data.
    if not has_group and (name or any(view.fsdp_is_narrower for view in views)):
        split = (
            f"The parameter {name!r} is split by tensor parallelism"
            if name
            else "FSDP2 shards this model over only some ranks, as in a pipeline"
        )
        return (
            f"{split}, but there is no group=, so all {len(views)} ranks are taken for "
            f"replicas with different data, and the gradients will be wrong. {PASS_GROUP}"
        )
    if any(view.holds_other_stages for view in views):
        return (
            f"Gradients are averaged over {len(views)} ranks that hold different stages of a "
            f"pipeline, so they will be wrong. {PASS_GROUP}"
        )
    if name and weighted:
        return (
            f"The parameter {name!r} is split over ranks with different data, as an expert is. Its "
            "gradient mixes their micro-batches before weight= can act, so it will be wrong. Leave "
            "weight= out, and multiply each loss by its weight over the mean weight of all ranks."
        )
    if other := next((r for r, one in enumerate(views) if one.checksum != views[0].checksum), None):
        return (
            f"Gradients are averaged over ranks whose weights differ, such as rank 0 and "
            f"rank {other} of the group. If they are replicas, build the model from one seed or "
            f"use parallelize. Pipeline stages must not be averaged. {PASS_GROUP}"
        )
    return None


def _split_parameter(model: nn.Module, layout: Layout, ranks: set[int]) -> str:
    data_parallel: dict[Tensor, set[int]] = {}
    for unit in layout.units:
        theirs = set(itertools.chain(*map(ranks_of, filter(None, unit.groups))))
        data_parallel |= {parameter.sharded: theirs for parameter in unit.parameters}
    for name, parameter in model.named_parameters():
        if is_sharded(parameter) and ranks & _peers_of(parameter, data_parallel.get(parameter, ())):
            return name
    return ""


def _peers_of(tensor: Any, but: Collection[int]) -> set[int]:
    """Return the other ranks along each dimension of a DTensor's mesh, less those in `but`."""
    mesh, here = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    lines = (mesh[(*here[:dim], slice(None), *here[dim + 1 :])] for dim in range(mesh.ndim))
    return {rank for line in lines for rank in line.tolist()} - {dist.get_rank(), *but}


def _fsdp_is_narrower(layout: Layout, size: int) -> bool:
    return bool(layout.units) and not any(
        unit.has_all_reduce_hook or math.prod(g.size() for g in unit.groups if g) >= size
        for unit in layout.units
    )


def _checksum(parameters: Iterable[nn.Parameter]) -> int:
    """Sample the weights. Frozen ones are not averaged, and may differ on purpose."""
    samples = [
        as_bytes(shard_of(parameter, parameter).flatten()[:_SAMPLE]).cpu()
        for parameter in parameters
        if (type(parameter) is nn.Parameter or is_sharded(parameter))
        and parameter.requires_grad
        and parameter.layout == torch.strided
    ]
    return zlib.crc32(torch.cat(samples).numpy().tobytes()) if samples else 0
