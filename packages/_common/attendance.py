"""Which ranks are late. A collective cannot tell, so this uses torch's key-value store."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from .groups import ask_store

_BITS = 62  # Ranks for each of the store's 64-bit counters.
_MOST_NAMED = 16


def name_ranks(ranks: Sequence[int]) -> str:
    """Return a list of ranks for a message, shortened if it is long.

    Examples:
        >>> name_ranks([1]), name_ranks([1, 2])
        ('rank 1', 'ranks 1, 2')
    """
    named, more = ", ".join(map(str, ranks[:_MOST_NAMED])), len(ranks) - _MOST_NAMED
    return f"rank{'s' * (len(ranks) != 1)} {named}" + (f" and {more} more" if more > 0 else "")


class Attendance:
    """The ranks that are waiting in one call. No method blocks for long, or raises.

    A rank sets its bit once it has waited for a while, so a healthy step never uses the store.
    Those whose bit is not set are late.

    Args:
        store: Returns the part of the store that belongs to this call.
        ranks: All that should come, this `rank` among them.
    """

    def __init__(self, store: Callable[[], Any], ranks: Sequence[int], rank: int) -> None:
        self._store, self._ranks, self._rank = store, ranks, rank
        self._word, self._bit = divmod(ranks.index(rank), _BITS)
        self._last_claim = ""
        self.entered = False

    def enter(self) -> None:
        def enter() -> None:
            self._store().add(str(self._word), 1 << self._bit)
            self._last_claim = self._store().compare_set("speaker", "", "nobody").decode()

        if not self.entered:
            self.entered = True
            ask_store(enter)

    def leave(self) -> None:
        """Clear this rank's bit, if the same part of the store will serve another call."""
        if self.entered:
            self.entered = False
            ask_store(lambda: self._store().add(str(self._word), -(1 << self._bit)))

    def absent(self) -> list[int] | None:
        """Return the ranks that have not entered, or None if the store does not answer."""

        def read() -> list[int]:
            store = self._store()
            words = [store.add(str(n), 0) for n in range(-(-len(self._ranks) // _BITS))]
            return [r for n, r in enumerate(self._ranks) if not words[n // _BITS] >> n % _BITS & 1]

        return ask_store(read)

    def is_my_turn(self) -> bool:
        """Claim the next notice, unless another rank has given one since this rank last asked."""
        claim = f"{self._rank} {time.monotonic()}"
        answer = ask_store(lambda: self._store().compare_set("speaker", self._last_claim, claim))
        if answer is None:
            return True
        self._last_claim = answer.decode()
        return bool(self._last_claim == claim)


class RollCall:
    """A meeting of all ranks, which gives them a part of the store that was never used before.

    torchrun keeps its store when it restarts the ranks, with the dead ranks' addresses in it, and
    its nodes may disagree on the number of restarts. So each rank draws a ticket, and rank 0
    announces a new prefix along with the highest ticket so far. An announcement with a lower
    ticket than a rank's own is left over from an earlier attempt.

    Its methods block while the store does not answer.
    """

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._shared, self._rank, self._size = store, rank, size
        self._ticket = store.add("tk/tickets", 1)
        self.store: Any = None  # The new part.
        self.speaks = True  # Whether this rank should report the wait. The first to come does.

    def is_complete(self) -> bool:
        """Tell whether all ranks have come. Each must poll this until they have."""
        if self._rank == 0:
            highest = self._shared.add("tk/tickets", 0)
            self._shared.set("tk/announcement", f"{self._ticket} {highest}")
        if self.store is None and self._shared.check(["tk/announcement"]):
            name, highest = map(int, self._shared.get("tk/announcement").split())
            if highest >= self._ticket:
                self._sign_in(f"tk/{name}")
        return self.store is not None and self.store.add("present", 0) >= self._size

    def absent(self) -> list[int]:
        if self.store is None:
            return [0]
        return [rank for rank in range(self._size) if not self.store.add(f"present/{rank}", 0)]

    def _sign_in(self, prefix: str) -> None:
        import torch.distributed as dist

        self.store = dist.PrefixStore(prefix, self._shared)  # type: ignore[attr-defined]
        if self.store.add(f"present/{self._rank}", 1) > 1:
            raise ValueError(
                f"Two processes came as rank {self._rank}. Give each its own rank, and each job "
                "its own MASTER_PORT."
            )
        self.speaks = self.store.add("present", 1) == 1
