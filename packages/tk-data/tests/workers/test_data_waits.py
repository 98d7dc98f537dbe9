"""A sample that never returns, and the processes that a dataset starts."""

import logging
import os
import signal
import subprocess
import threading
import time

import pytest
from data_helpers import eventually, order, worker_pids

from tk_data import Loader, prefetch
from tk_data._common import waiting


class Stuck:
    """Sample 50 waits for a file to appear."""

    def __init__(self, flag):
        self.flag = flag

    def __len__(self):
        return 56

    def __getitem__(self, index):
        if index == 50:
            eventually(self.flag.exists, 200)
        return index


@pytest.fixture
def reports(monkeypatch, tmp_path):
    """The log lines about sample 50. The second one sets it free."""
    lines = []

    class Handler(logging.Handler):
        def emit(self, record):
            if "sample 50" in record.getMessage() or "of prefetch" in record.getMessage():
                lines.append(record)
            if len(lines) == 2:
                (tmp_path / "go").touch()

    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.2)
    monkeypatch.setattr(logging.getLogger("tk.data"), "handlers", [Handler()])
    return lines


@pytest.mark.parametrize("workers", [0, 2])
def test_a_late_sample_is_named_and_then_delivered(workers, reports, tmp_path, capfd):
    assert order(Loader(Stuck(tmp_path / "go"), 4, num_workers=workers)) == list(range(56))
    assert reports[1].levelname == "WARNING"
    assert reports[1].args[0] >= 0.4
    message = reports[1].getMessage()
    assert "samples [48, 49, 50, 51] of epoch 0 (it is at sample 50)" in message
    assert ("loader worker 0 (pid " in message) == bool(workers)
    assert ("most recent call first" in capfd.readouterr().err) == bool(workers)
    eventually(lambda: all(t.name != "tk-data waits" for t in threading.enumerate()))


def test_a_late_item_of_prefetch_is_logged(reports, tmp_path):
    assert list(prefetch(map(Stuck(tmp_path / "go").__getitem__, [50, 1]))) == [50, 1]
    assert "source of prefetch" in reports[0].getMessage()


def test_a_slow_training_step_is_no_wait(monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.1)
    batches = iter(Loader(range(2), 1))
    next(batches)
    time.sleep(0.05)  # The first batch may have been late on a busy machine.
    caplog.clear()
    time.sleep(0.3)
    assert not caplog.records


def test_a_timeout_names_the_sample_and_the_loader_can_go_on(tmp_path, capfd):
    loader = Loader(Stuck(tmp_path / "go"), 28, num_workers=2, timeout=3)
    with pytest.raises(TimeoutError, match=r"worker 1 \(pid \d+\).*at sample 50.*timeout=3 s"):
        list(loader.steps(2))
    assert (loader.step, worker_pids()) == (1, [])
    assert "in __getitem__" in capfd.readouterr().err
    (tmp_path / "go").touch()
    assert order(loader) == list(range(28, 56))


def test_closing_prefetch_ends_a_stuck_worker(tmp_path):
    def collate(samples):
        if samples == [1]:
            (tmp_path / "stuck").touch()
            time.sleep(200)
        return samples

    batches = prefetch(Loader(range(2), 1, num_workers=1, collate_fn=collate))
    next(batches)
    eventually((tmp_path / "stuck").exists)
    batches.close()
    eventually(lambda: not worker_pids())


def _end_children(samples):
    codes = []
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        with subprocess.Popen(["sleep", "100"]) as child:
            child.send_signal(number)
        codes.append(child.returncode + number)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        if not (pid := os.fork()):
            time.sleep(100)
            os._exit(0)
        os.kill(pid, number)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) + number)
    return codes


def test_the_children_of_a_worker_get_ordinary_signal_handling():
    assert list(Loader([0], 1, num_workers=1, collate_fn=_end_children)) == [[0] * 5]


def test_a_worker_s_signals_do_not_reach_the_parent_s_wakeup_descriptor():
    reading, writing = os.pipe2(os.O_NONBLOCK)
    before = signal.set_wakeup_fd(writing)
    try:
        list(Loader([0], 1, num_workers=1, collate_fn=lambda _: signal.raise_signal(15)))
        with pytest.raises(BlockingIOError):
            os.read(reading, 1)
    finally:
        signal.set_wakeup_fd(before)
        os.close(reading)
        os.close(writing)
