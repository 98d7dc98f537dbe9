"""The drill on a GPU. test_gpu_resume.py drills the examples over NCCL."""

import sys

import pytest
from torch import nn

import forked
from ranks import run_alone
from scripts import REPOSITORY
from tk_ckpt._drill.probe.script import Variable
from tk_ckpt._drill.probe.survey import survey
from tk_ckpt._drill.probe.trace import Record

pytestmark = pytest.mark.gpus(1)


@pytest.mark.parametrize(
    ("habit", "code", "words"),
    [
        ("times", 0, "PASSED"),
        ("without rng", 1, "not restored: CUDA's global generator"),
        ("without optimizer", 1, "`optimizer` (SGD) changes during training"),
    ],
)
def test_drill_judges_a_script_on_cuda(tmp_path, monkeypatch, habit, code, words):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = [sys.executable, REPOSITORY / "tests/integration/drill_habits.py", "{dir}", habit]
    result = forked.run([sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *script])
    assert result.returncode == code, result.stdout + result.stderr
    assert words in result.stdout


def hazards_of_lstms():
    found = []
    for device, dropout in [("cuda", 0.1), ("cuda", 0), ("cpu", 0.1)]:
        record, model = Record("save", "", 0), nn.LSTM(2, 2, 2, dropout=dropout)
        # Not `model.to`, which calls cuDNN, and the simulated GPUs have none.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(device)
        survey(record, {"model": model}, [Variable("model", model, True)], None)
        found.append(record.hazards)
    return found


def test_dropout_inside_a_cudnn_rnn_is_a_suspect():
    [hazard], without_dropout, on_the_cpu = run_alone(hazards_of_lstms)
    assert "LSTM(dropout=...) draws from cuDNN's own generator" in hazard
    assert without_dropout == on_the_cpu == []
