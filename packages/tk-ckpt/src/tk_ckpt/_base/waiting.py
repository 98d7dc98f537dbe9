"""Waits for ranks, writes and GPUs. They end at the Checkpointer's timeout, or after Ctrl-C."""

import math
import sys
import threading
from collections.abc import Callable, Iterable
from time import monotonic

import torch

from tk_ckpt._common import waiting

_GRACE_AFTER_INTERRUPT = 5.0

last_check = -math.inf  # When any wait was last under way.


class TimedWait(waiting.Wait):
    """One wait, from now on. Call `tick` a few times a second while it lasts.

    `what` completes "Still waiting for ...". It and `speaks` are called only when there is
    something to say, so they may be slow.
    """

    def __init__(
        self, what: Callable[[], str], timeout: float, speaks: Callable[[], bool] = lambda: True
    ) -> None:
        super().__init__(lambda: what() if speaks() else None)
        self._what, self._timeout = what, timeout

    def tick(self) -> bool:
        """Log a notice if one is due, or raise TimeoutError."""
        global last_check
        last_check = monotonic()
        if self.seconds >= self._timeout:
            raise TimeoutError(
                f"Gave up after {self._timeout:g} s of waiting for {self._what()}. If that can "
                "take so long, give the Checkpointer a larger timeout."
            )
        return super().tick()


class InterruptDeadline:
    """Passes Ctrl-C on to the waits of background threads, which Python does not interrupt."""

    def __init__(self) -> None:
        self.exempt = False  # Set while the script saves in answer to Ctrl-C.
        self._deadline = math.inf

    def start(self) -> None:
        self._deadline = min(self._deadline, monotonic() + _GRACE_AFTER_INTERRUPT)

    def check(self) -> None:
        """Raise InterruptedError a few seconds after Ctrl-C has begun to end the script."""
        # A script without a `with` block tells nobody, but Python keeps what ended it.
        ended_by = getattr(sys, "last_type", None)
        if ended_by is KeyboardInterrupt and not threading.main_thread().is_alive():
            self.start()
        if monotonic() >= self._deadline and not self.exempt:
            raise InterruptedError("it was still under way some seconds after Ctrl-C")


def gpu_fence(devices: Iterable[torch.device]) -> Callable[[], None]:
    """Return a function that waits, on any thread, for the work that is queued on them now."""
    # A blocking event lets the thread sleep, where it would spin.
    events = {gpu: torch.cuda.Event(blocking=True) for gpu in devices if gpu.type == "cuda"}
    for gpu, event in events.items():
        event.record(torch.cuda.current_stream(gpu))

    def wait() -> None:
        for gpu, event in events.items():
            with torch.cuda.device(gpu):  # A new thread would open a context on GPU 0.
                event.synchronize()

    return wait
