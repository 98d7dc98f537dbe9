"""The reinforcement-learning example resumes in mid-episode, with the same bits."""

import runpy
import sys

from strictness import warnings_are_errors

import tk_all as tk
from ranks import run_alone
from scripts import EXAMPLES, Kill, assert_same_run, history, succeed, train

SHORT = ["--steps", 120, "--save-every", 25]


def run_strictly(out):
    sys.argv = [str(word) for word in (EXAMPLES / "dqn.py", "--out", out, *SHORT)]
    with warnings_are_errors():
        runpy.run_path(sys.argv[0], run_name="__main__")


def test_it_ends_with_the_same_bits_after_three_kills(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    run_alone(run_strictly, unbroken)
    for kill in [Kill(37), Kill(61, "durable"), Kill(104, "writing")]:
        train("dqn.py", killed, *SHORT, kill=kill)
    run_alone(run_strictly, killed)
    assert_same_run(unbroken, killed)
    assert tk.read_checkpoint(killed).step == 120
    ends = [row["step"] for row in history(killed)]
    assert len(ends) >= 3
    assert {25, 61, 100} - set(ends)  # So a restart came in mid-episode.


def test_it_passes_the_drill(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    training = [sys.executable, EXAMPLES / "dqn.py", "--out", "{dir}", "--steps", 30]
    drill = [sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *training]
    assert "PASSED" in succeed(*drill, keep=["gymnasium", "tk_all"])
