"""The drill on scripts with one fault each. Those that need tk-log are in tests/integration."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import forked
from ranks import outcomes, run_alone
from tk_ckpt._cli import main
from tk_ckpt._common import waiting
from tk_ckpt._drill import command

SUBJECT = str(Path(__file__).with_name("drill_subject.py"))
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=3"]


def command_with_output_in(path, arguments, prepare):
    launcher = ["torch.distributed.launcher"] if TORCHRUN[1] in arguments else []
    forked.enable(["tk_ckpt._drill.probe.calls", *launcher])
    tempfile.tempdir = None
    with path.open("w") as sys.stdout:
        sys.stderr = sys.stdout
        logging.basicConfig(stream=sys.stdout)
        if prepare:
            prepare()
        return main(["drill", *arguments])


@pytest.fixture
def drill(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))

    def run(*arguments, prepare=None):
        output = tmp_path / "output"
        [ended] = outcomes(
            command_with_output_in, 1, output, arguments, prepare, backend=None, timeout=280
        )
        assert ended.error is None, ended.error
        return ended.value, output.read_text()

    return run


def subject(fault, *launcher, kills=1):
    return "--kills", str(kills), "--", sys.executable, *launcher, SUBJECT, "{dir}", fault


def kills(output):
    return [int(step) for step in re.findall(r"checkpoint at step (\d+)", output)]


def survivors(pid_file):
    pids = [int(word) for word in pid_file.read_text().split()]
    assert pids
    states = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    return [pid for pid in pids if states.get(pid, psutil.STATUS_ZOMBIE) != psutil.STATUS_ZOMBIE]


def test_sound_script_passes_and_leaves_no_files(drill, tmp_path):
    code, output = drill(*subject("none", kills=2))
    assert code == 0, output
    assert 2 <= output.count("Restarting") <= 4
    assert "Running the finished job once more." in output
    assert "unbroken again" not in output
    assert "with no effect in this short run: " in output
    assert "at the next save" in output
    assert not list((tmp_path / "scratch").glob("tk-drill-*"))


def test_numbers_that_never_repeat_are_left_out_and_all_that_is_left_out_is_listed(drill):
    code, output = drill(*subject("odd-times"))
    assert code == 0, output
    numbers, files, logs, *_ = output.partition("Not compared:\n")[2].splitlines()
    assert numbers.startswith("  numbers that differ with no kill too: dt/last, dt/recent/0")
    assert files == "  files that differ with no kill too: when.pkl"
    assert logs == "  logs: train.log"


def test_text_that_never_repeats_fails_unless_it_is_ignored(drill):
    code, output = drill(*subject("dates"))
    assert code == 1, output
    assert "not repeatable" in output
    assert "`dt`: last is '" in output
    code, output = drill("--ignore", "dt/l*", "--ignore", "recent", *subject("dates"))
    assert code == 0, output
    assert "named by --ignore: dt/last, dt/recent/0" in output


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("lost-bytes", "`memory`: rows differs"),
        ("lost-numbers", "`memory`: rows/* differs"),
        ("wall_hits", "`wall_hits` in result.json is "),
        ("pickle", "hits.pkl has other bytes"),
    ],
)
def test_neither_a_name_nor_a_time_nearby_excuses_a_loss(drill, fault, words):
    code, output = drill(*subject(fault))
    assert code == 1, output
    assert words in output.partition("Not compared")[0]


def test_script_that_only_calls_save_is_killed_between_saves(drill):
    code, output = drill(*subject("only-save"))
    assert code == 0, output
    assert set(kills(output)) < {5, 10, 15, 20}
    assert "at the next save" in output


def test_no_process_outlives_a_drill_under_torchrun(drill, tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pids"))
    code, output = drill(*subject("none", *TORCHRUN))
    assert code == 0, output
    attempts = output.count("Restarting") + 3  # Unbroken, up to the first kill, and finished.
    assert len((tmp_path / "pids").read_text().split()) == attempts * 3 * 2  # Ranks and daemons.
    assert survivors(tmp_path / "pids") == []


@pytest.mark.parametrize(
    ("fault", "first", "cause"),
    [
        ("generators", "`model`", "the global generators: torch differs."),
        ("loader", "`model`", "`loader` (Batches): position is 0, not "),
        ("scheduler", "`model`", "`scheduler` (Halving): steps is 0, not "),
        ("ema", "`ema` (Average), which is not in", "`ema` (Average): weight differs."),
        ("private", "`model`", "`noise` (Generator) differs."),
        ("ahead", "`model`", "`waiting` differs. At the save it held what the next step reads."),
        ("wrapper", "`model`", "`one_ahead` (an iterator): batch is missing"),
    ],
)
def test_forgotten_state_is_named_first_with_the_first_step_that_differs(
    drill, fault, first, cause
):
    code, output = drill(*subject(fault))
    assert code == 1, output
    assert "not the same after a kill" in output
    # The scheduler first matters at step 15, and all else in the first step after a kill.
    step = max(kills(output)[0] + 1, 15 if fault == "scheduler" else 0)
    resumed = max(kill for kill in kills(output) if kill < step)
    assert f"The first difference is at step {step}:\n  {first}" in output
    assert f"It had restarted from step {resumed} " in output
    assert f"the next step first:\n  {cause}" in output, output
    assert "`timing`" not in output


@pytest.mark.parametrize(
    ("fault", "step", "cause"),
    [
        ("no-seed", 1, "the global generators: torch differs."),
        ("late-no-seed", 19, "`noise` (Generator) differs."),
    ],
)
def test_script_without_a_seed_is_told_from_one_that_forgot_state(drill, fault, step, cause):
    code, output = drill(*subject(fault))
    assert code == 1, output
    assert "not repeatable" in output
    assert f"The first difference is at step {step}:" in output
    assert f"differ by then:\n  {cause}" in output, output


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("crash", "ZeroDivisionError: at step three"),
        ("crash-on-resume", "KeyError: 'lost on resume'"),
        ("no-checkpoint", "maybe_save(step)"),
        ("only-at-the-end", "before the last step"),
        ("no-restore", "checkpoints.restore()"),
        ("wipes-its-folder", "the same folder in every attempt"),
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
        (["--", "no-such-program", "{dir}"], "No such file or directory: 'no-such-program'"),
        (["--", "true", "--kills", "{dir}"], "never creates a tk_ckpt.Checkpointer"),
    ],
)
def test_misuse_is_explained(drill, arguments, words):
    code, output = drill(*arguments)
    assert code == 2, output
    assert words in output


def speak_soon():
    waiting.FIRST_NOTICE = 0.02
    logging.root.handlers[0].setFormatter(logging.Formatter("%(message)s %(args)s"))


def test_a_long_wait_says_what_it_is_for_at_doubling_intervals(drill, tmp_path, monkeypatch):
    monkeypatch.setenv("DRILL_OUTPUT", str(tmp_path / "output"))
    script = 'until [ "$(grep -c "Still waiting" "$DRILL_OUTPUT")" -ge 5 ]; do sleep 0.02; done'
    code, output = drill("--", "sh", "-c", script, "{dir}", prepare=speak_soon)
    waits = re.findall(r"made no Checkpointer yet\. Its output is in .* \(([\d.]+), ", output)
    assert len(waits) >= 5
    assert all(float(seconds) >= 0.02 * 2**number for number, seconds in enumerate(waits))
    code, output = drill(*subject("slow-crash"), prepare=speak_soon)
    assert code == 2
    assert "which last called maybe_save at step 3" in output


def give_up_soon():
    command._HUNG_FACTOR, command._HUNG_SECONDS = 2, 0.5


def test_a_restart_that_hangs_is_ended_and_told(drill, tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pids"))
    code, output = drill(*subject("hang-on-resume"), prepare=give_up_soon)
    assert code == 2, output
    assert "still ran after" in output
    assert survivors(tmp_path / "pids") == []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def signal_the_drill(folder, number, script):
    """Send the signal once the script has written its processes' ids."""
    forked.enable(["tk_ckpt._drill.probe.calls"])
    tempfile.tempdir = None
    pids = folder / "pids"
    environment = {**os.environ, "TMPDIR": str(folder), "PID_FILE": str(pids)}
    words = [sys.executable, "-m", "tk_ckpt", "drill", "--", *script]
    with subprocess.Popen(words, env=environment) as process:
        wait_until(lambda: pids.exists() and pids.read_text())
        process.send_signal(number)
        return process.wait(120)


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGTERM, 128 + signal.SIGTERM), (signal.SIGINT, None)]
)
def test_a_terminated_drill_takes_the_script_with_it(tmp_path, number, code):
    script = 'setsid sleep 300 & echo $$ $! >"$PID_FILE.new"; mv "$PID_FILE.new" "$PID_FILE"; wait'
    ended = run_alone(signal_the_drill, tmp_path, number, ["sh", "-c", script, "{dir}"])
    assert ended in ([code] if code else [-signal.SIGINT, 128 + signal.SIGINT])
    assert survivors(tmp_path / "pids") == []
    assert not list(tmp_path.glob("tk-drill-*"))


def test_the_script_stops_at_its_next_step_if_the_drill_is_killed(tmp_path):
    script = [sys.executable, SUBJECT, "{dir}", "endless"]
    assert run_alone(signal_the_drill, tmp_path, signal.SIGKILL, script) == -signal.SIGKILL
    try:
        wait_until(lambda: survivors(tmp_path / "pids") == [])
    finally:
        for pid in survivors(tmp_path / "pids"):
            os.kill(pid, signal.SIGKILL)
