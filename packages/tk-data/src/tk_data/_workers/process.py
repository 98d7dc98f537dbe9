"""Processes that no signal to their group ends, and that never outlive their parent."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess
from typing import Any

# These reach a whole process group, but are for the training process to act on.
_IGNORED = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGUSR1", "SIGINT")]
_PR_SET_PDEATHSIG = 1
# A process gets this long to end by itself, since a kill could leave a dataset's lock held.
_GRACE_SECONDS = 0.5


def make_process(target: Callable[..., None], args: tuple[Any, ...]) -> BaseProcess:
    """Return a process that is yet to start. `target` must begin with `bind_to_parent`."""
    default = "fork" if sys.platform == "linux" else "spawn"
    method = multiprocessing.get_start_method(allow_none=True) or default
    # A fork server would die of a signal to the group, and would be its children's parent.
    context: Any = multiprocessing.get_context("fork" if method == "fork" else "spawn")
    process: BaseProcess = context.Process(target=target, args=args, name="tk-loader", daemon=True)
    return process


def start_process(process: BaseProcess) -> None:
    if isinstance(process, SpawnProcess):
        with _signals_blocked():
            resource_tracker.ensure_running()  # Unblocks SIGTERM if it has to start.
    with _signals_blocked():
        if threading.current_thread() is threading.main_thread():
            process.start()
        else:
            # The kernel kills the child when the thread that started it ends, so use a lasting one.
            started: Future[None] = Future()
            threading.Thread(target=_keep, args=(process, started), daemon=True).start()
            started.result()


def bind_to_parent(parent: int) -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _IGNORED)
    # Unlike a watching thread, the kernel also ends a process that is stuck in C code.
    kill = ctypes.c_ulong(signal.SIGKILL)
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, kill):
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    elif os.getppid() != parent:
        os._exit(1)


def stop_processes(processes: list[BaseProcess]) -> None:
    """Wait briefly for processes that have been told to end, then kill them."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        if process.pid is not None:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()


def describe_ending(process: BaseProcess) -> str:
    process.join(10)  # Its connection closes a moment before it can be waited for.
    code = process.exitcode
    if code is None or code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as happens when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code}){hint}"


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits the mask, which covers it until it can ignore the signals itself."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _keep(process: BaseProcess, started: Future[None]) -> None:
    try:
        process.start()
    except Exception as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        wait([process.sentinel])


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.05)
    os._exit(1)
