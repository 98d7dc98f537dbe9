"""Every private name of torch that this package uses."""

from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

__all__ = ["collate", "collate_tensor_fn", "default_collate_fn_map"]
