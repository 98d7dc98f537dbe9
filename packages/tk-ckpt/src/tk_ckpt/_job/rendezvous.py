"""Meeting the other ranks in torch's store, and naming those that are late."""

import functools
from collections.abc import Callable
from concurrent.futures import wait as wait_for
from typing import Any

import torch.distributed as dist

from tk_ckpt._base.waiting import TimedWait
from tk_ckpt._common import waiting
from tk_ckpt._common.attendance import Attendance, RollCall, name_ranks
from tk_ckpt._common.groups import ask_store, default_store


class Rendezvous:
    """Making one waits for all ranks. They then have a part of the store that is theirs alone."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._reason: str | None = None
        shared = dist.PrefixStore("tk-ckpt", default_store())  # type: ignore[attr-defined]
        roll = functools.cache(lambda: RollCall(shared, rank, size))
        wait = TimedWait(
            lambda: _name(ask_store(lambda: roll().absent()), "to make its Checkpointer"),
            timeout,
            lambda: ask_store(lambda: roll().speaks) is not False,
        )

        def is_complete() -> bool:
            # On a thread, since the store's host may be the rank that is frozen.
            answer = waiting.in_thread(lambda: roll().is_complete())
            while not wait_for([answer], waiting.POLL).done:
                wait.check()
            if not answer.result():
                wait.check()
            return answer.result()

        wait.until(is_complete)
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
                wait.check()
            except TimeoutError as error:
                reason = self._reason = f"{error} (on rank {self._rank})"
                ask_store(lambda: self._store.set("gave up", reason))
                raise

        return check

    def reason_for_giving_up(self) -> str:
        """Return the message of a rank whose wait has timed out, or "" if there is none."""

        def read() -> str:
            return self._store.get("gave up").decode() if self._store.check(["gave up"]) else ""

        if self._reason is None:
            self._reason = ask_store(read) or ""
        return self._reason


def _name(ranks: list[Any] | None, doing: str) -> str:
    if not ranks or len(ranks) > 1:
        doing = doing.replace(" its ", " their ")
    if ranks:
        return f"{name_ranks(ranks)} {doing}"
    return f"the other ranks {doing} (rank 0, or the node with torch's store, may be frozen)"
