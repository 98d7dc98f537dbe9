"""Processes that survive a signal to their process group, and never outlive their parent."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess

from tk_data._common.signals import JOB_SIGNALS, handlers_deferred
from tk_data._common.waiting import Wait

_PR_SET_PDEATHSIG = 1
# A process gets this long to end by itself, since a kill could leave a dataset's lock held.
_GRACE_SECONDS = 0.5
_KILL_SECONDS = 10.0
_block = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, JOB_SIGNALS)
_unblock = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, JOB_SIGNALS)


def forks() -> bool:
    """Tell whether processes are forked, or else spawned."""
    method = multiprocessing.get_start_method(allow_none=True)
    # Any lock of multiprocessing, such as a tqdm bar's, sets Python's default method as if the
    # script had chosen it. From 3.14 that is a fork server, which a signal to the group would end.
    if method in (None, multiprocessing.get_all_start_methods()[0]):
        return sys.platform == "linux"
    return method == "fork"


def start_process(process: BaseProcess) -> None:
    """Start a process whose target begins with `set_up_child`."""
    with handlers_deferred():
        if isinstance(process, SpawnProcess):
            with _child_shielded():
                resource_tracker.ensure_running()  # Unblocks SIGTERM if it has to start.
        with _child_shielded():
            if threading.current_thread() is threading.main_thread():
                process.start()
            else:
                # Linux kills the child when the thread that started it ends, so that one must stay.
                started: Future[None] = Future()
                threading.Thread(target=_keep, args=(process, started), daemon=True).start()
                started.result()


def set_up_child(parent: int) -> None:
    gc.freeze()  # Collecting the parent's garbage would copy its pages and free its GPU tensors.
    gc.enable()
    # Unlike a watching thread, the kernel also ends a process that is stuck in C code.
    kill = ctypes.c_ulong(signal.SIGKILL)
    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, kill):
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    elif os.getppid() != parent:
        os._exit(1)

    signal.set_wakeup_fd(-1)  # The parent would take this process's signals for its own.
    for number in JOB_SIGNALS:
        # Not SIG_IGN, which every program that the dataset starts would inherit.
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_default_handlers)
    faulthandler.register(signal.SIGURG, file=2, all_threads=True)
    _unblock()


def print_stack(process: BaseProcess) -> None:
    """Make a process write its Python stack to stderr. tk-ckpt's watchdog uses this signal too."""
    if process.pid is not None and process.is_alive():
        os.kill(process.pid, signal.SIGURG)


def end_processes(processes: list[BaseProcess]) -> None:
    """Wait briefly for processes that have been told to end, then kill them."""
    Wait().until(lambda: not any(process.is_alive() for process in processes), _GRACE_SECONDS)
    for process in processes:
        if process.is_alive():
            process.kill()


def has_ended(process: BaseProcess) -> bool:
    """Wait for a process that is dying. A file system that does not answer can keep it alive."""
    # Not `join`, which waits on a pipe that the process's own children may hold open.
    return Wait().until(lambda: not process.is_alive(), _KILL_SECONDS)


def describe_ending(process: BaseProcess) -> str:
    if not has_ended(process):
        return "closed its connection"
    if (code := process.exitcode or 0) >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as happens when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code}){hint}"


@contextlib.contextmanager
def _child_shielded() -> Iterator[None]:
    """A child inherits blocked signals and a paused collector, until its `set_up_child`."""
    collects, mask = gc.isenabled(), _block()
    gc.disable()
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if collects:
            gc.enable()


def _ignore(number: int, frame: object) -> None:
    pass


def _default_handlers() -> None:
    """Run in a process that a dataset forks. A signal sent to it meanwhile has been blocked."""
    for number in JOB_SIGNALS:
        if signal.getsignal(number) is _ignore:
            interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if interrupt else signal.SIG_DFL)
    _unblock()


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
