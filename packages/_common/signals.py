"""Putting off signal handlers, during a block that must not be left half done."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any

# Launchers and terminals send these to a whole process group.
JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def handlers_deferred(signals: Sequence[int] = JOB_SIGNALS) -> Iterator[None]:
    """Run the Python handlers of `signals` after the block, instead of inside it.

    Blocking the signals is not enough: another thread takes them, and Python still runs the
    handler in the main thread.
    """
    handlers: dict[int, Any] = {}
    caught: dict[int, Any] = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in sorted(signals):
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, caught.__setitem__)
        yield
    finally:
        # Ctrl-C has the lowest number and comes last both times, since its handler raises.
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for number in sorted(caught, reverse=True):
            handlers[number](number, caught[number])
