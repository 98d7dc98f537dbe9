"""The mark for state that differs by rank."""

from collections.abc import Callable
from typing import Any

Reshard = Callable[[list[Any], int, int], Any]


class PerRank:
    """Mark an entry of a `Checkpointer`'s state as differing by rank.

    Each rank gets back what it saved. An object that has a `reshard_state` method needs no mark.

    Args:
        obj: Anything that `state` may hold. It stays at hand as the attribute `obj`, which a
            restore rebinds if it is a number or another value that cannot change in place.
        reshard: Called as `reshard(states, rank, world_size)` when the world size has changed,
            with what each old rank saved. It returns this rank's state. Without it, a new world
            size is an error.

    Examples:
        >>> def share(counts, rank, world_size):
        ...     return sum(counts) if rank == 0 else 0
        >>> state = {"tokens": PerRank(0, reshard=share)}
        >>> state["tokens"].obj += 512
    """

    def __init__(self, obj: Any, *, reshard: Reshard | None = None) -> None:
        if reshard is not None and not callable(reshard):
            raise TypeError(
                f"reshard={reshard!r} must be a function of (states, rank, world_size)."
            )
        self.obj = obj
        self._reshard = reshard

    def __repr__(self) -> str:
        return f"PerRank({self.obj!r})"
