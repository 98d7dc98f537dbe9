"""The queue between the thread of `prefetch` and its caller, the training loop.

A `Loader` in that thread uses it to change its position only when the caller gets the batch. The
loader may be hidden inside any generator, so it finds the queue through a thread-local variable.
"""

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


class Channel:
    """A queue whose items carry actions, which run when the caller takes them.

    It uses `SimpleQueue`, since Ctrl-C can leave a lock or a `Condition` half acquired.
    """

    def __init__(self) -> None:
        self._pid, self._closed = os.getpid(), False
        self._items: queue.SimpleQueue[tuple[Any, list[Action]]] = queue.SimpleQueue()
        # A request is the caller's own channel, if it is the thread of an outer prefetch.
        self._requests: queue.SimpleQueue[Channel | None] = queue.SimpleQueue()
        # Only the thread uses these.
        self._outer: Channel | None = None
        self._actions: list[Action] = []  # For the item that is being made.
        self._ahead = 0  # Items less requests, so -1 while the caller waits.

    def adopt_thread(self) -> None:
        _thread.channel = self

    def put(self, item: Any) -> None:
        self._items.put((item, self._actions))
        self._actions, self._ahead = [], self._ahead + 1

    def take(self) -> Any:
        self._requests.put(_channel())
        wait = Wait(lambda: "the next item from the source of prefetch")
        while True:
            try:
                item, actions = self._items.get(timeout=POLL)
                break
            except queue.Empty:
                stop_if_abandoned()
                wait.tick()
        for action in actions:
            on_delivery(action)
        return item

    def close(self) -> None:
        self._closed = True
        self._requests.put(None)

    def wait_until_ahead_below(self, count: int) -> None:
        while self._ahead >= count and not self._closed:
            self._outer, self._ahead = self._requests.get(), self._ahead - 1
        if self._closed:
            raise Abandoned

    def _wait_for_caller(self) -> None:
        self.wait_until_ahead_below(0)
        if self._outer:  # Its thread is blocked in `take`, so this one may act for it.
            self._outer._wait_for_caller()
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
