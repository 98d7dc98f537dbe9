"""Finding a model that is split over ranks. They need the same batches, and so `group=`."""

import gc
import sys
from typing import Any

import torch.distributed as dist
from torch import nn

from tk_data import _torch
from tk_data._base.messages import Messages

# A script may look at a batch or two before it builds its model.
_LOOKS = 3


class SplitCheck:
    """For a loader that gives each rank other samples because nothing told it otherwise."""

    def __init__(self, messages: Messages, fix: str, *arguments: object) -> None:
        """`arguments` are those by which the script could have named the ranks."""
        self._messages, self._fix = messages, fix
        self._looks = _LOOKS if all(argument is None for argument in arguments) else 0

    def look(self) -> None:
        """Call this when an iteration is asked for its first batch."""
        if not (self._looks and dist.is_available() and dist.is_initialized()):
            return
        self._looks -= 1
        if dist.get_rank() or dist.get_world_size() == 1 or not _find_split():
            return
        gc.collect()  # A model that the script has dropped does not count.
        if split := _find_split():
            self._looks = 0
            self._messages.warn(
                "group",
                f"This process holds {split}, but each of the {dist.get_world_size()} ranks gets "
                "other samples. Ranks that share one model need the same samples, or its results "
                f"and gradients are wrong. {self._fix}",
            )


def _find_split() -> str | None:
    # A loader never sees the model, so ask the garbage collector. This takes some 20 ms.
    stage, fsdp = _torch.pipeline_stage_class(), _torch.fsdp_parameter_class()
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    ddp = nn.parallel.DistributedDataParallel
    kinds = {kind for base in (stage, fsdp, dtensor, ddp) if base for kind in _family(base)}
    found: list[Any] = [item for item in gc.get_referrers(*kinds) if type(item) in kinds]

    def of(kind: type | None, attribute: str) -> list[Any]:
        """One whose constructor has failed may lack the attribute."""
        return [one for one in found if kind and isinstance(one, kind) and hasattr(one, attribute)]

    if any(one.group_size > 1 for one in of(stage, "group_size")):
        return "a stage of a pipeline"
    sharded = of(fsdp, "sharded_param")
    replicas = {id(one.sharded_param): one.mesh_info.mesh.size() for one in sharded}
    weights: list[Any] = [one for one in of(dtensor, "placements") if isinstance(one, nn.Parameter)]
    for weight in weights:
        is_split = not all(placement.is_replicate() for placement in weight.placements)
        if is_split and weight.device_mesh.size() > replicas.get(id(weight), 1):
            return "a model that is split by tensor parallelism"
    sizes = [*replicas.values(), *(one.process_group.size() for one in of(ddp, "process_group"))]
    if sizes and max(sizes) < dist.get_world_size():
        return f"a model that DDP or FSDP2 spreads over only {max(sizes)} ranks, as in a pipeline"
    return None


def _family(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [base, *(kind for child in children for kind in _family(child))]
