"""Rows that travel in the state, and secrets that stay out of the folder."""

import json
import random
import shutil
import sys
import zlib

import pytest
from log_support import attempt, history, steps, superseded_steps, warned

from tk_log import Run, read_metrics
from tk_log._run import carried


def _carrying(folder, logged, state=None):
    return attempt(folder, logged, state, carry_rows=True)


@pytest.mark.parametrize("seed", range(6))
def test_rows_are_there_once_whichever_disk_each_attempt_gets(tmp_path, monkeypatch, caplog, seed):
    monkeypatch.setattr(carried, "_CHUNK_BYTES", 100)
    unbroken = _carrying(tmp_path / "unbroken", range(1, 61))
    rng, state, step = random.Random(seed), None, 0
    for _ in range(12):
        folder = tmp_path / rng.choice("abc")  # A stale disk, or an empty one.
        if rng.random() < 0.4:
            shutil.rmtree(folder, ignore_errors=True)
        states = _carrying(folder, range(step + 1, step + 6), state)
        assert history(folder) == history(tmp_path / "unbroken")[: step + 5]
        step = rng.choice(list(states))
        state = states[step]
        assert state == unbroken[step]
    assert not warned(caplog)


def test_rows_on_the_disk_keep_their_times_and_another_history_moves_aside(tmp_path):
    values = {"text": 'é "time": 1, \u2028', "nan": float("inf"), "list": [1, 2]}
    with Run(tmp_path / "a", carry_rows=True) as run:
        run.log(1, values)
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        run.log(2, {})
        state = run.state_dict()
    with Run(tmp_path / "b") as run:
        run.log(2, {"other": 1})
    _carrying(tmp_path / "b", [], state)  # It logs nothing, as a finished run does.
    first, second = read_metrics(tmp_path / "b")
    assert history(tmp_path / "b") == [{"step": 1, **values}, {"step": 2}]
    assert read_metrics(tmp_path / "a")[0]["time"] == first["time"] < second["time"]
    assert superseded_steps(tmp_path / "b") == [2]


def test_a_run_may_begin_to_carry_rows_late_and_a_fork_carries_only_its_own(tmp_path, caplog):
    state = attempt(tmp_path / "a", [1, 2])[2]
    state = _carrying(tmp_path / "a", [3], state)[3]
    _carrying(tmp_path / "empty", [4], state)
    assert steps(tmp_path / "empty") == [1, 2, 3, 4]
    with Run(tmp_path / "fork", carry_rows=True) as run:
        run.load_state_dict(state)
        run._on_checkpoint("run", "fork", 3)
        run.log(4, {})
        state = run.state_dict()
    state = _carrying(tmp_path / "second", [5], state)[5]
    _carrying(tmp_path / "third", [6], state)
    assert (steps(tmp_path / "third"), warned(caplog)) == ([4, 5, 6], [])


@pytest.mark.parametrize(("next_step", "warnings"), [(5, 1), (4, 0)])
def test_a_row_that_went_with_the_disk_is_named(tmp_path, caplog, next_step, warnings):
    state = _carrying(tmp_path / "a", [1, 2, 3])[3]  # Step 4 is saved before its row is logged.
    with Run(tmp_path / "b", carry_rows=True) as run:
        run.load_state_dict(state)
        run._on_checkpoint("run", "resume", 4)
        assert steps(tmp_path / "b") == [1, 2, 3]
        for step in range(next_step, 8):
            run.log(step, {"loss": 1})
    assert ["row of step 4 with 'loss'" in text for text in warned(caplog)] == [True] * warnings


def test_a_save_does_no_work_for_old_rows(tmp_path, monkeypatch):
    with Run(tmp_path, carry_rows=True) as run:
        for step in range(20_000):
            run.log(step, {"loss": 1 / (step + 1)})
        monkeypatch.delattr(zlib, "compress")
        first, second = run.state_dict()["carried"], run.state_dict()["carried"]
    assert [a is b for a, b in zip(first["chunks"], second["chunks"], strict=True)] == [True] * 3
    assert len(first["rest"]) < 2**18


def test_no_secret_of_a_store_is_written_down(tmp_path, monkeypatch):
    url = "s3://key:hush/hush+@bucket/run"
    monkeypatch.setattr(sys, "argv", ["train.py", f"--out={url}"])
    plain = ["s3://bucket/a@b", "http://host:9000/a@b", "a:b@c"]
    config = {"out": url, "data": "https://host/a?X-Amz-Signature=hush&x=1", "plain": plain}
    Run(tmp_path, config | {"s3": {"aws_secret_access_key": "hush"}}).close()
    assert not [path for path in tmp_path.iterdir() if b"hush" in path.read_bytes()]
    assert json.loads((tmp_path / "config.json").read_text()) == {
        "out": "s3://***@bucket/run",
        "data": "https://host/a?X-Amz-Signature=***&x=1",
        "plain": plain,
        "s3": {"aws_secret_access_key": "***"},
    }
