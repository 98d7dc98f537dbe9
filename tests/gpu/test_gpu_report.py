"""The one command for a real GPU, tried where there is none."""

import os
import sys
from pathlib import Path

import pytest
import report

import forked
from simulated_gpus import ACTIVE

COMMAND = [sys.executable, Path(__file__).with_name("report.py")]


@pytest.mark.gpus(1)
@pytest.mark.skipif(not ACTIVE, reason="on a real GPU, run the command itself")
def test_the_benchmarks_run_and_are_not_called_gpu_results(tmp_path):
    parts = "meters", "ema", "loader", "checkpoint", "checks"
    result = forked.run([*COMMAND, *parts], cwd=tmp_path)
    text = (tmp_path / "gpu-report.md").read_text()
    assert result.returncode == 0, text
    assert text.startswith("# tk on simulated GPUs")
    assert text.count("simulated times mean nothing") == text.count("target, at most") == 5


def test_without_a_gpu_each_part_is_listed_as_not_run(tmp_path):
    result = forked.run(COMMAND, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 1
    assert (tmp_path / "gpu-report.md").read_text().count("| not run: this machine lacks") == 7


@pytest.mark.parametrize(
    ("needs", "code", "seconds", "verdict"),
    [
        (["no_such_module"], "", 60, "not run: this machine lacks no_such_module"),
        ([], "raise SystemExit(3)", 60, "FAILED"),
        ([], "import time; time.sleep(60)", 0.1, "FAILED: out of time"),
    ],
)
def test_a_part_that_does_not_pass_says_why(needs, code, seconds, verdict):
    assert report.run_part(report.Part(0, needs, ["-c", code]), seconds, True)[0] == verdict


def test_the_parts_fit_in_ten_minutes():
    assert sum(part.seconds for part in report.PARTS.values()) + 10 < 600
