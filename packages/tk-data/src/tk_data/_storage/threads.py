"""The one pool of threads with which a process reads ahead, for all of its datasets."""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from tk_data._common.waiting import POLL

# The pool's 32 threads, by what they read. Many hide a store's latency, but each holds its bytes.
LOCAL, LARGE, SMALL = 1, 3, 28
_STOP_SECONDS = 1.0

_thread = threading.local()


class _Task:
    def __init__(self, function: Callable[[], None]) -> None:
        self.soon = self.cancelled = False
        self._unclaimed = [function]  # `pop` is atomic, and Ctrl-C could leave a lock held.
        self._done = threading.Lock()
        self._done.acquire()

    def claim(self) -> Callable[[], None] | None:
        with contextlib.suppress(IndexError):
            return self._unclaimed.pop()
        return None

    def run(self) -> None:
        if function := self.claim():
            # The reader repeats what has failed, and so meets a lasting error itself.
            with contextlib.suppress(Exception):
                function()
            self._done.release()

    def finish(self, seconds: float) -> bool:
        """Drop the task if it has not begun, or else wait for it. Tell whether it is over."""
        return bool(self.claim()) or self._done.acquire(timeout=max(seconds, 0))


class _Queue:
    """A thread ends when there is nothing to do, so that a later fork copies none of its locks."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._soon: deque[_Task] = deque()
        self._later: deque[_Task] = deque()
        self._threads: list[threading.Thread] = []

    def add(self, task: _Task) -> None:
        (self._soon if task.soon else self._later).append(task)
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._most_threads:
            thread = threading.Thread(target=self._work, name="tk-files-fetch", daemon=True)
            self._threads.append(thread)
            thread.start()

    def _work(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _thread.task = (self._soon or self._later).popleft()
                _thread.task.run()


@functools.cache
def _queue(pid: int, kind: int) -> _Queue:
    return _Queue(kind)


class Fetches:
    """What one dataset has asked the pool for, each under a key. A copy or a fork has none."""

    def __init__(self) -> None:
        self._by_process: dict[int, dict[Hashable, _Task]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetches, ()

    def request(self, key: Hashable, function: Callable[[], None], kind: int, soon: bool) -> None:
        """Have a thread call `function`, unless the key is taken. Those needed `soon` go first."""
        if (pid := os.getpid()) not in self._by_process:
            # A thread that is inside pyarrow when Python exits would abort the process.
            atexit.register(self.stop)
        tasks = self._by_process.setdefault(pid, {})
        if (task := tasks.get(key)) is None or soon > task.soon:
            task = tasks[key] = task or _Task(function)
            task.soon = soon
            _queue(pid, kind).add(task)

    def forget(self, key: Hashable) -> _Task | None:
        return self._by_process.get(os.getpid(), {}).pop(key, None)

    def wait(self, key: Hashable) -> None:
        """Return once no thread works on the key. Its function may not have run, or have failed."""
        if task := self.forget(key):
            while not task.finish(POLL):
                pass

    def stop(self) -> None:
        atexit.unregister(self.stop)
        tasks = list(self._by_process.pop(os.getpid(), {}).values())
        begun = [task for task in tasks if not task.claim()]
        for task in begun:
            task.cancelled = True
        deadline = time.monotonic() + _STOP_SECONDS
        for task in begun:
            task.finish(deadline - time.monotonic())


def stop_if_cancelled() -> None:
    """Call this now and then in a long task."""
    if (task := getattr(_thread, "task", None)) and task.cancelled:
        raise InterruptedError
