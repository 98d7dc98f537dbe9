"""torchmetrics' metrics, whose sums are in no state dict, and are added over ranks at the end."""

import functools
import sys
from typing import Any

import torch

CACHES = ("_computed", "_forward_cache")
CONSTANTS = ("_defaults", "_persistent", "_reductions")
_MERGES: dict[str, Any] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
    "dim_zero_cat": lambda a, b: torch.cat([torch.atleast_1d(a), torch.atleast_1d(b)]),
}


def is_metric(obj: object) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(obj, library.Metric)


def state_names(metric: Any) -> list[str]:
    return [*metric._defaults, "_update_count"]


def can_merge(metric: Any, name: str) -> bool:
    if name == "_update_count" or isinstance(metric._defaults.get(name), list):
        return True
    return getattr(metric._reductions.get(name), "__name__", None) in _MERGES


def merged(metric: Any, name: str, by_rank: list[Any], rank: int, world_size: int) -> Any:
    """Deal the old ranks' states out to the new ranks, so that `compute()` gives the same."""
    if name == "_update_count":
        return max(by_rank)
    own, default = by_rank[rank::world_size], metric._defaults[name]
    if isinstance(default, list):
        return [item for part in own for item in (part if isinstance(part, list) else [part])]
    merge = _MERGES[metric._reductions[name].__name__]
    return functools.reduce(merge, own) if own else default.clone()
