"""Threads that Ctrl-C cannot leave half started, for copying, hashing, reading and writing."""

import contextlib
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tk_ckpt._base.waiting import POLL

Job = TypeVar("Job")
Result = TypeVar("Result")

_requests = threading.local()


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Hold back SIGINT during a short block. A mask would not do: another thread would take it."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    frames = []
    signal.signal(signal.SIGINT, lambda number, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if frames:
            previous(signal.SIGINT, frames[0])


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
            with deferring_ctrl_c():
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


class Worker:
    """A thread that runs tasks in turn, for work that comes too often to start one each time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: SimpleQueue[Task[Any] | None] = SimpleQueue()
        self._thread = Task(self._run, name)

    def start(self) -> None:
        self._thread.start(or_run_here=False)
        if not self._thread._started:
            raise RuntimeError(f"Cannot start the thread 'tk-ckpt {self._name}'.")

    def submit(self, function: Callable[[], Result]) -> Task[Result]:
        task = Task(function, self._name)
        task._started = True
        self._queue.put(task)
        return task

    def stop(self, seconds: float) -> None:
        self._queue.put(None)
        if self._thread._started:
            self._thread.wait(seconds)

    def _run(self) -> None:
        while task := self._queue.get():
            task._run()


def cores() -> int:
    """Return how many threads are worth starting. Eight fill a memory bus."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(usable or 1, 8)


def _work_off(
    queue: deque[Job], function: Callable[[Job], object], failures: list[BaseException]
) -> None:
    """Take jobs until none is left, or one has failed in any thread."""
    while not failures:
        try:
            job = queue.popleft()
        except IndexError:
            return
        try:
            function(job)
        except BaseException as error:
            failures.append(error)


def _take_failure(failures: list[BaseException]) -> BaseException:
    """Return Ctrl-C, or else the first error, and leave only a mark in their place.

    Their tracebacks lead back to the list, and that cycle would keep the jobs' tensors alive.
    """
    first = next((error for error in failures if not isinstance(error, Exception)), failures[0])
    failures[:] = [InterruptedError()]
    return first


def run_all(function: Callable[[Job], object], jobs: Iterable[Job], threads: int) -> None:
    """Call `function` on each job, and raise the first failure once every thread has stopped.

    `concurrent.futures` takes no work after the main thread has ended, which is when the last
    write of a script runs.
    """
    queue = deque(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        _work_off(queue, function, failures)

    helpers = [Task(work, "helper") for _ in range(min(threads, len(queue)) - 1)]
    try:
        for helper in helpers:
            helper.start(or_run_here=False)
        work()
    finally:
        queue.clear()
        for helper in helpers:
            helper.join()
    if failures:
        raise _take_failure(failures)


def run_requests(function: Callable[[Job], object], jobs: Iterable[Job], threads: int) -> None:
    """Like `run_all`, for jobs that wait on a network. A failure or Ctrl-C is raised at once.

    Jobs that are under way may run on until they next ask `called_off`, so each must hold a
    reference to the memory that it uses.
    """
    queue = deque(jobs)
    failures: list[BaseException] = []
    outer = getattr(_requests, "called_off", bool)

    def work() -> None:
        _requests.called_off = lambda: bool(failures) or outer()
        _work_off(queue, function, failures)

    helpers = [Task(work, "request") for _ in range(min(threads, len(queue)))]
    try:
        for helper in helpers:
            helper.start(or_run_here=False)
        for helper in helpers:
            while not helper.wait() and not failures:
                pass
        while queue and not failures:  # No thread could start, since Python is exiting.
            function(queue.popleft())
    except BaseException:
        failures.append(InterruptedError())
        raise
    finally:
        queue.clear()
    if failures:
        raise _take_failure(failures)


def called_off() -> bool:
    """Tell a job of `run_requests` whether its caller has stopped waiting for it."""
    return bool(getattr(_requests, "called_off", bool)())
