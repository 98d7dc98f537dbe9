"""Objects in `state` that take the ranks of one split model for ranks with different data.

An object takes part by having an attribute `_without_group`, the calls that were given no `group=`,
or `_in_subgroup`, whether it was given a group of only some ranks.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from tk_ckpt._base.tensors import is_dtensor
from tk_ckpt._common import logger
from tk_ckpt._state.objects import stateful_objects

# Without a group these change what the model computes. The others only miscount.
_FATAL = ("Loader()", "seed_everything(per_rank=True)")
_FIX = (
    "Pass the ranks that hold different data, as in group=mesh['dp'].get_group(), or "
    "group=dist.group.WORLD if all do."
)


def check_groups(state: Mapping[str, Any], rank: int) -> None:
    """Refuse, or point out, a call without `group=` where the model is split over ranks."""
    objects = [obj for _, obj in stateful_objects(state)]
    calls = sorted({call for obj in objects for call in _read(obj, "_without_group") or ()})
    models = (obj for obj in objects if calls and isinstance(obj, nn.Module))
    split = next((name for model in models for name in _split_weights(model, "", False)), None)
    grouped = next((obj for obj in objects if calls and _read(obj, "_in_subgroup")), None)
    sign = f"The {type(grouped).__name__} has a group of only some ranks"
    if split is not None:
        sign = f"The parameter {split!r} is split by tensor parallelism"
    text = f"{sign}, but there is no group= in {' and '.join(calls)}."
    if split is not None and any(call in _FATAL for call in calls):
        raise ValueError(f"{text} Ranks that share a layer would get different inputs. {_FIX}")
    if rank == 0 and (split is not None or grouped is not None):
        logger.warning("%s Ranks that share a sample are then taken for separate. %s", text, _FIX)


def _read(obj: Any, name: str) -> Any:
    """Ask the class first, since a config object may make up any attribute."""
    return getattr(obj, name) if hasattr(type(obj), name) else None


def _split_weights(module: nn.Module, prefix: str, in_fsdp: bool) -> Iterator[str]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    in_fsdp = in_fsdp or (fsdp is not None and isinstance(module, fsdp.FSDPModule))
    weight: Any
    for name, weight in module.named_parameters(recurse=False):
        if is_dtensor(weight):
            cuts = [dim for dim, how in enumerate(weight.placements) if not how.is_replicate()]
            # FSDP2's own cut comes first.
            if any(weight.device_mesh.size(dim) > 1 for dim in cuts[in_fsdp:]):
                yield prefix + name
    for name, child in module.named_children():
        yield from _split_weights(child, f"{prefix}{name}.", in_fsdp)
