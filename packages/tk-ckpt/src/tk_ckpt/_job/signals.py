"""Catching SIGTERM and SIGUSR1 for as long as a Checkpointer is open, and never losing one.

The handler only sets flags. The training loop and the watchdog's thread act on them.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from tk_ckpt._common import logger

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Seconds that SIGTERM waits for a script's first `save` or `maybe_save`. Until that call there is
# next to nothing to lose, and an evaluation script never makes it.
_GRACE = 4.5


@dataclass
class _Pending:
    """A signal that the script has not acted on yet."""

    number: int
    since: float = field(default_factory=monotonic)
    logged: threading.Lock = field(default_factory=threading.Lock)
    overdue: bool = False  # Tells the handler to raise SystemExit.


_listeners: list["Listener"] = []
_previous: dict[int, Any] = {}  # The handlers that ours have replaced.
_pending: _Pending | None = None


class Listener:
    """Holds in `caught` the first signal since it was last cleared, or 0."""

    def __init__(self) -> None:
        self.caught = 0
        self.saves = False  # The script has called `save` or `maybe_save`, and will do so again.

    def open(self) -> None:
        _listeners.append(self)
        if _on_main_thread():
            _reset_in_children()
            for number in _SIGNALS:
                if signal.getsignal(number) is not _handle:
                    _previous[number] = signal.signal(number, _handle)
        elif not _previous:
            logger.warning(
                "This Checkpointer will not save on SIGTERM or SIGUSR1: Python lets only the main "
                "thread catch signals. Make it on the main thread."
            )

    def clear(self) -> None:
        """Note that the script is on its way out, so that the signal needs nothing more."""
        self.caught = 0
        _take_pending()

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if _listeners:
            return
        # If the script has dropped its Checkpointer, a signal now does what it would have done.
        number = _take_pending()
        if hasattr(sys, "last_type"):  # It has died of an error, which its status must show.
            number = 0
        if number and _previous.get(number) in (signal.SIG_DFL, None):
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(128 + number)  # A finalizer cannot raise SystemExit.
        if _on_main_thread():
            _uninstall()
        if number:
            signal.raise_signal(number)


def check_signal() -> None:
    """Log a signal, and end a script that has nothing to save. Call it a few times a second."""
    if (pending := _pending) is None:
        return
    _log(pending)
    if _is_fatal(pending) and monotonic() > pending.since + _GRACE:
        pending.overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_fatal(pending: _Pending) -> bool:
    return pending.number == signal.SIGTERM and not any(one.saves for one in _listeners)


def _log(pending: _Pending) -> None:
    if pending.logged.acquire(blocking=False):
        plan = "The job will save at its next maybe_save or save, and then stop."
        if _is_fatal(pending):
            plan = "This process has not begun to save, so it will stop in a moment."
        logger.warning("Caught %s. %s", signal.Signals(pending.number).name, plan)


def _take_pending() -> int:
    global _pending
    pending, _pending = _pending, None
    if pending is None:
        return 0
    _log(pending)
    return pending.number


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _handle(number: int, frame: object) -> None:
    global _pending
    if not _listeners:  # The last one left on a thread that could not put the handlers back.
        _uninstall()
        signal.raise_signal(number)
        return
    if _pending is not None and _pending.overdue:
        _pending = None
        raise SystemExit(128 + signal.SIGTERM)
    if _pending is None or _pending.number != number == signal.SIGTERM:
        _pending = _Pending(number)
    for listener in _listeners:
        listener.caught = listener.caught or number


def _uninstall() -> None:
    while _previous:
        number, handler = _previous.popitem()
        if signal.getsignal(number) is _handle:  # A handler installed after ours stays.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _reset_in_children() -> None:
    def reset() -> None:
        global _pending
        # `Process.terminate()` must work on a child. But Slurm sends its early SIGUSR1 to loader
        # workers too, and the job needs them until it has saved.
        if _listeners and signal.getsignal(signal.SIGUSR1) is _handle:
            signal.signal(signal.SIGUSR1, lambda number, frame: None)
        _listeners.clear()
        _pending = None
        _uninstall()

    os.register_at_fork(after_in_child=reset)
