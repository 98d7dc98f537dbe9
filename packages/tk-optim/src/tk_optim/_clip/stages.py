"""Telling that a pipeline stage is being clipped as if it were the whole model."""

import gc
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tk_optim import _torch
from tk_optim._tensors import mesh_of
from tk_optim._warn import warn_on_rank_0

_NAMES = ("pp", "pipe", "pipeline", "pipeline_parallel", "stage", "stages")  # Of a mesh dimension.

_checked = WeakIdKeyDictionary()  # The first parameter of each model.


def warn_if_stage(parameters: Collection[Tensor]) -> None:
    """Look at a model the first time that it comes here. No other rank takes part."""
    first = next(iter(parameters))
    if first in _checked:
        return
    _checked[first] = True
    if any(map(_has_stages, set(map(mesh_of, parameters)) - {None})) or _is_in_stage(parameters):
        warn_on_rank_0(
            "clip_grads sees only one stage of a pipeline, so each stage is clipped by its own "
            "norm and not by the model's. With the process group of the stages, write "
            "norm = all_gather(clip_grads(part, math.inf)[None], group=stages).norm() and then "
            "torch.nn.utils.clip_grads_with_norm_(part.parameters(), max_norm, norm)."
        )


def _has_stages(mesh: Any) -> bool:
    root = _torch.root_mesh(mesh)
    others = set(root.mesh_dim_names or ()) - set(mesh.mesh_dim_names or ())
    return any(name in _NAMES and root.size(root.mesh_dim_names.index(name)) > 1 for name in others)


def _is_in_stage(parameters: Collection[Tensor]) -> bool:
    # A module does not know its stage, so ask the garbage collector. This takes some 20 ms.
    kinds = _torch.pipeline_stage_classes()
    stages: list[Any] = gc.get_referrers(*kinds) if kinds else []
    ids = set(map(id, parameters))
    return any(
        type(stage) in kinds
        and getattr(stage, "group_size", 1) > 1
        and not ids.isdisjoint(map(id, stage.submod.parameters()))
        for stage in stages
    )
