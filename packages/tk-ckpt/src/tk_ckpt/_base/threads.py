"""Threads that Ctrl-C cannot leave half started, for copying, hashing, reading and writing."""

import functools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from tk_ckpt._common.signals import handlers_deferred
from tk_ckpt._common.waiting import POLL

Job = TypeVar("Job")
Result = TypeVar("Result")

_helper = threading.local()


class Task(Generic[Result]):
    """A function that runs on a thread of its own.

    Waiting for it is safe wherever Ctrl-C has struck, even before or inside `start`. That is not
    true of `Thread.join` or `Event.wait`.
    """

    def __init__(self, function: Callable[[], Result], name: str, daemon: bool = True) -> None:
        self._function: Callable[[], Result] | None = function
        self._name, self._daemon = f"tk-ckpt {name}", daemon
        self._maker = threading.get_ident()
        self._started = self._finished = False
        self._claim: dict[str, int | None] = {}  # The thread that runs it; None if called off.
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, *, or_run_here: bool = True) -> "Task[Result]":
        try:
            with handlers_deferred([signal.SIGINT]):
                threading.Thread(target=self._run, name=self._name, daemon=self._daemon).start()
                self._started = True
        except RuntimeError:  # Python is exiting, or has no thread to spare.
            if or_run_here:
                self._run()
        return self

    def wait(self, seconds: float = POLL) -> bool:
        """Tell whether it has ended, after waiting for at most `seconds`."""
        here = threading.get_ident()
        if not self._started and here == self._maker:  # `start` was interrupted, or never reached.
            self._claim.setdefault("thread", None)
        # Its own thread gets here through a finalizer, as it lets go of the function.
        if self._claim.get("thread", 0) in (None, here):
            return True
        if not self._finished:
            self._running.acquire(timeout=seconds)
        return self._finished

    def result(self, check: Callable[[], None] = lambda: None) -> Result:
        """Wait, calling `check` now and then. Return what the function returns, or raise."""
        while not self.wait():
            check()
        error, self._error = self._error, None
        if error is not None:
            raise error
        return self._result

    def join(self) -> None:
        while not self.wait():
            pass

    def _run(self) -> None:
        if self._claim.setdefault("thread", threading.get_ident()) is None:
            return
        try:
            assert self._function is not None
            self._result = self._function()
        except BaseException as error:
            self._error = error
        finally:
            self._function = None  # Let go of what it holds before anyone sees it end.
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
    queue = deque(jobs)
    failures: list[BaseException] = []
    outer = getattr(_helper, "called_off", bool)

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

    def work_as_helper() -> None:
        _helper.called_off = lambda: bool(failures) or outer()
        work()

    count = min(threads, len(queue)) - (0 if abandon else 1)
    helpers = [Task(work_as_helper, "helper") for _ in range(count)]
    try:
        for helper in helpers:
            helper.start(or_run_here=False)
        while abandon and not failures and not all(helper.wait() for helper in helpers):
            pass
        work()  # With `abandon`, jobs are left only if no thread could start, as Python exits.
    except BaseException:
        failures.append(InterruptedError())
        raise
    finally:
        for helper in () if abandon else helpers:
            helper.join()
        queue.clear()
    if failures:
        raise _take_failure(failures)


def called_off() -> bool:
    """Tell a job of `run_all` whether its caller has stopped waiting for it."""
    return bool(getattr(_helper, "called_off", bool)())


def _take_failure(failures: list[BaseException]) -> BaseException:
    """Return Ctrl-C, or else the first error, and leave only a mark in their place.

    Their tracebacks lead back to the list, and that cycle would keep the jobs' tensors alive.
    """
    first = next((error for error in failures if not isinstance(error, Exception)), failures[0])
    failures[:] = [InterruptedError()]
    return first


run_requests = functools.partial(run_all, abandon=True)
deferring_ctrl_c = handlers_deferred
