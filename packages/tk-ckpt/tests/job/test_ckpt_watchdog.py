"""A loop that has stopped is shown with its stacks, and a signal is never met with silence."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from ckpt_support import messages, save_counts, steps_in, training, until

import forked
from ranks import outcomes, run_alone
from tk_ckpt import Checkpointer
from tk_ckpt._common import waiting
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


def _hangs_without_maybe_save(directory, saves):
    waiting.FIRST_NOTICE = 0.5
    with Checkpointer(directory, training()) as checkpoints:
        checkpoints.restore()
        for step in range(saves):
            checkpoints.save(step)
        with messages() as logged:
            until(lambda: logged, seconds=14)  # A script that only reads is given 15 s.
    return logged[0]


@pytest.mark.parametrize(("saves", "since"), [(0, "its start"), (2, "step 1")])
def test_so_they_are_in_the_first_step_and_in_a_loop_that_only_saves(tmp_path, saves, since):
    assert f"since {since}." in run_alone(_hangs_without_maybe_save, tmp_path, saves)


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
        with Checkpointer(directory, {}):  # It shares the timer, and must not end it for good.
            time.sleep(0.2)
        time.sleep(0.3)
        ctypes.PyDLL(None).sleep(2)


def test_c_code_that_hangs_with_the_interpreter_lock_still_has_its_stack_written(tmp_path):
    run_alone(_hangs_with_the_interpreter_lock, tmp_path, timeout=60)
    assert "in _hangs_with_the_interpreter_lock" in (tmp_path / "stderr").read_text()


FORKS = """
import os, sys, time, tk_ckpt
with tk_ckpt.Checkpointer(sys.argv[1], {}):
    time.sleep(0.6)
    if not os.fork():
        with tk_ckpt.Checkpointer(sys.argv[1], {}):
            time.sleep(0.6)
        import faulthandler
        faulthandler.cancel_dump_traceback_later()  # As Python does when it exits.
        os._exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_does_not_wait_for_its_parents_timer(tmp_path):
    assert forked.run([sys.executable, "-c", FORKS, tmp_path], timeout=60).stdout == "7\n"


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


DIES_OF_NAN = """
import signal, sys, torch, tk_ckpt
checkpoints = tk_ckpt.Checkpointer(sys.argv[1], {"w": torch.tensor(torch.nan, requires_grad=True)})
signal.raise_signal(signal.SIGUSR1)
checkpoints.maybe_save(1)
"""


def test_a_job_whose_last_save_is_refused_does_not_exit_as_if_it_had_saved(tmp_path):
    """train.sbatch requeues after status 138 without counting a failure."""
    command = [sys.executable, "-c", DIES_OF_NAN, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, "FloatingPointError" in ended.stderr) == (1, True), ended.stderr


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
