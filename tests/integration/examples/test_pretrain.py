"""docs/examples/pretrain.py: it loses its machine, changes its mesh, cools down and is published.

Each test is one story in one process, which imports transformers once and forks every command.
"""

import json
import math
import runpy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from strictness import warnings_are_errors

import pretrain_job as job
import tk_all as tk
from object_store import bucket, minio
from ranks import run_alone
from scripts import history, same_bits
from tk_ckpt._cli import main as tk_ckpt

__all__ = ["bucket", "minio"]

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9"),
    pytest.mark.timeout(1300),
]
END = 256
MIDDLE, STEPS = 9, 15


@torch.no_grad()
def loss_in_transformers(folder, samples):
    """Return the exported model's loss by transformers' own code, with no batch and no padding."""
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    losses = [model(x := torch.tensor([tokens]), labels=x).loss.item() for tokens in samples]
    return np.average(losses, weights=[len(tokens) - 1 for tokens in samples])


def unigram_loss(samples):
    """Return the least loss that any unigram model can have on these targets: their entropy."""
    counts = Counter(token for tokens in samples for token in tokens[1:])
    return -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()


def assert_close_rows(found, expected, tolerance):
    assert found == [pytest.approx(row, rel=tolerance) for row in expected]


def life_of_a_run(bucket, folder):
    job.warm_up()
    texts = [json.loads(line)["text"] for line in job.prepare_bucket(bucket)]
    samples = [[END, *text.encode(), END][: job.CONTEXT + 1] for text in texts]
    assert len(set(map(len, samples))) > 3
    unbroken = job.check_lost_machines(bucket, folder, ranks=3, steps=STEPS, kills=2, seed=0)
    assert unbroken.rows[-1]["held_out_tokens"] == sum(len(tokens) - 1 for tokens in samples)

    # Two ranks take over in the middle. Only the means in the rows are added in another order.
    trunk, moved = f"s3://{bucket}/unbroken", f"s3://{bucket}/killed"
    assert tk_ckpt(["rollback", moved, str(MIDDLE)]) == 0
    assert not same_bits(trunk, moved, "model")
    on_two = job.attempt(bucket, "killed", folder, "--steps", STEPS, ranks=2)
    assert same_bits(trunk, moved, "model", "optimizer", "scheduler", "loader")
    assert_close_rows(on_two.rows, unbroken.rows, 1e-5)

    options = ["--fork", f"{trunk}/step-{MIDDLE:09d}", "--steps", 89, "--decay-steps", 80]
    options += ["--micro-batch", 12, "--save-every", 100, "--eval-every", 100]
    cooldown = job.attempt(bucket, "cooldown", folder, *options)
    rates = {row["step"]: row["lr"] for row in cooldown.rows if "lr" in row}
    assert rates == pytest.approx({step: 0.01 * (90 - step) / 80 for step in range(10, 90, 5)})
    assert tk.read_checkpoint(trunk).step == STEPS

    model = cooldown.run / "model"
    assert tk_ckpt(["export", f"s3://{bucket}/cooldown", "model", f"{model}/"]) == 0
    loss = cooldown.rows[-1]["held_out_loss"]
    assert loss_in_transformers(model, samples) == pytest.approx(loss, rel=1e-5)
    assert loss < unigram_loss(samples) - 0.3


def test_run_survives_lost_machines_moves_to_two_ranks_cools_down_and_exports(bucket, tmp_path):
    run_alone(life_of_a_run, bucket, tmp_path, timeout=1200)


def on_a_mesh(bucket, folder):
    job.warm_up()
    job.prepare_bucket(bucket)
    options = {"ranks": 4, "steps": MIDDLE, "kills": 1, "seed": 1}
    on_four = job.check_lost_machines(bucket, folder, *job.MESH, **options)
    alone = job.attempt(bucket, "alone", folder, "--steps", MIDDLE)
    assert_close_rows(on_four.rows, alone.rows, 5e-3)  # Muon computes in bfloat16.
    assert on_four.rows[-1]["held_out_tokens"] == alone.rows[-1]["held_out_tokens"]


@pytest.mark.long
def test_two_by_two_mesh_survives_lost_machines_and_learns_as_one_process_does(bucket, tmp_path):
    run_alone(on_a_mesh, bucket, tmp_path, timeout=1200)


def with_no_server(folder):
    job.warm_up()
    job.prepare(data := folder / "data")
    trained = {line for shard in data.glob("prose/*") for line in shard.read_text().splitlines()}
    assert trained.isdisjoint((data / "held-out.jsonl").read_text().splitlines())

    drill = [sys.executable, "-m", "tk_ckpt", "drill", "--kills", "1", "--"]
    drill += job.command(data, "{dir}", "--steps", 6, "--eval-every", 4)
    result = subprocess.run(drill, capture_output=True, text=True, timeout=900)
    assert (result.returncode, "PASSED" in result.stdout) == (0, True), result

    sys.argv = job.command(data, folder / "run", "--steps", 6, "--eval-every", 4)[1:]
    for attempt in "start", "resume", "finished":
        assert attempt != "resume" or tk_ckpt(["rollback", str(folder / "run"), "4"]) == 0
        with warnings_are_errors():
            runpy.run_path(sys.argv[0], run_name="__main__")
    assert [row["step"] for row in history(folder / "run")] == [4, 5, 6]


def test_one_process_on_local_folders_passes_the_drill_and_gives_no_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run_alone(with_no_server, tmp_path, timeout=1200)
