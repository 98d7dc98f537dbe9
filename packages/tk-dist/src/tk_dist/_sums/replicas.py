"""Telling whether the ranks of a group are replicas of one model, as averaging over it assumes."""

import itertools
import warnings
import zlib
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._group import Group, as_bytes, gather_objects, rank_in
from tk_dist._sums.dtensors import PASS_GROUP, is_sharded, ranks_of
from tk_dist._torch import FsdpUnit

_SAMPLE = 64  # The elements of each parameter that are compared.

# Each model's first parameter, once checked. A `ModuleList` may be made anew for each step.
_checked = WeakIdKeyDictionary()


def _peers_of(tensor: Any, but: Collection[int] = ()) -> set[int]:
    """Return the other ranks along each dimension of a DTensor's mesh, less those in `but`."""
    mesh, here = tensor.device_mesh.mesh, tensor.device_mesh.get_coordinate()
    lines = (mesh[(*here[:dim], slice(None), *here[dim + 1 :])] for dim in range(mesh.ndim))
    return {rank for line in lines for rank in line.tolist()} - {dist.get_rank(), *but}


def check_once(
    model: nn.Module, units: list[FsdpUnit], group: Group, call: str, stacklevel: int
) -> None:
    """On a model's first step, warn if it is split over ranks of `group`. All ranks must call."""
    first = next(model.parameters(), None)
    if first is None or first in _checked:
        return
    named = dict(model.named_parameters())
    own = _split_over(named, units, ranks_of(group)), _checksum(named.values())
    splits, checksums = zip(*gather_objects(own, group, call=call), strict=True)
    _checked[first] = True
    if rank_in(group) != 0:
        return
    # A group that the script names is trusted: under expert parallelism, peers do differ in data.
    if group is None and (split := next(filter(None, splits), None)):
        warnings.warn(
            f"{split}, but there is no group=, so all {len(splits)} ranks are taken for "
            f"replicas with different data, and the gradients will be wrong. {PASS_GROUP}",
            stacklevel=stacklevel,
        )
    elif other := next((r for r, one in enumerate(checksums) if one != checksums[0]), None):
        warnings.warn(
            f"Gradients are averaged over ranks whose weights differ, such as rank 0 and "
            f"rank {other} of the group. If they are replicas, build the model from one seed or "
            f"use parallelize. Pipeline stages must not be averaged. {PASS_GROUP}",
            stacklevel=stacklevel,
        )


def _split_over(named: dict[str, nn.Parameter], units: list[FsdpUnit], ranks: set[int]) -> str:
    """Describe how the model is split over some of `ranks`, other than by FSDP2; else ""."""
    data_parallel: dict[Tensor, set[int]] = {}
    spans_all = not units
    for unit in units:
        groups = [group for group in (unit.shard_group, unit.replica_group) if group is not None]
        theirs = set(itertools.chain(*map(ranks_of, groups)))
        data_parallel |= {parameter.sharded: theirs for parameter in unit.parameters}
        size = torch.Size(group.size() for group in groups).numel()
        spans_all |= size >= len(ranks) or unit.has_all_reduce_hook
    for name, parameter in named.items():
        if is_sharded(parameter) and ranks & _peers_of(parameter, data_parallel.get(parameter, ())):
            return f"The parameter {name!r} is split by tensor parallelism"
    return "" if spans_all else "FSDP2 shards this model over only some ranks, as in a pipeline"


def _checksum(parameters: Iterable[Tensor]) -> int:
    """Sample the plain weights. Frozen ones are not averaged, and may differ on purpose."""
    samples = [
        as_bytes(parameter.flatten()[:_SAMPLE]).cpu()
        for parameter in parameters
        if type(parameter) is nn.Parameter
        and parameter.requires_grad
        and parameter.layout == torch.strided
    ]
    return zlib.crc32(torch.cat(samples).numpy().tobytes()) if samples else 0
