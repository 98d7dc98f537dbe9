"""Workers that fail, get signals or lose their parent."""

import ctypes
import errno
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from data_helpers import Noisy, eventually, is_gone, order, worker_pids

from ranks import CONTEXT, run_alone
from tk_data import Loader, prefetch


class Faulty(Noisy):
    def __init__(self, fault):
        self.length, self.fault = 40, fault

    def __getitem__(self, index):
        if index == 17:
            self.fault()
        return index


class AwkwardError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raising(make):
    def fault():
        raise make()

    return fault


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: ValueError("bad label"), ValueError, "bad label"),
        (lambda: KeyError("cat"), KeyError, "cat"),
        (lambda: OSError(errno.ENOENT, "No such file", "a.png"), FileNotFoundError, "a.png"),
        (lambda: AwkwardError(1, 2), (AwkwardError, RuntimeError), "1 and 2"),
    ],
)
def test_an_exception_comes_in_its_turn_with_the_sample_s_index(make, kind, text, workers):
    loader = Loader(Faulty(raising(make)), 4, num_workers=workers)
    with pytest.raises(kind) as caught:
        list(loader)
    assert text in str(caught.value)
    assert "sample 17" in str(caught.value)
    assert loader.step == 4
    assert not worker_pids()


def test_a_worker_s_traceback_is_shown():
    fault = raising(lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"))
    with pytest.raises(UnicodeDecodeError, match="(?s)bad byte.*sample 17.*in __getitem__"):
        list(Loader(Faulty(fault), 4, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_in_a_dataset_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(Faulty(raising(StopIteration)), 4, num_workers=workers))


def test_a_batch_that_cannot_be_collated_or_sent_is_an_error():
    with pytest.raises(TypeError, match=r"NoneType.*collating samples \[0, 1\]"):
        list(Loader([None, None], 2, num_workers=1))
    with pytest.raises(TypeError, match="cannot pickle"):
        list(Loader(range(2), 2, num_workers=1, collate_fn=lambda _: threading.Lock()))


def _hang_up():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the tests inherit SIG_IGN.
    os.kill(os.getpid(), signal.SIGHUP)


def _die_and_leave_a_child():
    if not os.fork():
        time.sleep(3)
    os._exit(5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (_hang_up, "SIGHUP"),
        (lambda: sys.exit(3), "code 3"),
        (_die_and_leave_a_child, "code 5"),
    ],
)
def test_a_worker_s_death_is_raised_and_the_loader_can_go_on(fault, message):
    loader = Loader(Faulty(fault), 4, num_workers=2)
    with pytest.raises(RuntimeError, match=rf"{message}.*\[16, 17, 18, 19\]"):
        list(loader.steps(10))
    assert not worker_pids()
    loader.dataset.fault = int
    assert order(loader) == list(range(16, 40))


def test_abandoning_ends_even_a_stuck_worker():
    batches = iter(Loader(Faulty(lambda: time.sleep(600)), 16, num_workers=2))
    next(batches)
    pids = worker_pids()
    assert len(pids) == 2
    del batches
    assert all(map(is_gone, pids))


def test_workers_outlast_the_thread_that_started_them():
    started = []
    thread = threading.Thread(
        target=lambda: started.append(iter(Loader(range(99), 1, num_workers=2)))
    )
    thread.start()
    thread.join(60)
    assert order(started.pop()) == list(range(99))


def _read_under_fire(method):
    multiprocessing.set_start_method(method)
    numbers, done = (signal.SIGTERM, signal.SIGUSR1), threading.Event()
    for number in numbers:
        signal.signal(number, lambda *_: None)
        # Stands for a handler that is installed only after the workers have started.
        os.register_at_fork(after_in_child=lambda n=number: signal.signal(n, signal.SIG_DFL))

    def fire():
        for number in itertools.cycle(numbers):
            os.killpg(0, number)  # This process leads a group of its own.
            if done.wait(0.002):
                return

    threading.Thread(target=fire, daemon=True).start()
    loader = Loader(range(20), 2, num_workers=2 if method == "fork" else 1)
    try:
        return order(loader.steps(50 if method == "fork" else 10))[-20:], worker_pids()
    finally:
        done.set()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_ignore_signals_to_the_group_from_their_first_instant(method):
    assert run_alone(_read_under_fire, method) == (list(range(20)), [])


def _hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def _parent_of_stuck_workers(connection, in_thread):
    multiprocessing.set_start_method("fork", force=True)
    loader = Loader(Faulty(_hold_the_gil), 16, num_workers=2)
    batches = prefetch(loader) if in_thread else iter(loader)
    next(batches)
    connection.send(worker_pids())
    time.sleep(600)


@pytest.mark.parametrize("in_thread", [False, True])
def test_workers_die_with_a_killed_parent(in_thread):
    ours, theirs = CONTEXT.Pipe()
    parent = CONTEXT.Process(target=_parent_of_stuck_workers, args=(theirs, in_thread))
    parent.start()
    try:
        assert ours.poll(100)
        pids = ours.recv()
    finally:
        parent.kill()
        parent.join(60)
    assert len(pids) == 2
    eventually(lambda: all(map(is_gone, pids)))


def test_a_script_that_ends_in_mid_epoch_exits_cleanly():
    script = """
from tk_data import Loader, prefetch
direct = iter(Loader(range(99), 1, num_workers=1))
ahead = prefetch(Loader(range(99), 1, num_workers=1))
print(next(direct).item(), next(ahead).item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=200)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"0 0\n", b"")
