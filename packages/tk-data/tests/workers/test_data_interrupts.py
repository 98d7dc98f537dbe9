"""Ctrl-C at any line ends the loop with KeyboardInterrupt, and leaves no worker."""

import gc
import os
import random
import signal
import sys
import threading
import time

import pytest
from data_helpers import Large, eventually, worker_pids

import tk_data
from ranks import run_alone
from tk_data import Loader, prefetch


def whole_epoch(loader):
    for _ in loader:
        pass


def left_early(loader):
    for _ in loader.steps(9):
        break


def read_ahead(loader):
    for _ in prefetch(loader):
        break


def _run(loop, loader, target):
    """Send SIGINT before line number `target` of the package; return the lines, and the outcome."""
    lines = []

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(tk_data.__path__[0]):
            return None
        if event == "line":
            lines.append((frame.f_code.co_name, frame.f_lineno))
            if lines[-1] == target and lines.count(target) == 1:
                os.kill(parent, signal.SIGINT)
        return trace

    parent, dropped = os.getpid(), []
    # After a `break`, Python closes the iterator in a finalizer, where it only prints an exception.
    sys.unraisablehook = lambda details: dropped.append(details.exc_type)
    try:
        sys.settrace(lambda *event: trace(*event) if os.getpid() == parent else None)
        try:
            loop(loader)
        finally:
            sys.settrace(None)
        for _ in range(1000 * (target in lines)):  # Another thread may have taken the signal.
            if dropped == [KeyboardInterrupt] and loop is not whole_epoch:
                return lines, "printed"
            time.sleep(0.005)
    except KeyboardInterrupt:
        return lines, "interrupted"
    return lines, "lost" if target in lines else "not reached"


def _sweep():
    os.register_at_fork(after_in_child=lambda: sys.settrace(None))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A thread to take the signal while the main one blocks it, as a checkpoint's writer would.
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
    gc.freeze()
    faults, interrupted = [], 0
    for loop, workers in [(whole_epoch, 2), (left_early, 1), (left_early, 0), (read_ahead, 1)]:
        loaders = [Loader(Large(4), 1, num_workers=workers)]
        lines = sorted(set(_run(loop, loaders[0], None)[0]))
        if os.environ.get("TK_FULL_SWEEP") != "1":
            lines = random.Random(0).sample(lines, 12)
        for line in lines:
            loaders[0] = Loader(Large(4), 1, num_workers=workers)
            outcome = _run(loop, loaders[0], line)[1]
            interrupted += outcome == "interrupted"
            gc.collect()
            try:
                eventually(lambda: not worker_pids(), 30)
            except AssertionError:
                return [(loop.__name__, line, "a worker is left")], interrupted
            if outcome == "lost" or signal.getsignal(signal.SIGINT) != signal.default_int_handler:
                faults.append((loop.__name__, line))
    return faults, interrupted


@pytest.mark.sweep
@pytest.mark.timeout(900)
def test_ctrl_c_at_any_line():
    faults, interrupted = run_alone(_sweep, timeout=880)
    assert faults == []
    assert interrupted > 24


def _interrupt_where_python_drops_exceptions():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()

    def in_a_fork_hook():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)

    os.register_at_fork(before=in_a_fork_hook)
    with pytest.raises(KeyboardInterrupt):
        list(Loader(range(9), 1, num_workers=2))
    return worker_pids()


def test_ctrl_c_inside_a_fork_hook():
    assert run_alone(_interrupt_where_python_drops_exceptions) == []
