"""DTensors as plain shards, and which ranks hold the same shard."""

import sys
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from tk_dist._common.wrappers import is_fsdp
from tk_dist._group import Group
from tk_dist._torch import FsdpUnit, fsdp_units

PASS_GROUP = (
    "Pass the ranks that hold different data, as in group=mesh['dp'].get_group(), here and to "
    "Loader, Meters, seed_everything and RandomState."
)


def is_sharded(tensor: Tensor) -> bool:
    # The module is slow to import, and no DTensor exists until someone has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def ranks_of(group: Group) -> set[int]:
    return set(dist.get_process_group_ranks(group or dist.group.WORLD))  # type: ignore[arg-type]


class Layout:
    """A model's parameters, by who averages their gradients. Making one reshards FSDP2.

    Attributes:
        units: Those of FSDP2.
        replicated: Plain parameters, and DTensors of which all of `group` hold the same shard.
        unique: DTensors whose mesh holds the whole group, so that there is nothing to average.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self.units = _resharded_units(model)
        self.replicated: list[nn.Parameter] = []
        self.unique: list[nn.Parameter] = []
        of_fsdp = {one.sharded for unit in self.units for one in unit.parameters}
        by_mesh: dict[Any, list[nn.Parameter]] = {}
        parameter: Any
        for parameter in model.parameters():
            if not is_sharded(parameter):
                self.replicated.append(parameter)
            elif parameter not in of_fsdp and parameter.requires_grad:
                if (mesh := parameter.device_mesh) not in by_mesh:
                    by_mesh[mesh] = self.replicated if _has_replicas(mesh, group) else self.unique
                by_mesh[mesh].append(parameter)


def _resharded_units(model: nn.Module) -> list[FsdpUnit]:
    units: dict[int, FsdpUnit] = {}
    module: Any
    for module in filter(is_fsdp, model.modules()):
        module.reshard()  # After an evaluation its parameters are still unsharded.
        units |= {unit.key: unit for unit in fsdp_units(module)}
    return list(units.values())


def _has_replicas(mesh: Any, group: Group) -> bool:
    in_mesh, in_group = set(mesh.mesh.flatten().tolist()), ranks_of(group)
    if len(in_mesh & in_group) == 1:
        return True
    if in_group <= in_mesh:
        return False
    raise ValueError(
        f"Cannot average gradients over these {len(in_group)} ranks, since tensor parallelism "
        f"splits the model over {len(in_mesh & in_group)} of them. {PASS_GROUP}"
    )


def shard_of(parameter: Any, tensor: Any) -> Tensor:
    """Return this rank's part of a parameter or of its gradient, as a plain tensor."""
    if is_sharded(tensor):
        # A replicated weight's gradient may be a partial sum, as under sequence parallelism.
        if tensor.placements != parameter.placements:
            tensor = tensor.redistribute(placements=parameter.placements)
        tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


def gradient_for(parameter: Any, shard: Tensor) -> Tensor:
    """Undo `shard_of`."""
    if not is_sharded(parameter):
        return shard
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        shard.contiguous(),
        parameter.device_mesh,
        parameter.placements,
        run_check=False,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
