"""A loop that has stopped is shown with its stacks, and a signal is never met with silence."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
from ckpt_support import messages, save_counts, steps_in, until

import forked
from ranks import outcomes, run_alone
from tk_ckpt import Checkpointer
from tk_ckpt._base import waiting
from tk_ckpt._job import signals


def _stuck_sample(ready):
    ready.set()
    time.sleep(100)


def _hangs_after_step_2(directory):
    def forward(logged):
        until(lambda: len(logged) == 2)

    waiting.FIRST_NOTICE = 0.5
    os.dup2(os.open(directory / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    context = multiprocessing.get_context("fork")
    with Checkpointer(directory, {}) as checkpoints:
        context.Process(target=_stuck_sample, args=(ready := context.Event(),)).start()
        assert ready.wait(60)
        checkpoints.maybe_save(1)
        checkpoints.maybe_save(2)
        with messages() as logged:
            forward(logged)
        checkpoints.save(3)
    return logged


def test_when_steps_stop_the_stacks_of_the_rank_and_its_workers_are_written_once(tmp_path):
    first, second = run_alone(_hangs_after_step_2, tmp_path)
    assert "Rank 0 has finished no step for" in first
    assert "since step 2" in first
    assert "in forward" in first
    assert "since step 2" in second
    assert "\n" not in second
    assert (tmp_path / "stderr").read_text().count("in _stuck_sample") == 1
    assert steps_in(tmp_path) == [3]


def _evaluates_and_then_hangs(directory):
    def evaluate(first):
        time.sleep(2 if first else 0.6)

    def forward():
        until(lambda: any("in forward" in text for text in logged))

    waiting.FIRST_NOTICE, counts = 0.3, []
    with messages() as logged, Checkpointer(directory, {}) as checkpoints:
        for step in range(1, 5):
            checkpoints.maybe_save(step)
            time.sleep(0.05)  # Long enough for the watchdog to see each step.
            before = len(logged)
            evaluate(step == 1) if step < 4 else None
            counts.append(sum("in evaluate" in text for text in logged[before:]))
        forward()
    return counts


def test_a_pause_that_ended_well_is_not_mentioned_again_but_one_elsewhere_is(tmp_path):
    first, *later = run_alone(_evaluates_and_then_hangs, tmp_path)
    assert 1 <= first <= 3
    assert later == [0, 0, 0]


def _only_reads(directory):
    waiting.FIRST_NOTICE = 0.2
    with Checkpointer(directory, {}) as checkpoints:
        checkpoints.restore()
        with messages() as logged:
            time.sleep(0.6)
    return logged


def test_a_script_that_takes_no_steps_is_not_told_that_they_have_stopped(tmp_path):
    assert run_alone(_only_reads, tmp_path) == []


def _hangs_with_the_interpreter_lock(directory):
    waiting.FIRST_NOTICE = 0.5
    os.dup2(os.open(directory / "stderr", os.O_WRONLY | os.O_CREAT), 2)
    with Checkpointer(directory, {}) as checkpoints:
        checkpoints.maybe_save(1)
        time.sleep(0.2)
        ctypes.PyDLL(None).sleep(100)  # The signal that dumps the stacks also ends this.


def test_c_code_that_hangs_with_the_interpreter_lock_still_has_its_stack_written(tmp_path):
    run_alone(_hangs_with_the_interpreter_lock, tmp_path, timeout=60)
    assert "in _hangs_with_the_interpreter_lock" in (tmp_path / "stderr").read_text()


def _signalled_inside_c(directory, number):
    """A mutex's wait, like a collective's, goes on through signals and runs no Python handler."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)

    def signal_and_release():
        time.sleep(0.2)
        os.kill(os.getpid(), number)
        until(lambda: logged)
        (directory / "while stuck").write_text(logged[0])
        libc.pthread_mutex_unlock(mutex)

    with messages() as logged, Checkpointer(directory, {}) as checkpoints:
        checkpoints.maybe_save(1)
        libc.pthread_mutex_lock(mutex)
        threading.Thread(target=signal_and_release).start()
        libc.pthread_mutex_lock(mutex)
        checkpoints.maybe_save(2)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_is_logged_while_the_loop_is_stuck_in_c(tmp_path, number):
    [ended] = outcomes(_signalled_inside_c, 1, tmp_path, number, backend=None)
    assert (ended.exit_code, steps_in(tmp_path)) == (128 + number, [2]), ended.error
    assert f"Caught {number.name}" in (tmp_path / "while stuck").read_text()


EVALUATION = """
import contextlib, signal, sys, time, tk_ckpt
tk_ckpt._job.signals._GRACE = 0.5
how = sys.argv[2]
def main():
    global checkpoints
    checkpoints = tk_ckpt.Checkpointer(sys.argv[1], {"x": None})
    with checkpoints if how == "with" else contextlib.nullcontext():
        checkpoints.restore()
        signal.raise_signal(signal.SIGTERM)
        if how == "dropped":
            del checkpoints
        if how != "ends":
            time.sleep(1000)
main()
"""


@pytest.mark.parametrize("how", ["runs on", "with", "ends", "dropped"])
def test_a_script_that_only_restores_does_not_swallow_sigterm(tmp_path, how):
    save_counts(tmp_path, 1)
    ended = forked.run([sys.executable, "-c", EVALUATION, tmp_path, how], timeout=100)
    assert (ended.returncode, ended.stderr.count("Caught SIGTERM")) == (143, 1), ended.stderr


def _slow_step_after_sigterm(directory):
    signals._GRACE = 0.1
    with Checkpointer(directory, {}) as checkpoints:
        checkpoints.maybe_save(1)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.5)
        checkpoints.maybe_save(2)


def test_a_script_that_trains_gets_all_the_time_that_its_step_needs(tmp_path):
    [ended] = outcomes(_slow_step_after_sigterm, 1, tmp_path, backend=None)
    assert (ended.exit_code, steps_in(tmp_path)) == (143, [2])


def _with_another_wakeup_descriptor(directory):
    _, theirs = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(theirs)
    with messages() as logged, Checkpointer(directory, {}) as checkpoints:
        signal.raise_signal(signal.SIGUSR1)
        until(lambda: logged)
        with pytest.raises(SystemExit):
            checkpoints.maybe_save(1)
    return signal.set_wakeup_fd(-1) == theirs


def test_asyncio_keeps_its_wakeup_descriptor(tmp_path):
    assert run_alone(_with_another_wakeup_descriptor, tmp_path)
