"""The drill on a GPU. test_gpu_resume.py drills the examples over NCCL."""

import sys

import pytest

import forked
from scripts import REPOSITORY

pytestmark = pytest.mark.gpus(1)


@pytest.mark.parametrize(
    ("habit", "code", "words"),
    [
        ("times", 0, "PASSED"),
        ("queue", 1, "next step first:\n  `queue` differs."),
        ("draws at the top", 1, "`rng`: cuda differs."),
    ],
)
def test_drill_judges_a_script_on_cuda(tmp_path, monkeypatch, habit, code, words):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = [sys.executable, REPOSITORY / "tests/integration/drill_habits.py", "{dir}", habit]
    result = forked.run([sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *script])
    assert result.returncode == code, result.stdout + result.stderr
    assert words in result.stdout
