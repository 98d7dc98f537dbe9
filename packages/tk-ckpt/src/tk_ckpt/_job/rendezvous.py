"""Meeting the other ranks in torch's store, and naming those that are late."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import TimedWait
from tk_ckpt._common import waiting
from tk_ckpt._common.attendance import Attendance, RollCall, name_ranks
from tk_ckpt._common.groups import ask_store, default_store


class Rendezvous:
    """Making one waits for all ranks. They then have a part of the store that is theirs alone."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._reason: str | None = None  # Why a rank has given up, or "" if none has.
        shared = dist.PrefixStore("tk-ckpt", default_store())  # type: ignore[attr-defined]
        roll = functools.cache(lambda: RollCall(shared, rank, size))
        wait = TimedWait(
            lambda: _name(ask_store(lambda: roll().absent()), "to make its Checkpointer"),
            timeout,
            lambda: ask_store(lambda: roll().speaks) is not False,
        )
        # On a thread, since the store's host may be the rank that is frozen.
        wait.until(lambda: Task(lambda: roll().is_complete(), "roll").start().result(wait.tick))
        self._store = roll().store

    def store(self, purpose: str) -> Any:
        """Return a part of the store that no other attempt, Checkpointer or purpose has used."""
        return dist.PrefixStore(purpose, self._store)  # type: ignore[attr-defined]

    def wait(self, point: str, doing: str, root: int | None = None) -> Callable[[], None]:
        """Begin a wait for all ranks at `point`, and return what to call while it lasts.

        `doing` completes "Waiting for rank 1 ...". Once all are there, they wait for `root`.
        """
        attendance = Attendance(lambda: self.store(point), range(self._size), self._rank)

        def what() -> str:
            late = attendance.absent()
            return _name([root] if late == [] and root not in (None, self._rank) else late, doing)

        wait = TimedWait(what, self._timeout, attendance.is_my_turn)

        def check() -> None:
            if wait.seconds >= min(1, self._timeout / 4, waiting.FIRST_NOTICE / 4):
                attendance.enter()
            try:
                wait.tick()
            except TimeoutError as error:
                reason = self._reason = f"{error} (on rank {self._rank})"
                ask_store(lambda: self._store.set("gave up", reason))
                raise

        return check

    def lost(self, rank: int | None) -> OSError:
        """Explain a closed connection. The other side may only have timed out."""
        if self._reason is None:  # Unlike `get`, this does not wait for the key to appear.
            found = ask_store(lambda: self._store.compare_set("gave up", "", ""))
            self._reason = (found or b"").decode()
        if self._reason:
            return TimeoutError(self._reason)
        who = "Another rank" if rank is None else f"Rank {rank}"
        return ConnectionError(f"{who} has died or left its Checkpointer. Its log says why.")


def _name(ranks: list[Any] | None, doing: str) -> str:
    if not ranks or len(ranks) > 1:
        doing = doing.replace(" its ", " their ")
    if ranks:
        return f"{name_ranks(ranks)} {doing}"
    return f"the other ranks {doing} (rank 0, or the node with torch's store, may be frozen)"
