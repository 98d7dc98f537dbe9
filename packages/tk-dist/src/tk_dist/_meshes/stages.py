"""The `PipelineStage` objects that run a model."""

import gc
import weakref
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from tk_dist._torch import pipeline_stage_classes

_found = WeakIdKeyDictionary()  # By a model's first parameter.


def stages_of(model: nn.Module) -> list[Any]:
    """Return the stages that held a part of `model` when it first came here."""
    first, kinds = next(model.parameters(), None), pipeline_stage_classes()
    if first is None or not kinds:
        return []
    if first not in _found:
        # A module does not know its stage, so ask the garbage collector. This takes some 20 ms.
        modules = set(model.modules())
        _found[first] = [
            weakref.ref(stage)
            for stage in gc.get_referrers(*kinds)
            if type(stage) in kinds
            and hasattr(stage, "group_size")  # Or its constructor has failed.
            and not modules.isdisjoint(stage.submod.modules())
        ]
    return [stage for ref in _found[first] if (stage := ref()) is not None]
