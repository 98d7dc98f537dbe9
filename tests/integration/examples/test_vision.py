"""The vision example: it learns, stops early, keeps the best three, and resumes exactly."""

import multiprocessing
import runpy
import shutil
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from strictness import warnings_are_errors

import ranks
import tk_all as tk
from object_store import bucket, client, minio
from scripts import EXAMPLES, Kill, assert_same_run, history, succeed, train
from tk_ckpt._cli import main as tk_ckpt

__all__ = ["bucket", "minio"]

TINY = ["--model", "test_resnet", "--size", 16, "--lr", 0.01]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Or its import asks PyPI for news.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def shards(tmp_path):
    succeed(sys.executable, EXAMPLES / "vision_data.py", tmp_path / "shards")
    return tmp_path / "shards"


def short(place):
    """Options for three epochs of four steps."""
    files = ["--train", f"{place}/train-00.tar", "--val", f"{place}/val-00.tar"]
    return [*TINY, *files, "--batch-size", 30, "--epochs", 3, "--save-every", 3]


def in_turn(*calls):
    """Return the calls' results. All that they start is forked after one import of timm."""
    return ranks.run_alone(_import_and_call, calls, timeout=580)


def _import_and_call(calls):
    import albumentations  # noqa: F401
    import timm  # noqa: F401

    ranks.CONTEXT = multiprocessing.get_context("fork")
    return [call() for call in calls]


def train_strictly(out, *options):
    sys.argv = [str(word) for word in (EXAMPLES / "vision.py", "--out", out, *options)]
    with warnings_are_errors():
        runpy.run_path(sys.argv[0], run_name="__main__")


def loss_of_the_exported_best(run):
    """Score the weights on every fifth digit, without the shards, albumentations or a Loader."""
    import cv2
    import timm
    from sklearn.datasets import load_digits

    file = run / "best.safetensors"
    assert tk_ckpt(["export", str(run), "ema", str(file), "--best", "accuracy:max"]) == 0
    model = timm.create_model("test_resnet", num_classes=10).eval()
    model.load_state_dict(load_file(file))
    digits = load_digits()
    pictures = [cv2.resize((x * 255 / 16).astype("uint8"), (16, 16)) for x in digits.images[::5]]
    grey = torch.stack([torch.from_numpy(picture) for picture in pictures])[:, None] / 255
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    return F.cross_entropy(model((grey - mean) / std), torch.tensor(digits.target[::5])).item()


def test_it_learns_stops_early_and_keeps_the_best_three(tmp_path, shards):
    run = tmp_path / "run"
    files = ["--train", shards / "train-*.tar", "--val", shards / "val-*.tar"]
    options = [*TINY, *files, "--epochs", 30, "--patience", 3, "--workers", 0]
    attempt = partial(ranks.run_alone, train_strictly, run, *options, timeout=560)
    *_, loss = in_turn(attempt, attempt, partial(loss_of_the_exported_best, run))

    rows = history(run)
    ranking = sorted(rows, key=lambda row: (-row["accuracy"], row["step"]))
    assert ranking[0]["accuracy"] > 0.9
    assert len(rows) < 30
    assert rows[-4] == ranking[0]  # Nor did the second attempt add an epoch.
    kept = {row["step"] for row in ranking[:3] + rows[-2:]}
    assert {each.step for each in tk.list_checkpoints(run)} == kept
    assert loss == pytest.approx(ranking[0]["val_loss"], rel=1e-3)


def test_it_resumes_with_the_same_bits_and_passes_the_drill(tmp_path, shards):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    options = short(shards)
    attempts = [(2, Kill(4, "durable")), (0, Kill(7, "writing")), (1, Kill(10)), (0, None)]
    drilled = [sys.executable, EXAMPLES / "vision.py", "--out", "{dir}", *short(shards)]
    drill = [sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--", *drilled, "--workers", 0]
    *_, verdict = in_turn(
        partial(train, "vision.py", unbroken, *options, "--workers", 0),
        *(
            partial(train, "vision.py", killed, *options, "--workers", workers, kill=kill)
            for workers, kill in attempts
        ),
        partial(succeed, *drill),
    )
    assert_same_run(unbroken, killed)
    assert "PASSED" in verdict


def test_three_ranks_that_lose_their_disks_go_on_from_a_bucket(tmp_path, shards, bucket):
    unbroken, killed, url = tmp_path / "unbroken", tmp_path / "killed", f"s3://{bucket}/run"
    for name in ["train-00.tar", "val-00.tar"]:
        client().upload_file(shards / name, bucket, name)
    remote = [*short(f"s3://{bucket}"), "--checkpoints", url, "--workers", 1]
    local = [*short(shards), "--checkpoints", tmp_path / "saved", "--workers", 0]
    in_turn(
        partial(train, "vision.py", unbroken, *local, ranks=3),
        partial(train, "vision.py", killed, *remote, ranks=3, kill=Kill(7)),
        *(partial(shutil.rmtree, folder) for folder in (killed, tmp_path / "cache")),
        partial(train, "vision.py", killed, *remote, ranks=3),
    )
    assert tk_ckpt(["diff", str(tmp_path / "saved"), url]) == 0
    assert [row["step"] for row in history(killed)] == [4, 8, 12]
    assert history(killed) == history(unbroken)
