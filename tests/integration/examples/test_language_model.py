import math
import shutil

import pytest
import torch

from scripts import Kill, assert_same_run, history, same_checkpoint, train, weight_bytes

SCRIPT = "language_model.py"
TINY = ["--steps", 20, "--width", 32, "--context", 16, "--eval-every", 5, "--eval-batches", 1]
TINY += ["--lr", 0.02]

needs_fsdp = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch has no FSDP2 on the CPU"
)


@pytest.mark.parametrize(
    "options", [[], pytest.param(["--fsdp"], marks=needs_fsdp)], ids=["replicated", "fsdp"]
)
def test_killed_on_three_ranks_it_resumes_exactly_and_goes_on_with_two(tmp_path, options):
    unbroken, killed, moved = (tmp_path / name for name in ("unbroken", "killed", "moved"))
    train(SCRIPT, unbroken, *TINY, *options, ranks=3)
    train(SCRIPT, killed, *TINY, *options, ranks=3, kill=Kill(12, "writing"))
    shutil.copytree(killed, moved)

    train(SCRIPT, killed, *TINY, *options, ranks=3)
    assert_same_run(unbroken, killed)

    train(SCRIPT, moved, *TINY, *options, ranks=2)
    if not options:
        assert weight_bytes(unbroken) == weight_bytes(moved)
        assert same_checkpoint(unbroken, moved, "optimizer")
    assert same_checkpoint(unbroken, moved, "loader", "scheduler")
    for ours, theirs in zip(history(moved), history(unbroken), strict=True):
        assert ours == pytest.approx(theirs, rel=0.01)
    assert history(moved)[-1]["held_out_loss"] < math.log(256) - 1


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_compiled_model_resumes_exactly(tmp_path):
    options = [*TINY, "--compile", "--layers", 1]
    train(SCRIPT, tmp_path / "unbroken", *options)
    train(SCRIPT, tmp_path / "killed", *options, kill=Kill(8))
    train(SCRIPT, tmp_path / "killed", *options)
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


def test_best_checkpoint_outlives_newer_ones_on_the_users_text(tmp_path):
    # What is held out is unlike the rest, so that training only makes its loss worse.
    text = tmp_path / "text.txt"
    text.write_text("ab" * 2000 + "naïve café " * 40, "utf-8")
    train(SCRIPT, tmp_path / "run", *TINY, "--text", text)
    scores = [row for row in history(tmp_path / "run") if "held_out_loss" in row]
    best = min(scores, key=lambda row: row["held_out_loss"])["step"]
    assert best < 15
    kept = sorted(int(path.name[5:]) for path in (tmp_path / "run/checkpoints").glob("step-*"))
    assert kept == [best, 15, 20]
    assert (tmp_path / "run/tokens.bin").read_bytes() == text.read_bytes()
