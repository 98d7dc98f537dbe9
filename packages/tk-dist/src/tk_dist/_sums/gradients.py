"""The mean of gradients that not every rank or micro-batch has."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._common.groups import check_group
from tk_dist._group import Group, all_same, gather_objects, plain_tensors, size_of
from tk_dist._meshes.dtensors import Layout, gradient_for, shard_of
from tk_dist._meshes.replicas import check_replicas
from tk_dist._sums.arithmetic import divide
from tk_dist._sums.census import Census, check_same_model, describe, take_census
from tk_dist._sums.ordered import reduce_dense, sparse_mean
from tk_dist._sums.tree import Bounds
from tk_dist._sums.workspace import Workspace, one_each
from tk_dist._waiting.ranks import waiting

Gradients = dict[int, Tensor]  # By the parameter's position.

_workspaces = WeakIdKeyDictionary()  # By a model's first parameter.


def mean_gradients(
    parameters: Sequence[nn.Parameter],
    parts: Sequence[Gradients],
    census: Census,
    bounds: Bounds,
    group: Group,
) -> Gradients:
    """Return the mean over all leaves of each gradient that any of them has.

    `parts` has the sums of this rank's subtrees. The result reuses their memory.
    """
    dense, sparse, count = census.dense, census.sparse, bounds[-1]
    means: Gradients = {}
    for key in sorted(dense):
        for part in parts:
            if key in part:
                part[key] = part[key].to_dense()
                means.setdefault(key, part[key])
        if key not in means:
            shard = shard_of(parameters[key], parameters[key])
            means[key] = torch.empty_like(shard, dtype=dense[key])
    if size_of(group) == 1:
        for total in means.values():
            divide(total, count, out=total)
    elif means:
        workspace = _workspaces.get(parameters[0])
        if workspace is None or workspace.group is not (group or dist.group.WORLD):
            workspace = _workspaces[parameters[0]] = Workspace(group or dist.group.WORLD)
        reduce_dense(means, parts, bounds, group, divisor=count, workspace=workspace)
    for key in sorted(sparse):
        means[key] = sparse_mean([part.get(key) for part in parts], bounds, group).to(sparse[key])
    return means


@plain_tensors()
def average_gradients(model: nn.Module, *, group: Group = None) -> None:
    """Replace each gradient of `model` by its mean over the ranks. Call this on every rank.

    This is for a model that `parallelize` has not wrapped. A gradient that only some ranks have
    counts as zero on the rest, and one that none has stays `None`. Gradients travel in buckets and
    are added in a fixed order. Those of FSDP2, which are means already, are left alone.

    `group` has the ranks that hold different data. The default is all ranks. A tensor-parallel
    shard is averaged with the same shard on the others.
    """
    check_group(group)
    if size_of(group) == 1:
        return
    layout = Layout(model, group)
    replicated = layout.replicated
    parameters = [shard_of(parameter, parameter) for parameter in replicated]
    own = {key: shard_of(p, p.grad) for key, p in enumerate(replicated) if p.grad is not None}
    call, description = "average_gradients()", describe(parameters)
    with waiting(call, group):
        if not all_same(description, group, call=call):
            check_same_model(gather_objects(description, group, call=call))
        check_replicas(model, layout, group, call, weighted=False)
        census = take_census(parameters, [own], group)
        means = mean_gradients(replicated, [own], census, one_each(group), group)
    for key, mean in means.items():
        replicated[key].grad = gradient_for(replicated[key], mean)
