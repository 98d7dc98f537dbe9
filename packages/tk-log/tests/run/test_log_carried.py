"""Rows that travel in the state."""

import random
import shutil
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


@pytest.mark.parametrize(
    ("place", "option", "carries"),
    [
        ("run/checkpoints", None, False),
        ("run", None, False),
        ("run-checkpoints", None, True),
        ("run/link", None, True),
        ("s3://bucket/run", None, True),
        ("s3://bucket/run", False, False),
    ],
)
def test_rows_are_carried_if_the_checkpoints_lie_elsewhere(tmp_path, place, option, carries):
    with Run(tmp_path / "run", carry_rows=option) as run:
        (run.dir / "link").symlink_to(tmp_path)
        run.log(1, {})  # Before the Checkpointer has said anything.
        run._saved_to(place if "://" in place else tmp_path / place)
        run.log(2, {})
        state = run.state_dict()
    attempt(tmp_path / "empty", [3], state)
    assert steps(tmp_path / "empty") == ([1, 2, 3] if carries else [3])


def test_a_save_does_no_work_for_old_rows(tmp_path, monkeypatch):
    with Run(tmp_path, carry_rows=True) as run:
        for step in range(20_000):
            run.log(step, {"loss": 1 / (step + 1)})
        monkeypatch.delattr(zlib, "compress")
        first, second = run.state_dict()["carried"], run.state_dict()["carried"]
    assert [a is b for a, b in zip(first["chunks"], second["chunks"], strict=True)] == [True] * 3
    assert len(first["rest"]) < 2**18
