"""Telling whether the ranks of a group are replicas of one model, as averaging over it assumes."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._group import Group, all_same, as_integers, gather_objects
from tk_dist._meshes.dtensors import PASS_GROUP, Layout, is_sharded, ranks_of, shard_of

# Each model's first parameter, once checked. A `ModuleList` may be made anew for each step.
_checked = WeakIdKeyDictionary()


class _View(NamedTuple):
    """What one rank sees of its model and the group."""

    split_parameter: str  # The name of one that ranks of the group share, other than by FSDP2.
    fsdp_is_narrower: bool


def check_replicas(
    model: nn.Module, layout: Layout, group: Group, call: str, *, weighted: bool
) -> None:
    """On a model's first step, refuse ranks that hold different models. All ranks must call."""
    first = next(model.parameters(), None)
    if first is None or first in _checked:
        return
    ranks = ranks_of(group)
    own = _View(_split_parameter(model, layout, ranks), _fsdp_is_narrower(layout, len(ranks)))
    _check_group(gather_objects(own, group, call=call), group is not None, weighted)
    checksums = _checksums(model, layout)
    if not all_same(checksums, group, call=call):
        _refuse_other_weights(gather_objects(checksums, group, call=call))
    if not any(map(nn.parameter.is_lazy, layout.replicated)):
        _checked[first] = True


def _check_group(views: Sequence[_View], has_group: bool, weighted: bool) -> None:
    name = next((view.split_parameter for view in views if view.split_parameter), None)
    # A group that the script names is trusted: under expert parallelism, peers do differ in data.
    if not has_group and (name or any(view.fsdp_is_narrower for view in views)):
        split = (
            f"The parameter {name!r} is split by tensor parallelism"
            if name
            else "FSDP2 shards this model over only some ranks, as in a pipeline"
        )
        raise ValueError(
            f"{split}, but there is no group=, so all {len(views)} ranks would be taken for "
            f"replicas with different data. {PASS_GROUP} If all do, pass group=dist.group.WORLD."
        )
    if name and weighted:
        raise ValueError(
            f"The parameter {name!r} is split over ranks with different data, as an expert is. Its "
            "gradient mixes their micro-batches before weight= can act. Leave weight= out, and "
            "multiply each loss by its weight over the mean weight of all ranks."
        )


def _refuse_other_weights(ranks: Sequence[dict[str, int]]) -> None:
    other = next(rank for rank, theirs in enumerate(ranks) if repr(theirs) != repr(ranks[0]))
    pairs = itertools.zip_longest(ranks[0].items(), ranks[other].items())
    name = next((ours or theirs)[0] for ours, theirs in pairs if ours != theirs)
    raise ValueError(
        f"The weights {name!r} differ between rank 0 and rank {other} of the group, so averaging "
        "their gradients would train different models. If they are replicas, build the model "
        "before seeding per rank, or use parallelize. If they are pipeline stages, pass the ranks "
        "that hold the same stage, as in group=mesh['dp'].get_group()."
    )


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


def _checksums(model: nn.Module, layout: Layout) -> dict[str, int]:
    """Add up each parameter's bits. Frozen ones are not averaged, and may differ on purpose."""
    replicated = set(layout.replicated)
    return {
        name: int(as_integers(shard_of(parameter, parameter)).sum(dtype=torch.int64))
        for name, parameter in model.named_parameters()
        if parameter in replicated
        and (type(parameter) is nn.Parameter or is_sharded(parameter))
        and parameter.requires_grad
        and parameter.layout == torch.strided
    }
