"""Threads for work that releases the interpreter lock: copying, hashing, reading and writing."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Job = TypeVar("Job")


def cores() -> int:
    """Return how many threads are worth starting. Eight fill a memory bus."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 8)


def run_all(function: Callable[[Job], object], jobs: Iterable[Job], threads: int) -> None:
    """Call `function` on each job, and raise the first failure once every thread has stopped.

    `concurrent.futures` takes no work after the main thread has ended, which is when the last
    write of a script runs.
    """
    queue = deque(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                job = queue.popleft()
            except IndexError:
                return
            try:
                function(job)
            except BaseException as error:
                failures.append(error)

    helpers = []
    try:
        # Python 3.12 may refuse new threads at exit. This thread then does it all.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(threads, len(queue)) - 1):
                helper = threading.Thread(target=work, name="tk-ckpt helper")
                helper.start()
                helpers.append(helper)
        work()
    finally:
        queue.clear()
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]
