"""The mean of gradients that not every rank or micro-batch has."""

import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from tk_dist._group import Group, gather_objects, get_world_size, plain_tensors, size_of
from tk_dist._sums.ordered import divide, reduce_dense, sparse_mean
from tk_dist._waiting.ranks import waiting

Gradients = dict[int, Tensor]  # By the parameter's position.


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and no DTensor exists until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def describe(parameters: Iterable[Tensor]) -> str:
    """Return enough about parameters to tell that two ranks have different models."""
    sizes = [0 if nn.parameter.is_lazy(p) else p.numel() for p in parameters]
    return f"{sum(sizes)} weights in {len(sizes)} tensors"


def check_same_model(descriptions: Sequence[str]) -> None:
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ValueError(
                f"Rank 0's model has {descriptions[0]}, but rank {rank}'s has {description}. "
                "Build the same model on every rank."
            )


def mean_gradients(
    parameters: Sequence[Tensor], parts: Sequence[Gradients], count: int, group: Group, call: str
) -> Gradients:
    """Return the mean over all `count` leaves of each gradient that any of them has.

    `parts` has the sums of this rank's subtrees. The result reuses their memory.
    """
    own = {(key, grad.is_sparse, grad.dtype) for part in parts for key, grad in part.items()}
    ranks = gather_objects((describe(parameters), own), group, call=call)
    descriptions, kinds = zip(*ranks, strict=True)
    check_same_model(descriptions)
    found = set().union(*kinds)
    dense = {key: dtype for key, is_sparse, dtype in found if not is_sparse}
    sparse = {key: dtype for key, _, dtype in found if key not in dense}

    means: Gradients = {}
    for key in sorted(dense):
        for part in parts:
            if key in part:
                part[key] = part[key].to_dense()
                means.setdefault(key, part[key])
        if key not in means:
            means[key] = torch.empty_like(parameters[key], dtype=dense[key])
    if size_of(group) > 1:
        reduce_dense(means, parts, count, group, divisor=count)
    else:
        for total in means.values():
            divide(total, count, out=total)
    for key in sorted(sparse):
        means[key] = sparse_mean([part.get(key) for part in parts], count, group).to(sparse[key])
    return means


@plain_tensors()
def average_gradients(model: nn.Module) -> None:
    """Replace each gradient of `model` by its mean over the ranks. Call this on every rank.

    This is for a model that `parallelize` has not wrapped. A gradient that only some ranks have
    counts as zero on the rest, and one that none has stays `None`. Gradients travel in buckets and
    are added in a fixed order. Those of FSDP2, which are means already, are left alone.
    """
    size = get_world_size()
    if size == 1:
        return
    parameters = [parameter for parameter in model.parameters() if not is_sharded(parameter)]
    own = {key: p.grad for key, p in enumerate(parameters) if p.grad is not None}
    with waiting("average_gradients()"):
        means = mean_gradients(parameters, [own], size, None, "average_gradients()")
    for key, mean in means.items():
        parameters[key].grad = mean
