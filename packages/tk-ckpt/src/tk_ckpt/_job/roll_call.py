"""Finding out which ranks are late. A collective cannot tell, so this uses torch's store.

A rank that has waited at some point for a second signs in there. Those that have not signed in
are the late ones. The store is not touched during a healthy step.
"""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist

from tk_ckpt._base import waiting
from tk_ckpt._base.threads import Task
from tk_ckpt._base.waiting import POLL, Wait
from tk_ckpt._torch import default_store

Result = TypeVar("Result")

_STORE_SECONDS = 3  # The store's host may be the rank that is frozen.
_MOST_NAMED = 16

# How many Checkpointers each default group has had. All ranks count alike.
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class RollCall:
    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        serial = _serials[dist.group.WORLD] = _serials.get(dist.group.WORLD, 0) + 1
        self._store = dist.PrefixStore(f"tk-ckpt/{serial}", default_store())  # type: ignore[attr-defined]
        self._reason: str | None = None

    def store(self, purpose: str) -> Any:
        """Return a part of torch's store that no other Checkpointer or purpose has used."""
        return dist.PrefixStore(purpose, self._store)  # type: ignore[attr-defined]

    def gather(self, doing: str) -> None:
        """Wait until all ranks have called this."""
        check, ended = self.wait("start", doing), False

        def count() -> None:
            # Polling, since a blocking wait would keep the store's connection to itself.
            self._store.set(f"start/{self._rank}", "")
            present, pause = self._store.add("started", 1), 0.0005
            while present < self._size and not ended:
                time.sleep(pause := min(1.5 * pause, POLL))
                present = self._store.add("started", 0)

        task = Task(count, "roll call")
        try:
            task.start().result(check)
        finally:
            ended = True
            task.wait(2 * POLL)
        if reason := self.reason_for_giving_up():  # This rank has come too late.
            raise TimeoutError(reason)
        self._reason = None

    def wait(self, point: str, doing: str, chair: int | None = None) -> Callable[[], None]:
        """Begin a wait for all ranks at `point`, and return what to call while it lasts.

        `doing` completes "Waiting for rank 1 ...". `chair` is who all wait for once all are there.
        """

        def late() -> list[int]:
            found = self._ask(lambda: list(islice(self._absent(point), _MOST_NAMED + 1)))
            return [chair] if found == [] and chair not in (None, self._rank) else found or []

        def another_speaks() -> bool:
            absent = late()
            return bool(absent) and any(rank not in absent for rank in range(self._rank))

        wait = Wait(lambda: _name(late(), doing), self._timeout, another_speaks)
        sign_in_after = min(1, self._timeout / 4, waiting.FIRST_NOTICE / 4)
        sign_in = functools.cache(lambda: self._ask(lambda: self._sign_in(point)))

        def check() -> None:
            if wait.elapsed >= sign_in_after:
                sign_in()
            try:
                wait.check()
            except TimeoutError as error:
                reason = self._reason = f"{error} (on rank {self._rank})"
                self._ask(lambda: self._store.set("gave up", reason))
                raise

        return check

    def reason_for_giving_up(self) -> str | None:
        """Return the message of a rank whose wait has timed out, if there is one."""

        def read() -> str:
            return self._store.get("gave up").decode() if self._store.check(["gave up"]) else ""

        if self._reason is None:
            self._reason = self._ask(read) or ""
        return self._reason

    def _sign_in(self, point: str) -> None:
        self._store.set(f"{point}/{self._rank}", "")

    def _absent(self, point: str, ranks: range | None = None) -> Iterator[int]:
        """Bisect, as a thousand ranks must not each ask about a thousand others."""
        ranks = range(self._size) if ranks is None else ranks
        keys = [f"{point}/{rank}" for rank in ranks if rank != self._rank]
        if not keys or self._store.check(keys):
            return
        if len(ranks) == 1:
            yield ranks[0]
        else:
            yield from self._absent(point, ranks[: len(ranks) // 2])
            yield from self._absent(point, ranks[len(ranks) // 2 :])

    def _ask(self, question: Callable[[], Result]) -> Result | None:
        """Use the store, or return None if it is gone or does not answer."""
        task = Task(question, "roll call").start()
        with contextlib.suppress(RuntimeError, OSError):
            if task.wait(_STORE_SECONDS):
                return task.result()
        return None


def _name(ranks: list[int], doing: str) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} {doing}"
    named = ", ".join(map(str, ranks[:_MOST_NAMED])) + " and more" * (len(ranks) > _MOST_NAMED)
    doing = doing.replace(" its ", " their ")
    if ranks:
        return f"ranks {named} {doing}"
    return f"the other ranks {doing} (rank 0, or the node with torch's store, may be frozen)"
