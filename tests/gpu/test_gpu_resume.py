"""Exact resume of whole examples: on one GPU, and on three ranks under either back end."""

import pytest

from scripts import Kill, assert_same_run, same_checkpoint, train, weight_bytes

CONVOLUTIONAL = ["digits.py", "--epochs", 2, "--save-every", 4]
TRANSFORMER = ["language_model.py", "--steps", 20, "--width", 32, "--eval-every", 5]
TRANSFORMER += ["--eval-batches", 1, "--context", 16]
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpus(3))]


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
@pytest.mark.parametrize("example", [CONVOLUTIONAL, TRANSFORMER], ids=["conv", "transformer"])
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
