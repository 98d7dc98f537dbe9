"""Every private name of torch that this package uses."""

import sys
from typing import Any

from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

__all__ = ["collate", "collate_tensor_fn", "default_collate_fn_map", "default_store"]


def default_store() -> Any:
    """Return the key-value store through which the default process group was set up."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def pipeline_stage_class() -> type | None:
    """As the next, this is None until the script has imported it, which is slow."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    return getattr(module, "_PipelineStageBase", None)


def fsdp_parameter_class() -> type | None:
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    return getattr(module, "FSDPParam", None)
