"""The queue between the thread of `prefetch` and its caller, the training loop.

A `Loader` in that thread uses it to change its position only when the caller gets the batch. The
loader may be hidden inside any generator, so it finds the queue through a thread-local variable.
"""

import contextlib
import enum
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from tk_data._common.waiting import POLL, Wait

Action = Callable[[], None]

_thread = threading.local()


class Abandoned(BaseException):
    """Unwinds the source of a `prefetch` that has been closed."""


class _Note(enum.Enum):
    ARE_YOU_WAITING = enum.auto()  # To the caller. The others go to the thread.
    WAITING = enum.auto()
    TOOK_ONE = enum.auto()
    CLOSED = enum.auto()


class Channel:
    """A bounded queue. Each item carries actions, which run when the caller takes it.

    It uses `SimpleQueue`, since Ctrl-C can leave a lock or a `Condition` half acquired.
    """

    def __init__(self, depth: int) -> None:
        self._depth, self._pid, self._closed = depth, os.getpid(), False
        self._to_caller: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._to_thread: queue.SimpleQueue[_Note] = queue.SimpleQueue()
        # Only the thread uses these.
        self._actions: list[Action] = []  # For the item that is being made.
        self._untaken, self._caller_waits = 0, False

    def adopt_thread(self) -> None:
        _thread.channel = self

    def put(self, item: Any) -> None:
        self._to_caller.put((item, self._actions))
        self._actions, self._caller_waits = [], False
        self._untaken += 1

    def wait_for_room(self) -> None:
        self._wait(lambda: self._untaken < self._depth)

    def take(self) -> Any:
        while (message := self._receive()) is _Note.ARE_YOU_WAITING:
            wait_for_caller()  # This thread may be that of an outer prefetch.
            self._to_thread.put(_Note.WAITING)
        self._to_thread.put(_Note.TOOK_ONE)
        item, actions = message
        for action in actions:
            on_delivery(action)
        return item

    def close(self) -> None:
        self._closed = True
        self._to_thread.put(_Note.CLOSED)

    def _receive(self) -> Any:
        wait = Wait(lambda: "the next item from the source of prefetch")
        while True:
            with contextlib.suppress(queue.Empty):
                return self._to_caller.get(timeout=POLL)
            stop_if_abandoned()
            wait.tick()

    def _wait(self, ready: Callable[[], bool]) -> None:
        while not (self._closed or ready()):
            note = self._to_thread.get()
            self._untaken -= note is _Note.TOOK_ONE
            self._caller_waits |= note is _Note.WAITING
        if self._closed:
            raise Abandoned

    def _wait_for_caller(self) -> None:
        if not self._caller_waits:
            self._to_caller.put(_Note.ARE_YOU_WAITING)  # Read only after all items before it.
        self._wait(lambda: self._caller_waits)
        actions, self._actions = self._actions, []
        for action in actions:
            action()


def _channel() -> Channel | None:
    channel: Channel | None = getattr(_thread, "channel", None)
    # A forked worker inherits the thread-local variables of the thread that started it.
    return channel if channel and channel._pid == os.getpid() else None


def wait_for_caller() -> None:
    """Under `prefetch`, return once the caller has taken all items and waits for the next.

    The caller stays blocked until that item is made, so this thread may use what the two share.
    """
    if channel := _channel():
        channel._wait_for_caller()


def stop_if_abandoned() -> None:
    """Under a `prefetch` that has been closed, raise `Abandoned`."""
    if (channel := _channel()) and channel._closed:
        raise Abandoned


def on_delivery(action: Action) -> None:
    """Run `action` now or, under `prefetch`, when the caller gets the item that is being made."""
    if channel := _channel():
        channel._actions.append(action)
    else:
        action()
