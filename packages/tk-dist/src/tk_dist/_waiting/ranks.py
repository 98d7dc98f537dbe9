"""A wait for the other ranks, which names those that have not come."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from tk_dist._common import waiting as waits
from tk_dist._common.attendance import Attendance, name_ranks
from tk_dist._common.groups import attempt_store, distributed
from tk_dist._waiting.blocking import Group, disconnect, last_moment, timeout_seconds

BACKWARD = "the gradient sums of backward()"

# torch raises a plain RuntimeError for all of these.
_TIMED_OUT = "Timed out waiting"
_CONNECTION_LOST = re.compile("by (remote )?peer|Broken pipe|pair closure|Connection closed")


class RankTimeoutError(TimeoutError, RuntimeError):
    """Also a RuntimeError, which is what torch raises for a collective's timeout."""


@contextlib.contextmanager
def waiting(call: str, group: Group = None) -> Iterator[None]:
    """Put this around the collectives of `call`, a phrase such as "barrier()"."""
    if not distributed() or dist.get_world_size(group) == 1:
        yield
        return
    wait = _WaitForRanks(call, group)
    try:
        with wait.watched():
            yield
    except (KeyboardInterrupt, SystemExit):
        # The ranks are now out of step, and the next collective would get this one's data. A
        # pending one would also keep the process from exiting.
        disconnect(group)
        raise
    except BaseException as error:
        if isinstance(error, RuntimeError) and _is_transport_error(error):
            wait.explain(error)  # This rank still counts as present, for the other ranks' errors.
        else:
            wait.end()
        raise
    wait.end()


class _WaitForRanks(waits.Wait):
    def __init__(self, call: str, group: Group) -> None:
        super().__init__()
        self._call, self._group, self._rank = call, group, dist.get_rank()
        self._lock, self._ended = threading.Lock(), False
        self._attendance: Attendance | None = None  # Made once the wait is slow.
        self._absent: list[int] | None = None  # As last seen.

    @functools.cached_property
    def _timeout(self) -> float:
        return timeout_seconds(self._group)

    def is_slow(self) -> bool:
        return self.seconds > min(waits.FIRST_NOTICE / 20, self._timeout / 4)

    def tick(self) -> bool:
        with contextlib.suppress(ValueError):  # Another thread has just destroyed the group.
            with self._lock:
                if self._attendance is None and not self._ended and self.is_slow():
                    store = functools.partial(attempt_store, f"waiting/{self._call}", self._group)
                    ranks = dist.get_process_group_ranks(self._group or dist.group.WORLD)  # type: ignore[arg-type]
                    self._attendance = Attendance(store, ranks, self._rank)
                    self._attendance.enter()
            return super().tick()
        return False

    def end(self) -> None:
        with self._lock:
            self._ended = True
            if self._attendance is not None:
                self._attendance.leave()

    def describe(self) -> str | None:
        if self._attendance is None or not self._attendance.is_my_turn():
            return None
        cause = _cause(self._look())
        text = f"the other ranks in {self._call}. {cause} The timeout is {self._timeout:g} s"
        return None if self._ended else text

    def explain(self, error: RuntimeError) -> None:
        """Raise a timeout that names the late ranks, or add a note to a lost connection."""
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

    def _look(self) -> list[int] | None:
        absent = self._attendance.absent() if self._attendance else None
        if absent is not None:
            self._absent = absent
        return absent


def _is_transport_error(error: RuntimeError) -> bool:
    return _TIMED_OUT in str(error) or bool(_CONNECTION_LOST.search(str(error)))


def _cause(absent: list[int] | None) -> str:
    if absent is None:
        return (
            "The job's store does not answer, so the late ranks are unknown. Its host, usually "
            "rank 0, may be stopped or cut off."
        )
    if not absent:
        return "All ranks have come, so one of them is stopped, or the network is slow or down."
    return f"Missing: {name_ranks(absent)}, which may be slow, stuck or in another call."


class WaitOnGpu(_WaitForRanks):
    """A CUDA stream's wait for other ranks, while the host runs ahead.

    It ends by itself once the stream has done what was queued on it so far.
    """

    def __init__(self, call: str, group: Group, stream: torch.cuda.Stream) -> None:
        super().__init__(call, group)
        self._device, self._event = stream.device, stream.record_event()
        self._reported_timeout = False
        self._watch: threading.Lock | None = self.watched()
        self._watch.acquire()

    def end(self) -> None:
        self._watch = None
        super().end()

    def tick(self) -> bool:
        with contextlib.suppress(RuntimeError, ValueError):  # The group or the GPU has failed.
            if not self.is_slow():
                return False  # A healthy step makes no CUDA call from this thread.
            torch.cuda.set_device(self._device)  # Or the query would make a context on GPU 0.
            if self._event.query():
                self.end()
            elif not self._reported_timeout and self.seconds > last_moment(self._group):
                self._reported_timeout = True  # NCCL is about to abort the process.
                self.report()
            else:
                return super().tick()
        return False
