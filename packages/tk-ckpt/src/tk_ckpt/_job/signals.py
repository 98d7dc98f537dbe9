"""Catching SIGTERM and SIGUSR1 for as long as a Checkpointer is open, and never losing one.

Python runs a handler only when the main thread returns from C code, which a hung collective never
does. So a thread hears of the signal through `signal.set_wakeup_fd`, and logs it at once.
"""

import contextlib
import functools
import logging
import os
import select
import signal
import sys
import threading
from time import monotonic
from typing import Any, NoReturn

from tk_ckpt._base.threads import Task

logger = logging.getLogger("tk.ckpt")

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# How long SIGTERM waits for a script's first `save` or `maybe_save`, if it looks like one that
# trains, and if it does not. Until that call there is next to nothing to lose.
_GRACE, _SHORT_GRACE = 5.0, 0.5
# Marks a signal that has reached our Python handler. The wakeup descriptor alone is no reason to
# end the process: a child that is signalled in the instant after a fork still writes to it.
_CONFIRMED = 0x80

_listeners: list["Listener"] = []
_previous: dict[int, Any] = {}  # The handlers that ours have replaced.
_herald: "_Herald | None" = None


class Listener:
    """Holds in `caught` the first signal since it was last cleared, or 0."""

    def __init__(self) -> None:
        self.caught = 0
        self.may_save = False  # The script has a `with` block or a schedule.
        self.saves = False  # It has called `save` or `maybe_save`, and will do so again.

    def open(self) -> None:
        _listeners.append(self)
        if _on_main_thread():
            _install()
        elif not _previous:
            logger.warning(
                "This Checkpointer will not save on SIGTERM or SIGUSR1: Python lets only the main "
                "thread catch signals. Make it on the main thread."
            )

    def answer(self) -> None:
        """Note that the script is on its way out, so that the signal needs nothing more."""
        if _herald is not None:
            _herald.announce(self.caught)
            _herald.unanswered = 0
        self.caught = 0

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if _listeners:
            return
        if _herald is not None and (number := _herald.unanswered):
            # The script has dropped its Checkpointer. The signal now does what it would have done.
            _herald.announce(number)
            if _previous.get(number) in (signal.SIG_DFL, None):
                _exit(number)
            if _on_main_thread():
                _uninstall()
            signal.raise_signal(number)
        elif _on_main_thread():
            _uninstall()


class _Herald:
    """The thread that logs signals, and that ends a script which has nothing to save."""

    def __init__(self) -> None:
        self.unanswered = 0
        self.ending = False  # Tells the handler to raise SystemExit.
        self._announced: dict[int, object] = {}
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._task = Task(self._run, "signals")

    def start(self) -> None:
        self._task.start(or_run_here=False)
        if (other := signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)  # asyncio needs it. Our handler still calls `send`.

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._write, bytes([number]))

    def stop(self, in_child: bool) -> None:
        if (other := signal.set_wakeup_fd(-1)) != self._write:
            signal.set_wakeup_fd(other)
        if not in_child:
            self.send(0)
        if in_child or self._task.wait(1):
            os.close(self._read)
            os.close(self._write)

    def announce(self, number: int) -> None:
        """Log a signal, the first time that it comes."""
        mine = object()
        if number and self._announced.setdefault(number, mine) is mine:
            if number == signal.SIGTERM and not _saving():
                plan = "This process has not begun to save, so it will stop in a moment."
            else:
                plan = "The job will save at its next maybe_save or save, and then stop."
            logger.warning("Caught %s. %s", signal.Signals(number).name, plan)

    def _run(self) -> None:
        if not self._listen(None, until=signal.SIGTERM | _CONFIRMED):
            return
        patient = any(listener.may_save for listener in _listeners)
        if not self._listen(_GRACE if patient else _SHORT_GRACE):
            return
        if not _saving():
            self.ending = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            if not self._listen(_GRACE):
                return
            if self.ending:  # The main thread is stuck in C code, so the handler has not run.
                _exit(signal.SIGTERM)
        self._listen(None)

    def _listen(self, seconds: float | None, until: int | None = None) -> bool:
        """Log signals for so long, or until a certain one. Return False if told to stop."""
        poll, start = select.poll(), monotonic()  # `select` fails on descriptors above 1023.
        poll.register(self._read, select.POLLIN)
        while poll.poll(None if seconds is None else 1000 * max(0, start + seconds - monotonic())):
            if not (byte := ord(os.read(self._read, 1) or b"\0")):
                return False
            number = byte & ~_CONFIRMED
            if byte != number or (number in _SIGNALS and signal.getsignal(number) is _handle):
                self.announce(number)
            if byte == until:
                break
        return True


def _saving() -> bool:
    return any(listener.saves for listener in _listeners)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _exit(number: int) -> NoReturn:
    """End the process from a place that cannot raise SystemExit."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(128 + number)


def _handle(number: int, frame: object) -> None:
    if not _listeners:  # The last one left on a thread that could not put the handlers back.
        _uninstall()
        signal.raise_signal(number)
        return
    if _herald is not None:
        if _herald.ending:
            _herald.ending, _herald.unanswered = False, 0
            raise SystemExit(128 + signal.SIGTERM)
        _herald.unanswered = _herald.unanswered or number
        _herald.send(number | _CONFIRMED)
    for listener in _listeners:
        listener.caught = listener.caught or number


def _install() -> None:
    global _herald
    _reset_in_children()
    if _herald is None:
        _herald = _Herald()
        _herald.start()
    for number in _SIGNALS:
        if signal.getsignal(number) is not _handle:
            _previous[number] = signal.signal(number, _handle)


def _uninstall(in_child: bool = False) -> None:
    global _herald
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:  # A handler installed after ours stays.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    herald, _herald = _herald, None
    if herald is not None:
        herald.stop(in_child)


@functools.cache
def _reset_in_children() -> None:
    def reset() -> None:
        # `Process.terminate()` must work on a child. But Slurm sends its early SIGUSR1 to loader
        # workers too, and the job needs them until it has saved.
        if _listeners and signal.getsignal(signal.SIGUSR1) is _handle:
            signal.signal(signal.SIGUSR1, lambda number, frame: None)
        _listeners.clear()
        _uninstall(in_child=True)

    os.register_at_fork(after_in_child=reset)
