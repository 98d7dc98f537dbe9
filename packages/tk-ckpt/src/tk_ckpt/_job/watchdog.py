"""Noticing that steps have stopped, and showing where. It never ends the job."""

import contextlib
import ctypes
import faulthandler
import logging
import math
import os
import re
import signal
import struct
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic
from types import CodeType, FrameType

import psutil

from tk_ckpt._base import waiting
from tk_ckpt._base.threads import Task

logger = logging.getLogger("tk.ckpt")

# This process, its forks and tk-data's workers print their stacks on this signal. Any other
# process ignores it.
_DUMP = signal.SIGURG
_STDERR = 2

Place = tuple[tuple[CodeType, int], ...]  # The lines that the training loop's functions are at.


class Watchdog:
    """Watches `calls` from a thread, so that a step pays for nothing but counting.

    A pause that has ended well, such as an evaluation, may take twice as long the next time
    before it is mentioned. That holds only for its own lines of the script, so a hang anywhere
    else is still noticed after a minute.
    """

    def __init__(self, rank: int) -> None:
        self.calls = 0  # Of `save` and `maybe_save`.
        self.step: int | None = None
        self.each_step = False  # Whether a call is to be expected after each step.
        self._rank, self._restoring = rank, False
        self._loop: set[CodeType] = set()
        self._pauses: dict[Place, float] = {}
        self._open = threading.Lock()
        self._open.acquire()
        self._task = Task(self._run, "watchdog")

    def open(self) -> None:
        faulthandler.register(_DUMP, file=_STDERR, all_threads=True)
        self._task.start(or_run_here=False)

    def close(self) -> None:
        if self._open.locked():
            self._open.release()
        self._task.wait(1)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """A restore can hang on its disk, in any script."""
        self._restoring = True
        try:
            yield
        finally:
            self._restoring = False

    def find_loop(self) -> None:
        """Note the functions that the script calls `maybe_save` from."""
        self.each_step = True
        self._loop = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}

    def _run(self) -> None:
        first = waiting.FIRST_NOTICE
        with _alarm() as put_off_alarm:
            calls, since, notice = self.calls, monotonic(), first
            places: set[Place] = set()
            put_off_alarm(first)
            while not self._open.acquire(timeout=first / 60):
                put_off_alarm(first)
                pause = monotonic() - since
                if self.calls != calls:
                    # The first step may compile, which says nothing about later ones.
                    for place in (places if calls else ()) if self.each_step else [()]:
                        self._pauses[place] = max(pause, self._pauses.get(place, 0))
                    calls, since, notice, places = self.calls, monotonic(), first, set()
                elif pause >= first / 2 and (frame := _main_frame()):
                    places.add(place := self._place(frame))
                    # A script that only restores, or saves once an epoch, is silent for long.
                    silent = not (self.each_step or self._restoring)
                    usual = self._pauses.get(place, 15 * first if silent else 0)
                    # If the Checkpointer itself is waiting, it says for what.
                    explained = monotonic() - waiting.last_check < first / 2
                    if pause >= max(notice, 2 * usual) and not explained:
                        self._report(pause, frame, with_stacks=notice == first)
                        notice = 2 * pause
                    del frame  # Or it would keep the tensors of a finished call alive.

    def _place(self, frame: FrameType) -> Place:
        stack = traceback.walk_stack(frame)
        return tuple((frame.f_code, line) for frame, line in stack if frame.f_code in self._loop)

    def _report(self, pause: float, frame: FrameType, with_stacks: bool) -> None:
        last = "its start" if self.step is None else f"step {self.step}"
        code = frame.f_code
        text = (
            f"Rank {self._rank} has finished no step for {pause:.0f} s, since {last}. It is in "
            f"{code.co_name} ({code.co_filename}, line {frame.f_lineno})."
        )
        if not with_stacks:
            logger.warning("%s", text)
            return
        logger.warning(
            "%s If that is a long evaluation or compilation, all is well. Its workers' stacks "
            "follow on stderr, and these are its own:\n%s",
            text,
            _own_stacks(),
        )
        _dump_children(self._rank)


def _main_frame() -> FrameType | None:
    """Return where the main thread is, unless it has ended or sits at a prompt."""
    main = threading.main_thread()
    if hasattr(sys, "ps1") or not main.is_alive():
        return None
    return sys._current_frames().get(main.ident or 0)


def _own_stacks() -> str:
    try:
        with tempfile.TemporaryFile("w+") as file:
            faulthandler.dump_traceback(file, all_threads=True)
            file.seek(0)
            if text := file.read().rstrip():
                return text
    except OSError:
        pass
    faulthandler.dump_traceback(_STDERR, all_threads=True)  # The disk may be full.
    return "(on stderr)"


def _dump_children(rank: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, psutil.Error):
            status = Path(f"/proc/{child.pid}/status").read_text()
            caught = re.search(r"SigCgt:\s*(\w+)", status)
            # Go programs, such as W&B's service, catch this signal for their own ends.
            if caught and int(caught[1], 16) >> (_DUMP - 1) & 1 and _is_python(child):
                os.write(_STDERR, f"Stacks of process {child.pid}, of rank {rank}:\n".encode())
                child.send_signal(_DUMP)
                time.sleep(0.1)  # One at a time, or their lines would mix.


def _is_python(process: psutil.Process) -> bool:
    return bool(process.exe() == psutil.Process().exe())


@contextlib.contextmanager
def _alarm() -> Iterator[Callable[[float], object]]:
    """Yield a function that has the kernel dump the stacks unless it is called again in time.

    C code that hangs with the interpreter lock held stops the watchdog's thread, too. A POSIX
    timer leaves the script its own `signal.alarm` and `faulthandler.dump_traceback_later`.
    """
    timer, clock = ctypes.c_void_p(), time.CLOCK_MONOTONIC
    event = struct.pack("Pii48x", 0, _DUMP, 0)  # `struct sigevent`, with SIGEV_SIGNAL.
    library = ctypes.CDLL("librt.so.1") if sys.platform == "linux" else None
    if library is None or library.timer_create(clock, event, ctypes.byref(timer)):
        yield lambda seconds: None
        return

    def put_off(seconds: float) -> object:
        once = struct.pack("4l", 0, 0, math.ceil(seconds), 0)  # `struct itimerspec`.
        return library.timer_settime(timer, 0, once, None)

    try:
        yield put_off
    finally:
        library.timer_delete(timer)
