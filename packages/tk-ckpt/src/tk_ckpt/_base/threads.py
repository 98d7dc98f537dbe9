"""Threads that Ctrl-C cannot leave half started, for copying, hashing, reading and writing."""

import os
import signal
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from tk_ckpt._common.signals import handlers_deferred
from tk_ckpt._common.waiting import POLL

Job = TypeVar("Job")
Result = TypeVar("Result")

_helper = threading.local()


class Task(Generic[Result]):
    """A function on a thread of its own. Unlike `Thread.join`, its waits survive any Ctrl-C."""

    def __init__(self, function: Callable[[], Result], name: str, daemon: bool = True) -> None:
        self._function, self._name, self._daemon = function, f"tk-ckpt {name}", daemon
        # Not the Thread itself: freeing one runs a callback, in which Python would drop Ctrl-C.
        self._ident: int | None = None
        self._finished = False
        self._errors: list[BaseException] = []
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, *, or_run_here: bool = True) -> "Task[Result]":
        try:
            with handlers_deferred([signal.SIGINT]):
                thread = threading.Thread(target=self._run, name=self._name, daemon=self._daemon)
                thread.start()
                self._ident = thread.ident
                del thread
        except RuntimeError:  # Python is exiting, or has no thread to spare.
            if or_run_here:
                self._run()
        return self

    def wait(self, seconds: float = POLL) -> bool:
        """Tell whether it has ended or never began, after waiting for at most `seconds`."""
        # Its own thread gets here through a finalizer, as it lets go of the function.
        if self._finished or self._ident in (None, threading.get_ident()):
            return True
        self._running.acquire(timeout=seconds)
        return self._finished

    def join(self, check: Callable[[], object] = lambda: None) -> None:
        """Wait, and call `check` now and then."""
        while not self.wait():
            check()

    def result(self, check: Callable[[], object] = lambda: None) -> Result:
        self.join(check)
        if self._errors:
            raise self._errors.pop()
        return self._result

    def _run(self) -> None:
        try:
            self._result = self._function()
        except BaseException as error:
            self._errors.append(error)
        finally:
            del self._function  # Let go of what it holds before anyone sees it end.
            self._finished = True
            self._running.release()


def cores() -> int:
    """Return how many threads are worth starting. Eight fill a memory bus."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 8)


def run_all(
    function: Callable[[Job], object], jobs: Iterable[Job], threads: int, *, abandon: bool = False
) -> None:
    """Call `function` on each job, and raise the first failure once every thread has stopped.

    `concurrent.futures` takes no work after the main thread has ended, which is when the last
    write of a script runs.

    With `abandon`, for jobs that wait on a network, a failure or Ctrl-C is raised at once. Jobs
    then run on until they next ask `called_off`, so each must keep alive the memory that it uses.
    """
    remaining = iter(queue := list(jobs))
    failures: list[BaseException] = []
    outer = getattr(_helper, "called_off", bool)

    def work_as_helper() -> None:
        _helper.called_off = lambda: bool(failures) or outer()
        try:
            for job in remaining:
                function(job)
        except BaseException as error:
            failures.append(error)
            queue.clear()

    count = min(threads, len(queue)) - (0 if abandon else 1)
    helpers = [Task(work_as_helper, "helper") for _ in range(count)]
    try:
        for helper in helpers:
            helper.start(or_run_here=False)
        while abandon and not failures and not all(helper.wait() for helper in helpers):
            pass
        for job in remaining:  # With `abandon`, jobs are left only if no thread could start.
            function(job)
        for helper in () if abandon else helpers:
            helper.join()
        if failures:
            raise failures[0]
    finally:
        queue.clear()
        # A traceback leads back to this list, and that cycle would keep the jobs' tensors alive.
        failures[:] = [InterruptedError()]
        for helper in () if abandon else helpers:
            helper.join()


def called_off() -> bool:
    """Tell a job of `run_all` whether its caller has stopped waiting for it."""
    return bool(getattr(_helper, "called_off", bool)())
