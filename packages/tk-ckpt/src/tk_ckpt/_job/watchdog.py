"""Noticing that steps have stopped, and showing where. It never ends the job."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import traceback
from time import monotonic

import psutil

from tk_ckpt._base import waiting as timed_waits
from tk_ckpt._base.threads import Task
from tk_ckpt._common import logger, waiting
from tk_ckpt._job.signals import check_signal

# This process, its forks and tk-data's workers print their stacks on this signal. Any other
# Python process ignores it.
_DUMP = signal.SIGURG
_STDERR = 2

_timer_lock = threading.Lock()
_timer_is_set = False


class Watchdog:
    """Watches the Checkpointer's calls from a thread, so that a step pays only for counting."""

    def __init__(self, rank: int) -> None:
        self._calls = 0
        self._step: int | None = None
        self.trains = False  # A script that only evaluates makes no further call.
        self.calls_each_step = False  # One that saves once an epoch makes few.
        self._rank, self._open = rank, threading.Lock()
        self._open.acquire()
        self._task = Task(self._run, "watchdog")

    def note_call(self, step: int | None = None) -> None:
        self._calls, self._step = self._calls + 1, step

    def open(self) -> None:
        _cancel_timer_before_forks()
        faulthandler.register(_DUMP, file=_STDERR, all_threads=True)
        self._task.start(or_run_here=False)

    def close(self) -> None:
        if self._open.locked():
            self._open.release()
        self._task.wait(1)

    def _run(self) -> None:
        limit = waiting.FIRST_NOTICE
        calls, since, reported, longest = self._calls, monotonic(), 0.0, 0.0
        while not self._open.acquire(timeout=min(limit / 10, 0.25)):
            # C code that hangs with the GIL stops this thread too. The timer then runs out.
            with _timer_lock:
                _set_timer(limit)
            check_signal()
            if self._calls != calls:
                longest = 0.0 if self.calls_each_step else max(longest, monotonic() - since)
                calls, since, reported = self._calls, monotonic(), 0.0
            pause = monotonic() - since
            # If the Checkpointer itself is waiting, it says for what.
            explained = monotonic() - timed_waits.last_check < limit / 2
            due = max(limit if self.trains else 30 * limit, 2 * longest, 2 * reported)
            if pause >= due and not explained:
                self._report(pause, with_stacks=not reported)
                reported = pause
        with _timer_lock:
            _set_timer(None)

    def _report(self, pause: float, with_stacks: bool) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None or hasattr(sys, "ps1") or not threading.main_thread().is_alive():
            return  # The script has ended, or sits at a prompt.
        last = "its start" if self._step is None else f"step {self._step}"
        text = (
            f"Rank {self._rank} has finished no step for {pause:.0f} s, since {last}. It is in "
            f"{frame.f_code.co_name} ({frame.f_code.co_filename}, line {frame.f_lineno})."
        )
        if not with_stacks:
            logger.warning("%s", text)
            return
        logger.warning(
            "%s If that is a long evaluation or compilation, all is well. Its workers' stacks "
            "follow on stderr, and this is its own:\n%s",
            text,
            "".join(traceback.format_stack(frame)).rstrip(),
        )
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.exe() == psutil.Process().exe():  # Go programs have a use for the signal.
                    child.send_signal(_DUMP)
                    time.sleep(0.1)  # One at a time, or their lines would mix.


def _set_timer(seconds: float | None) -> None:
    """Have the stacks dumped after so long. All watchdogs share the process's one timer."""
    global _timer_is_set
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds, file=_STDERR)
    elif _timer_is_set:
        faulthandler.cancel_dump_traceback_later()
    _timer_is_set = seconds is not None


@functools.cache
def _cancel_timer_before_forks() -> None:
    """A child would hang at its exit, waiting for the timer's thread, which a fork leaves out."""
    release = _timer_lock.release
    # These run in reverse order.
    os.register_at_fork(before=lambda: _set_timer(None))
    os.register_at_fork(before=_timer_lock.acquire, after_in_parent=release, after_in_child=release)
