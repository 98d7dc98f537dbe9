"""`ZeroRedundancyOptimizer`, whose own `state_dict` needs all state gathered on one rank first.

Here each rank saves the state of its own parameters, under their indices in the whole optimizer.
Joined, that is the state dict of an ordinary optimizer, so it loads on any world size.
"""

import sys
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from tk_ckpt._format.tensor_info import Record
from tk_ckpt._state.kinds import optimizers


def is_zero(obj: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(obj, module.ZeroRedundancyOptimizer)


def ranks_of(zero: Any) -> list[int] | None:
    """Return the ranks that share the optimizer's state, or None if all do."""
    ranks = dist.get_process_group_ranks(zero.process_group)
    return None if len(ranks) == dist.get_world_size() else ranks


def own_indices(zero: Any) -> list[list[int]]:
    """Return the indices of the parameters that this rank updates, by group."""
    if not isinstance(getattr(zero, "optim", None), Optimizer):
        raise TypeError(
            "A ZeroRedundancyOptimizer with overlap_with_ddp=True has no state dict to save or "
            "load. Build it without that option."
        )
    index = {id(parameter): i for i, parameter in enumerate(optimizers.parameters(zero))}
    return [[index[id(p)] for p in group["params"]] for group in zero.optim.param_groups]


def state_dict(zero: Any) -> dict[str, Any]:
    indices = [index for group in own_indices(zero) for index in group]
    own = zero.optim.state_dict()
    state = {indices[key]: value for key, value in own["state"].items()}
    return {**own, "state": state, "param_groups": Optimizer.state_dict(zero)["param_groups"]}


def own_part(zero: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Drop the other ranks' state, so that it is never read."""
    own = {index for group in own_indices(zero) for index in group}
    return saved | {"state": {key: value for key, value in saved["state"].items() if key in own}}


def load_state_dict(zero: Any, saved: dict[str, Any], then: list[Record] | None) -> None:
    indices = own_indices(zero)
    groups = [
        group | {"params": own} for group, own in zip(saved["param_groups"], indices, strict=True)
    ]
    described = then and [then[index] for group in indices for index in group]
    optimizers.load_state_dict(zero.optim, saved | {"param_groups": groups}, described)
    for outer, inner in zip(zero.param_groups, zero.optim.param_groups, strict=True):
        outer.update(inner | {"params": outer["params"]})


def class_name(obj: Any) -> str:
    """Name an object's class; for this optimizer, the class that makes the updates."""
    return type(obj.optim if is_zero(obj) else obj).__name__
