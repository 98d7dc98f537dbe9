"""The private names of torch that this package uses."""

from typing import Any


def collective_device(group: Any = None) -> Any:
    """Return the device that a process group sends small messages from."""
    from torch.distributed.distributed_c10d import _get_object_coll_device

    return _get_object_coll_device(group)
