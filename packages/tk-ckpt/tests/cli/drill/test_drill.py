"""The drill on scripts that each have one fault.

With one kill, it saves the 20 steps of drill_subject.py at step 8 and kills at step 9.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ranks import outcomes
from tk_ckpt._cli import main

SUBJECT = str(Path(__file__).with_name("drill_subject.py"))
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]


def command_with_output_in(path, arguments):
    with path.open("w") as sys.stdout:
        sys.stderr = sys.stdout
        return main(["drill", *arguments])


@pytest.fixture
def drill(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))

    def run(*arguments):
        output = tmp_path / "output"
        [ended] = outcomes(command_with_output_in, 1, output, arguments, backend=None, timeout=280)
        assert ended.error is None, ended.error
        return ended.value, output.read_text()

    return run


def subject(fault, *launcher, kills=1):
    return "--kills", str(kills), "--", sys.executable, *launcher, SUBJECT, "{dir}", fault


def survivors(pid_file):
    pids = [int(word) for word in pid_file.read_text().split()]
    assert pids
    states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    return [pid for pid in pids if states.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


def test_sound_script_passes_and_leaves_no_files(drill, tmp_path):
    code, output = drill(*subject("none", kills=2))
    assert code == 0, output
    assert output.count("Restarting") == 2
    assert "during the next write" in output
    assert not list((tmp_path / "scratch").glob("tk-drill-*"))


def test_script_that_only_calls_save_is_killed_between_saves(drill):
    code, output = drill(*subject("only-save"))
    assert code == 0, output
    assert "checkpoint at step 10" in output


def test_no_process_outlives_a_drill_under_torchrun(drill, tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pids"))
    code, output = drill(*subject("none", *TORCHRUN))
    assert code == 0, output
    assert len((tmp_path / "pids").read_text().split()) == 3 * 3 * 2  # Attempts, ranks, daemons.
    assert survivors(tmp_path / "pids") == []


@pytest.mark.parametrize(
    ("fault", "parting", "cause"),
    [
        ("generators", "step 9, after resuming from step 8: `model`", "torch's global generator"),
        ("loader", "step 9, after resuming from step 8: `model`", "`loader` (Batches)"),
        ("scheduler", "step 15, after resuming from step 8: `model`", "`scheduler` (Halving)"),
        ("ema", "step 9, after resuming from step 8: `ema` (Average).", "`ema` (Average)"),
        ("private", "step 9, after resuming from step 8: `model`", "`noise` (Generator)"),
    ],
)
def test_forgotten_state_is_named_with_the_first_step_that_differs(drill, fault, parting, cause):
    code, output = drill(*subject(fault))
    assert code == 1, output
    assert "forgot some state" in output
    assert f"first part at {parting}" in output
    [named] = [line for line in output.splitlines() if line.startswith("  - ")]
    assert cause in named
    assert "`state`" in named


@pytest.mark.parametrize(
    ("fault", "step", "cause"),
    [("no-seed", 1, "seed_everything"), ("late-no-seed", 19, "seed for `noise`")],
)
def test_script_without_a_seed_is_told_from_one_that_forgot_state(drill, fault, step, cause):
    code, output = drill(*subject(fault))
    assert code == 1, output
    assert "not repeatable" in output
    assert f"first part at step {step}:" in output
    assert cause in output


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "ZeroDivisionError: at step three"),
        ("crash-on-resume", "KeyError: 'lost on resume'"),
        ("no-checkpoint", "maybe_save(step)"),
        ("only-at-the-end", "before the last step"),
        ("no-restore", "checkpoints.restore()"),
        ("elsewhere", "a folder below {dir}"),
    ],
)
def test_no_verdict_without_a_resumed_run(drill, tmp_path, monkeypatch, fault, words):
    monkeypatch.setenv("ELSEWHERE", str(tmp_path / "elsewhere"))
    code, output = drill(*subject(fault))
    assert code == 2, output
    assert words in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "true"], "has no {dir}"),
        (["--kills", "0", "--", "true", "{dir}"], "at least 1, not 0"),
        (["--", "no-such-program", "{dir}"], "Cannot start no-such-program"),
        (["--", "true", "--kills", "{dir}"], "never creates a tk_ckpt.Checkpointer"),
    ],
)
def test_misuse_is_explained(drill, arguments, words):
    code, output = drill(*arguments)
    assert code == 2, output
    assert words in output


def test_a_terminated_drill_takes_the_script_with_it(tmp_path):
    pids = tmp_path / "pids"
    script = 'setsid sleep 300 & echo $$ $! >"$1.new"; mv "$1.new" "$1"; wait'
    command = [sys.executable, "-m", "tk_ckpt", "drill", "--", "sh", "-c", script, "{dir}", pids]
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        deadline = time.monotonic() + 120
        while not pids.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        process.terminate()
        assert process.wait(120) == 128 + signal.SIGTERM
    assert survivors(pids) == []
