"""Lets a `Loader` that runs in the thread of `prefetch` stay in step with the training thread.

The loader may be hidden inside any generator, so it finds the channel through its thread.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

Action = Callable[[], None]

_thread = threading.local()


class Abandoned(BaseException):
    """Unwinds the source of a `prefetch` whose caller has gone."""


class Channel:
    """A bounded queue, whose items carry the actions that are due when they are taken."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._items: deque[tuple[Any, list[Action]]] = deque()
        self._changed = threading.Condition()
        self._actions: list[Action] = []  # Due with the item that is being made.
        self._wanted = self._granted = self._closed = False
        self._pid = os.getpid()

    def adopt_thread(self) -> None:
        _thread.channel = self

    def wait_for_room(self) -> None:
        self._wait(lambda: len(self._items) < self._depth)

    def put(self, item: Any) -> None:
        with self._changed:
            self._items.append((item, self._actions))
            self._actions, self._wanted, self._granted = [], False, False
            self._changed.notify_all()

    def take(self) -> Any:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._items or (self._wanted and not self._granted))
                if self._items:
                    item, actions = self._items.popleft()
                    self._changed.notify_all()
                    break
            wait_for_caller()  # This thread may be that of an outer prefetch.
            with self._changed:
                self._granted = True
                self._changed.notify_all()
        for action in actions:
            on_delivery(action)
        return item

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or ready())
            if self._closed:
                raise Abandoned

    def _wait_for_caller(self) -> None:
        with self._changed:
            self._wanted = True
            self._changed.notify_all()
            self._wait(lambda: self._granted)
        actions, self._actions = self._actions, []
        for action in actions:
            action()


def _channel() -> Channel | None:
    channel: Channel | None = getattr(_thread, "channel", None)
    # A forked worker inherits the values of the thread that started it.
    return channel if channel and channel._pid == os.getpid() else None


def wait_for_caller() -> None:
    """Under `prefetch`, return once the caller has taken all items and waits for the next.

    It then stays put until that item is made, so whatever it shares with this thread is free.
    """
    if channel := _channel():
        channel._wait_for_caller()


def on_delivery(action: Action) -> None:
    """Run `action` now or, under `prefetch`, when the caller gets the item that is being made."""
    if channel := _channel():
        channel._actions.append(action)
    else:
        action()
