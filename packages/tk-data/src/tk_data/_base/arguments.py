"""Checks of the arguments to the public classes and functions."""

import operator
from typing import Any

from torch.utils.data import IterableDataset

from tk_data._common.groups import check_group, distributed


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    return number


def place_of(index: int, length: int) -> int:
    """Check an index into a dataset. A negative one counts from the end."""
    if not -length <= (place := operator.index(index)) < length:
        raise IndexError(f"Index {index} is out of range for {length} samples.")
    return place % length


def dataset_length(dataset: Any) -> int:
    name = type(dataset).__name__
    if isinstance(dataset, IterableDataset):
        raise TypeError(
            f"{name} is an IterableDataset, which has no index to resume from. Give the Loader "
            "Stream(make, lanes=n), where make(lane, lanes, epoch) returns one lane's samples and "
            "does not look at the rank or the worker, or use a map-style dataset."
        )
    if not (length := len(dataset)):
        raise ValueError(f"The dataset is empty: this {name} has length 0.")
    return length


def rank_and_world_size(
    rank: int | None, world_size: int | None, group: Any = None
) -> tuple[int, int]:
    """Fill in what is `None` from `group`, or else from the default process group."""
    check_group(group)
    if group is not None:
        if rank is not None or world_size is not None:
            raise ValueError("group sets the rank and the world size; pass neither with it.")
        return group.rank(), group.size()
    dist = distributed()
    if world_size is None:
        world_size = dist.get_world_size() if dist else 1
    world_size = integer("world_size", world_size, 1)
    if rank is None:
        # `world_size=1` alone asks for the whole dataset, on whichever rank.
        rank = dist.get_rank() if dist and world_size > 1 else 0
    rank = integer("rank", rank, 0)
    if rank >= world_size:
        raise ValueError(f"rank={rank} must be below world_size={world_size}.")
    return rank, world_size
