import math
from pathlib import Path

import pytest

from scripts import Kill, assert_same_run, history, train
from simulated_gpus import ACTIVE

SCRIPT = Path(__file__).with_name("resnet_job.py")
SIZE = ["--small"] if ACTIVE else []


@pytest.mark.gpus(1)
def test_resnet_50_with_bf16_autocast_resumes_exactly(tmp_path):
    train(SCRIPT, tmp_path / "unbroken", *SIZE)
    for kill in Kill(5, "writing"), None:
        train(SCRIPT, tmp_path / "killed", *SIZE, kill=kill)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")
    assert [math.isfinite(row["loss"]) for row in history(tmp_path / "killed")] == [True] * 4
