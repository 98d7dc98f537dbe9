"""The promise, on the script that users copy. An epoch has 15 steps."""

import pytest

from scripts import Kill, assert_same_run, history, same_checkpoint, train, weight_bytes

SHORT = ["--epochs", 3, "--save-every", 8]


@pytest.mark.parametrize("ranks", [1, 3])
def test_run_killed_at_every_kind_of_instant_ends_with_the_same_bits(tmp_path, ranks):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    train("digits.py", unbroken, *SHORT, ranks=ranks)
    for workers, kill in [
        (0, Kill(7)),  # Before the first checkpoint, with a row logged.
        (2, Kill(13)),  # In mid-epoch.
        (1, Kill(15, "durable")),  # At an epoch's last batch, before its evaluation.
        (0, Kill(31, "writing")),  # With an evaluation logged since the last checkpoint.
        (2, None),
    ]:
        train("digits.py", killed, *SHORT, "--workers", workers, ranks=ranks, kill=kill)
    assert_same_run(unbroken, killed)
    assert [row["step"] for row in history(killed) if "accuracy" in row] == [15, 30, 45]
    assert (killed / "metrics.superseded.jsonl").stat().st_size > 0


def test_finished_run_that_is_started_again_stays_as_it_was(tmp_path):
    train("digits.py", tmp_path / "once", *SHORT)
    for _ in range(2):
        train("digits.py", tmp_path / "twice", *SHORT)
    assert_same_run(tmp_path / "once", tmp_path / "twice")


@pytest.mark.parametrize("entry", ["loader", "scheduler"])
def test_comparison_fails_when_an_entry_is_left_out(tmp_path, entry):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    train("digits.py", unbroken, *SHORT, without=entry)
    train("digits.py", killed, *SHORT, without=entry, kill=Kill(13))
    train("digits.py", killed, *SHORT, without=entry)
    assert weight_bytes(unbroken) != weight_bytes(killed)
    assert not same_checkpoint(unbroken, killed, "optimizer")
    assert history(unbroken) != history(killed)


def test_plain_loop_goes_on_with_another_number_of_ranks(tmp_path):
    train("digits.py", tmp_path, *SHORT, ranks=3, kill=Kill(20))
    train("digits.py", tmp_path, *SHORT, ranks=2)
    rows = history(tmp_path)
    assert [row["step"] for row in rows if "loss" in row] == list(range(6, 45, 6))
    assert rows[-1]["step"] == 45
    assert rows[-1]["accuracy"] > 0.6
