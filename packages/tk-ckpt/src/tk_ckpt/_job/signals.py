"""Catching SIGTERM and SIGUSR1 for as long as anyone listens."""

import functools
import logging
import os
import signal
import threading
from typing import Any

logger = logging.getLogger("tk.ckpt")

_listeners: list["Listener"] = []
_previous: dict[int, Any] = {}


def _handle(number: int, frame: object) -> None:
    if not _listeners:  # The last one left on a thread that could not put the handlers back.
        _uninstall()
        signal.raise_signal(number)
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
        # `Process.terminate()` must work on a child. But Slurm sends its early SIGUSR1 to loader
        # workers too, and the job needs them until it has saved.
        if _listeners and signal.getsignal(signal.SIGUSR1) is _handle:
            signal.signal(signal.SIGUSR1, lambda number, frame: None)
        _listeners.clear()
        _uninstall()

    os.register_at_fork(after_in_child=reset)


class Listener:
    """Holds in `caught` the first signal since it was last cleared, or 0."""

    def __init__(self) -> None:
        self.caught = 0
        _listeners.append(self)
        if threading.current_thread() is threading.main_thread():
            _reset_in_children()
            for number in (signal.SIGTERM, signal.SIGUSR1):
                if signal.getsignal(number) is not _handle:
                    _previous[number] = signal.signal(number, _handle)
        elif not _previous:
            logger.warning(
                "This Checkpointer will not save on SIGTERM or SIGUSR1: Python lets only the main "
                "thread catch signals. Make it on the main thread."
            )

    def close(self) -> None:
        if self in _listeners:
            _listeners.remove(self)
        if not _listeners and threading.current_thread() is threading.main_thread():
            _uninstall()
