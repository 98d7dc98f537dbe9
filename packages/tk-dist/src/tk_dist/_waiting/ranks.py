"""A wait for the other ranks, which names those that have not come.

A rank that has waited for a few seconds sets its bit in the group's key-value store, and clears it
when the wait ends. The ranks whose bit is not set are late. A healthy step never uses the store.
"""

# torch re-exports what this uses in a way that mypy does not follow.
# mypy: disable-error-code="attr-defined, name-defined"

import contextlib
import functools
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from tk_dist._torch import store_of
from tk_dist._waiting.blocking import Group, disconnect, in_thread, last_moment, timeout_seconds
from tk_dist._waiting.monitor import Wait, name_ranks

T = TypeVar("T")

BACKWARD = "the gradient sums of backward()"

_BITS = 62  # Ranks for each of the store's 64-bit counters.
_STORE_SECONDS = 3.0
# torch raises a plain RuntimeError for all of these.
_TIMED_OUT = "Timed out waiting"
_CONNECTION_LOST = re.compile("by (remote )?peer|Broken pipe|pair closure|Connection closed")


class RankTimeoutError(TimeoutError, RuntimeError):
    """Also a RuntimeError, which is what torch raises for a collective's timeout."""


def ask_store(question: Callable[[], T]) -> T | None:
    """Return None if the store does not answer soon: its host may be the rank that is stuck."""
    with contextlib.suppress(RuntimeError, TimeoutError):
        return in_thread(question).result(_STORE_SECONDS)
    return None


class _Attendance:
    """Which ranks of a group are waiting in one call."""

    def __init__(self, call: str, group: dist.ProcessGroup) -> None:
        self._store = dist.PrefixStore(f"tk/waiting/{call}", store_of(group))
        self._ranks, self._index = dist.get_process_group_ranks(group), group.rank()
        self._last_report = b""

    def enter(self) -> None:
        self._store.add(str(self._index // _BITS), 1 << self._index % _BITS)
        self._last_report = self._store.compare_set("report", "", "none")

    def leave(self) -> None:
        self._store.add(str(self._index // _BITS), -(1 << self._index % _BITS))

    def absent(self) -> list[int]:
        words = [self._store.add(str(n), 0) for n in range(-(-len(self._ranks) // _BITS))]
        return [r for n, r in enumerate(self._ranks) if not words[n // _BITS] >> n % _BITS & 1]

    def is_my_turn(self) -> bool:
        """Claim the next report, unless another rank has reported since this one last asked."""
        claim = f"{self._index} {time.monotonic()}"
        self._last_report = self._store.compare_set("report", self._last_report.decode(), claim)
        return self._last_report.decode() == claim


class WaitForRanks(Wait):
    """Put this around the collectives of `call`, a phrase such as "barrier()"."""

    def __init__(self, call: str, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._call, self._group, self._rank = call, group, dist.get_rank()
        self._lock = threading.Lock()
        self._ended = False
        self._attendance: _Attendance | None = None
        self._absent: list[int] | None = None  # As last seen.

    @functools.cached_property
    def _timeout(self) -> float:
        return timeout_seconds(self._group)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        with self._lock:
            if self._ended:
                return
            self._ended = True
        if error is not None and not isinstance(error, Exception):
            # After Ctrl-C the ranks are out of step, and the next collective would get this one's
            # data. A pending one would also keep the process from exiting.
            disconnect(self._group)
        elif isinstance(error, RuntimeError) and self._is_transport_error(error):
            self._explain(error)  # The bit stays set, for the other ranks' errors.
        elif self._attendance is not None:
            ask_store(self._attendance.leave)

    def tick(self) -> None:
        with contextlib.suppress(ValueError):  # Another thread has just destroyed the group.
            if self._attendance is None and (self.is_slow() or self.seconds > self._timeout / 4):
                with self._lock:
                    if self._ended:
                        return
                    attendance = self._attendance = _Attendance(self._call, self._group)
                ask_store(attendance.enter)
            super().tick()

    def message(self) -> str | None:
        if self._attendance is None:
            return None
        my_turn = ask_store(self._attendance.is_my_turn)
        absent = None if my_turn is None else self._look()
        if my_turn is False:
            return None
        return (
            f"Rank {self._rank} has waited {self.seconds:.0f} s in {self._call}. {_cause(absent)} "
            f"The timeout is {self._timeout:g} s."
        )

    def _look(self) -> list[int] | None:
        absent = ask_store(self._attendance.absent) if self._attendance else None
        if absent is not None:
            self._absent = absent
        return absent

    @staticmethod
    def _is_transport_error(error: RuntimeError) -> bool:
        return _TIMED_OUT in str(error) or bool(_CONNECTION_LOST.search(str(error)))

    def _explain(self, error: RuntimeError) -> None:
        seconds = self.seconds
        self._look()
        # When one rank's time is up it closes its connections, often a moment before ours is.
        if _TIMED_OUT in str(error) or seconds > 0.9 * self._timeout:
            cause = _cause(self._absent) if self._attendance else "Another rank did not answer."
            raise RankTimeoutError(
                f"Rank {self._rank} gave up after {seconds:.0f} s in {self._call}. {cause} If a "
                "rank needs that long, pass a larger timeout= to init()."
            ) from error
        late = f" Until then it waited for {name_ranks(self._absent)}." if self._absent else ""
        error.add_note(
            f"Rank {self._rank} lost a connection after {seconds:.0f} s in {self._call}.{late} "
            "Another rank has died, ended or given up: the cause is in that rank's output."
        )


def _cause(absent: list[int] | None) -> str:
    if absent is None:
        return (
            "The job's store does not answer, so the late ranks are unknown. Its host, usually "
            "rank 0, may be stopped or cut off."
        )
    if not absent:
        return "All ranks have come, so one of them is stopped, or the network is slow or down."
    return f"Missing: {name_ranks(absent)}, which may be slow, stuck or in another call."


class WaitOnGpu(WaitForRanks):
    """A CUDA stream's wait for other ranks, while the host runs ahead.

    It ends by itself once the stream has done what was queued on it so far.
    """

    def __init__(self, call: str, group: dist.ProcessGroup, stream: torch.cuda.Stream) -> None:
        super().__init__(call, group)
        self._device, self._event = stream.device, stream.record_event()
        self._said_last_word = False

    def tick(self) -> None:
        if not self.is_slow():
            return  # A healthy step makes no CUDA call from this thread.
        torch.cuda.set_device(self._device)  # Or the query would make a context on GPU 0.
        with contextlib.suppress(RuntimeError, ValueError):  # The group or the GPU has failed.
            if self._event.query():
                self.__exit__(None, None, None)
                return
            super().tick()
            if not self._said_last_word and self.seconds > last_moment(self._group):
                self._said_last_word = True
                self.report()


def waiting(call: str, group: Group = None) -> contextlib.AbstractContextManager[object]:
    """Return a `WaitForRanks`, or a block that does nothing if there is no other rank."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        return WaitForRanks(call, group or dist.group.WORLD)  # type: ignore[arg-type]
    return contextlib.nullcontext()
