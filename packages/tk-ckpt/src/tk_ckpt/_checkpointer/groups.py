"""Objects in `state` that take the ranks of one split model for ranks with different data.

An object takes part by having an attribute `_without_group`, the calls that were given no `group=`,
or `_in_subgroup`, whether it was given a group of only some ranks.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from tk_ckpt._base.tensors import is_dtensor
from tk_ckpt._state.objects import unmarked_leaves


def missing_groups(state: Mapping[str, Any]) -> list[str]:
    """Return a warning if a model in `state` is split over ranks and some call lacked `group=`."""
    objects = [leaf for name in state for _, leaf in unmarked_leaves(state[name], (name,))]
    calls = sorted({call for leaf in objects for call in _read(leaf, "_without_group") or ()})
    models = (leaf for leaf in objects if calls and isinstance(leaf, nn.Module))
    split = next((name for model in models for name in _split_weights(model, "", False)), None)
    grouped = next((leaf for leaf in objects if _read(leaf, "_in_subgroup")), None)
    if split is not None:
        sign = f"The parameter {split!r} is split by tensor parallelism"
    elif calls and grouped is not None:
        sign = f"The {type(grouped).__name__} has a group of only some ranks"
    else:
        return []
    return [
        f"{sign}, but there is no group= in {' and '.join(calls)}. Ranks that share a sample then "
        "draw different dropout masks, or count it twice. Pass the ranks that hold different data, "
        "as in group=mesh['dp'].get_group(), or group=dist.group.WORLD if all do."
    ]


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
