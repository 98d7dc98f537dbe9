"""Jobs that keep their checkpoints in a bucket, and lose their disk each time that they stop."""

import os
import shutil
import signal

import torch
import torch.distributed as dist
from pages import run_page

import tk_all as tk
from object_store import bucket, minio
from ranks import outcomes, run_alone
from scripts import REPOSITORY
from tk_ckpt._cli import main

__all__ = ["bucket", "minio"]


def _rows(folder):
    return [{**row, "time": None} for row in tk.read_metrics(folder)]


def _page(folder):
    run_page(REPOSITORY / "docs/object-storage.md", folder)


def test_the_manuals_script_finds_its_run_and_its_rows_on_an_empty_disk(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setenv("CHECKPOINTS", url := f"s3://{bucket}/first")
    for name in "abc":
        (tmp_path / name).mkdir()
        run_alone(_page, tmp_path / name)
        assert name != "b" or main(["rollback", url, "10"]) == 0
    assert [row["step"] for row in _rows(tmp_path / "a/run")] == list(range(1, 31))
    assert _rows(tmp_path / "a/run") == _rows(tmp_path / "b/run") == _rows(tmp_path / "c/run")
    assert main(["diff", url, f"{url}/superseded-1"]) == 0


def _train(url, disks, stop_at, how):
    disk = disks / str(dist.get_rank())  # No two ranks share one.
    tk.seed_everything(0)
    model = tk.parallelize(torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    with tk.Run(disk) as run:
        state = {"model": model, "optimizer": optimizer, "rng": tk.RandomState(), "run": run}
        with tk.Checkpointer(url, state, every_steps=4) as checkpoints:
            for step in range(checkpoints.restore() + 1, 17):
                if step == stop_at:
                    os.kill(os.getpid(), how)
                loss = model(torch.randn(8, 4) + dist.get_rank()).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.log(step, {"loss": loss})
                checkpoints.maybe_save(step)


def test_three_ranks_with_no_shared_disk_end_with_the_same_bits_and_rows(bucket, tmp_path):
    def attempt(name, stop_at=None, how=None):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
        ended = outcomes(_train, 3, f"s3://{bucket}/{name}", tmp_path / name, stop_at, how)
        return [outcome.exit_code for outcome in ended]

    assert attempt("whole") == [0] * 3
    assert attempt("spot", 5, signal.SIGTERM) == [143] * 3
    assert 0 not in attempt("spot", 13, signal.SIGKILL)
    assert attempt("spot") == [0] * 3
    assert _rows(tmp_path / "spot/0") == _rows(tmp_path / "whole/0")
    assert main(["diff", f"s3://{bucket}/whole", f"s3://{bucket}/spot"]) == 0
