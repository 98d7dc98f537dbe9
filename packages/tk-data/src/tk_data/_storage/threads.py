"""The one pool of threads with which a process reads ahead, for all of its datasets.

A `ThreadPoolExecutor` would work off its queue before Python exits, however slow the store is.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable

from tk_data._common.waiting import POLL

# The pool's 32 threads, by what they read. Many hide a store's latency, but each holds its bytes.
LOCAL, LARGE, SMALL = 1, 3, 28
_STOP_SECONDS = 1.0

_thread = threading.local()


class _Task:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function, self.cancelled = function, False
        # Whoever takes `claim` first runs the task, or drops it.
        self.claim, self.done = threading.Lock(), threading.Lock()
        self.done.acquire()

    def finish(self, seconds: float) -> bool:
        """Drop the task if it has not begun, or else wait for it. Tell whether it is over."""
        return self.claim.acquire(blocking=False) or self.done.acquire(timeout=max(seconds, 0))


@functools.cache
def _queue(pid: int, kind: int) -> tuple[deque[_Task], list[threading.Thread]]:
    return deque(), []


def _work(queue: deque[_Task]) -> None:
    """End when there is nothing to do, so that a later fork copies none of this thread's locks."""
    with contextlib.suppress(IndexError):
        while task := queue.popleft():
            if task.claim.acquire(blocking=False):
                _thread.task = task
                # The reader repeats what has failed, and so meets a lasting error itself.
                with contextlib.suppress(Exception):
                    task.function()
                task.done.release()


class Fetches:
    """What one dataset has asked the pool for, each under a key. A fork has none."""

    def __init__(self) -> None:
        self._by_process: dict[int, dict[Hashable, _Task]] = {}

    def request(self, key: Hashable, function: Callable[[], None], kind: int) -> None:
        """Have a thread call `function`, unless the key is taken."""
        if (pid := os.getpid()) not in self._by_process:
            # A thread that is inside pyarrow when Python exits would abort the process.
            atexit.register(self.stop)
        if key not in (tasks := self._by_process.setdefault(pid, {})):
            queue, threads = _queue(pid, kind)
            queue.append(tasks.setdefault(key, _Task(function)))
            threads[:] = filter(threading.Thread.is_alive, threads)
            if len(threads) < kind:
                thread = threading.Thread(None, _work, "tk-files-fetch", [queue], daemon=True)
                thread.start()
                threads.append(thread)

    def forget(self, key: Hashable) -> _Task | None:
        return self._by_process.get(os.getpid(), {}).pop(key, None)

    def wait(self, key: Hashable) -> None:
        """Return once no thread works on the key. Its function may not have run, or have failed."""
        task = self.forget(key)
        while task and not task.finish(POLL):
            pass

    def stop(self) -> None:
        atexit.unregister(self.stop)
        tasks = list(self._by_process.pop(os.getpid(), {}).values())
        for task in (begun := [task for task in tasks if not task.finish(0)]):
            task.cancelled = True
        deadline = time.monotonic() + _STOP_SECONDS
        for task in begun:
            task.finish(deadline - time.monotonic())


def stop_if_cancelled() -> None:
    """Call this now and then in a long task."""
    if (task := getattr(_thread, "task", None)) and task.cancelled:
        raise InterruptedError
