"""Exact resume of whole examples: on one GPU, and on three ranks under either back end."""

import json
import sys
from importlib.util import find_spec

import pytest

from scripts import (
    EXAMPLES,
    Kill,
    assert_same_run,
    same_checkpoint,
    succeed,
    torchrun,
    train,
    weight_bytes,
)

CONVOLUTIONAL = ["digits.py", "--epochs", 2, "--save-every", 4]
TRANSFORMER = ["language_model.py", "--steps", 20, "--width", 32, "--eval-every", 5]
TRANSFORMER += ["--eval-batches", 1, "--context", 16]
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpus(3))]
needs_digits = pytest.mark.skipif(not find_spec("sklearn"), reason="needs scikit-learn")


def attempts(example, out, *plans, **options):
    script, *arguments = example
    for ranks, kill in plans:
        train(script, out, *arguments, ranks=ranks, kill=kill, **options)
    return out


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "gloo":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return request.param


@pytest.mark.gpus(1)
@pytest.mark.parametrize(
    "example",
    [pytest.param(CONVOLUTIONAL, marks=needs_digits), TRANSFORMER],
    ids=["conv", "transformer"],
)
def test_bf16_run_on_one_gpu_resumes_exactly(tmp_path, example):
    example = [*example, "--workers", 2, *(["--bf16"] if example is CONVOLUTIONAL else [])]
    unbroken = attempts(example, tmp_path / "a", (1, None))
    killed = attempts(example, tmp_path / "b", (1, Kill(7)), (1, Kill(13, "writing")), (1, None))
    assert_same_run(unbroken, killed)


def test_ddp_run_resumes_exactly(tmp_path, backend):
    unbroken = attempts(CONVOLUTIONAL, tmp_path / "a", (3, None), backend=backend)
    killed = attempts(CONVOLUTIONAL, tmp_path / "b", (3, Kill(11)), (3, None), backend=backend)
    assert_same_run(unbroken, killed)


def test_accumulating_run_moves_from_three_ranks_to_two(tmp_path, backend):
    unbroken = attempts(TRANSFORMER, tmp_path / "a", (1, None))
    moved = attempts(TRANSFORMER, tmp_path / "b", (3, Kill(12)), (2, None), backend=backend)
    assert weight_bytes(unbroken) == weight_bytes(moved)
    assert same_checkpoint(unbroken, moved, "optimizer")


@pytest.mark.gpus(3)
@pytest.mark.long
def test_demo_trains_on_gpus_is_killed_and_goes_on_with_three_ranks(tmp_path):
    runs = tmp_path / "runs"
    assert succeed(sys.executable, EXAMPLES / "demo.py", runs).count(": yes") == 4
    assert weight_bytes(runs / "unbroken") == weight_bytes(runs / "moved")
    assert json.loads((runs / "unbroken/environment.json").read_text())["device"] != "cpu"


@pytest.mark.gpus(3)
@pytest.mark.long
@pytest.mark.parametrize(
    "example", [[*CONVOLUTIONAL, "--epochs", 1], [*TRANSFORMER, "--steps", 11]], ids=["conv", "gpt"]
)
def test_example_passes_the_drill_over_nccl(tmp_path, example):
    script, *arguments = example
    job = [*torchrun(3), EXAMPLES / script, "--out", "{dir}", *arguments]
    drill = [sys.executable, "-m", "tk_ckpt", "drill", "--kills", 1, "--"]
    assert "PASSED" in succeed(*drill, *job, cwd=tmp_path)
