"""With `accumulate`, the number of ranks changes no bit.

digits.py has BatchNorm, dropout, augmentation, clipping, and a last batch of 93 for 96.
"""

import pytest

from scripts import EXAMPLES, Kill, same_checkpoint, succeed, torchrun, train, weight_bytes

TWELVE = ["--epochs", 2, "--micro-batch", 8, "--save-every", 4]

# Rank 1 dies in step 18 of the first attempt; torchrun must stop the others and start all again.
DIES_ONCE = """
import os, runpy, signal, sys
import tk_all as tk

maybe_save = tk.Checkpointer.maybe_save

def maybe_save_or_die(self, step):
    if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (18, "1", "0"):
        print("rank 1 dies", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    maybe_save(self, step)

tk.Checkpointer.maybe_save = maybe_save_or_die
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def on_one_rank(tmp_path_factory):
    out = tmp_path_factory.mktemp("one-rank")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        train("digits.py", out, *TWELVE)
    return out


def assert_same_training(first, second):
    assert weight_bytes(first) == weight_bytes(second)
    assert same_checkpoint(first, second, "model", "optimizer", "scheduler", "loader")


@pytest.mark.long
@pytest.mark.parametrize("ranks", [2, 3, 4, 6])
def test_every_world_size_ends_with_the_same_bits(on_one_rank, tmp_path, ranks):
    train("digits.py", tmp_path, *TWELVE, ranks=ranks)
    assert_same_training(on_one_rank, tmp_path)


def test_run_moved_through_3_4_1_and_2_ranks_ends_with_the_same_bits(on_one_rank, tmp_path):
    for ranks, kill in [
        (3, Kill(7)),
        (4, Kill(15, "durable")),
        (1, Kill(23, "writing")),
        (2, None),
    ]:
        train("digits.py", tmp_path, *TWELVE, ranks=ranks, kill=kill)
    assert_same_training(on_one_rank, tmp_path)


def test_elastic_restart_under_torchrun_ends_with_the_same_bits(on_one_rank, tmp_path):
    (tmp_path / "dies_once.py").write_text(DIES_ONCE)
    script = [tmp_path / "dies_once.py", EXAMPLES / "digits.py", "--out", tmp_path / "run"]
    output = succeed(*torchrun(3, "--max-restarts=1"), *script, *TWELVE)
    assert "rank 1 dies" in output
    assert output.count("torchrun: rank 0 of 3") == 2  # `init` speaks before logging is set up.
    assert_same_training(on_one_rank, tmp_path / "run")
