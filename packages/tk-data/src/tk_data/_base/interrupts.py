"""Keeps Ctrl-C from being lost. Python drops exceptions from fork hooks and from finalizers."""

import _thread
import contextlib
import signal
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

# Launchers and terminals send these to a whole process group. SIGINT must stay first.
JOB_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]


@contextlib.contextmanager
def handlers_deferred() -> Iterator[None]:
    """Run the Python handlers of `JOB_SIGNALS` after the block, instead of inside it.

    Blocking the signals is not enough: another thread takes them, and Python still runs the
    handler in the main thread.
    """
    handlers: dict[int, Any] = {}
    caught: dict[int, Any] = {}
    try:
        if threading.current_thread() is threading.main_thread():
            for number in JOB_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, caught.__setitem__)
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for number in sorted(caught, reverse=True):  # Ctrl-C last, since its handler raises.
            handlers[number](number, caught[number])


class _InterruptWhenFreed:
    # A C function, so no Python code of ours runs after it, in which the interrupt could land.
    __del__ = staticmethod(_thread.interrupt_main)


def postponed(interrupt: KeyboardInterrupt) -> object:
    """Raise `interrupt`, unless it came while a generator was being closed.

    After a `break`, Python closes the generator in a finalizer, and would only print the interrupt.
    The generator must then keep the result in a local variable and return. Freeing that variable
    raises the interrupt in the generator's caller.
    """
    cause = interrupt.__context__
    while cause is not None and not isinstance(cause, GeneratorExit):
        cause = cause.__context__
    if cause is None:
        raise interrupt
    return _InterruptWhenFreed()


def keeping_interrupts(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Yield from `items`. If Ctrl-C comes while it is being closed, raise it in the caller."""
    try:
        yield from items
    except KeyboardInterrupt as interrupt:
        _later = postponed(interrupt)
