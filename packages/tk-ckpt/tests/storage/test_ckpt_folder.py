"""When saves happen, which checkpoints stay, and going back."""

import logging
import os
import time

import numpy as np
import pytest
import torch
from ckpt_support import (
    flip,
    folder,
    loaded,
    restore,
    restored_count,
    save,
    save_counts,
    steps_in,
)

from tk_ckpt import Checkpointer, PerRank


def test_restoring_nothing_returns_0_and_makes_no_folder(tmp_path):
    assert restored_count(tmp_path / "new") == 0
    assert not (tmp_path / "new").exists()


def test_the_newest_stay_by_step_and_not_by_time_or_spelling(tmp_path):
    for step in (8, 9, 10, 999_999_999, 1_000_000_000):
        save_counts(tmp_path, step, keep=2)
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        if step == 10:
            assert steps_in(tmp_path) == [9, 10]
    assert steps_in(tmp_path) == [999_999_999, 1_000_000_000]
    assert restored_count(tmp_path) == 1_000_000_000


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [12]),
        ({"every_steps": 2}, [8, 10, 12]),
        ({"every_steps": 3, "keep": None}, [3, 6, 9, 12]),
        ({"every_steps": 3, "keep_every": 5, "keep": 1}, [5, 10, 12]),
        ({"every_steps": np.int64(1), "keep_every": 4, "keep": 2}, [4, 8, 11, 12]),
    ],
)
def test_maybe_save_saves_when_due_and_multiples_of_keep_every_stay(tmp_path, options, steps):
    with Checkpointer(tmp_path, {}, **options) as checkpoints:
        for step in range(1, 13):
            checkpoints.maybe_save(step)
    assert steps_in(tmp_path) == steps


def test_every_seconds_counts_from_the_last_save(tmp_path, monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with Checkpointer(tmp_path, {}, every_seconds=3, keep=None) as checkpoints:
        for now in range(1, 12):
            (checkpoints.save if now == 4 else checkpoints.maybe_save)(now)
    assert steps_in(tmp_path) == [3, 4, 7, 10, 11]  # The last is saved as the block ends.


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 3)])
def test_the_best_stays_through_restarts_and_nan_never_wins(tmp_path, mode, best):
    options = {"keep": 1, "best": ("score", mode)}
    nan = float("nan")
    for step, score in enumerate([nan, torch.tensor(0.75), np.float32(0.25), 0.75, nan, None], 1):
        with Checkpointer(tmp_path, {}, **options) as checkpoints:
            checkpoints.save(step, None if score is None else {"score": score})
            assert (checkpoints.best_path is None) == (step == 1)
    assert steps_in(tmp_path) == [best, 6]
    assert Checkpointer(tmp_path, {}, **options).best_path == folder(tmp_path, best)


def test_saving_a_step_again_replaces_it_and_keeps_its_metrics_if_given_none(tmp_path):
    def resume_and_save(value, step, metrics=None):
        with Checkpointer(tmp_path, state := {"x": ""}, keep=1, best=("score", "max")) as saver:
            saver.restore()
            state["x"] = value
            saver.save(step, metrics)

    resume_and_save("first", 1, {"score": 9})
    resume_and_save("second", 1)
    assert len(list(folder(tmp_path, 1).iterdir())) == 2
    resume_and_save("third", 2, {"score": 5})
    assert loaded(tmp_path, "x", 1) == "second"
    resume_and_save("fourth", 2, {"score": 10})
    assert steps_in(tmp_path) == [2]


def test_a_misspelt_or_unusable_metric_is_refused(tmp_path):
    with pytest.raises(ValueError, match="best goes by 'acc'.*accuracy"):
        save(tmp_path, {}, metrics={"accuracy": 1}, best=("acc", "max"))
    with pytest.raises(TypeError, match="'acc' must be one number"):
        save(tmp_path, {}, metrics={"acc": torch.ones(2)})


def test_only_our_checkpoints_are_deleted(tmp_path):
    foreign = ["step-000000001/notes.txt", "step-2/a", "step-000000003.bak/a", "a.pt", ".writing-x"]
    for name in foreign:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    save_counts(tmp_path, 4, 5, 6, keep=1)
    assert all((tmp_path / name).exists() for name in foreign)
    assert [folder(tmp_path, step).exists() for step in (4, 5, 6)] == [False, False, True]


def test_saving_below_the_newest_is_refused_unless_an_earlier_point_was_restored(tmp_path):
    save_counts(tmp_path, 10, 20, 30)
    state = {"x": None}
    with Checkpointer(tmp_path, state) as checkpoints:
        with pytest.raises(ValueError, match="step 15.*already has step 30"):
            checkpoints.save(15)
        assert checkpoints.restore() == 30
        with pytest.raises(ValueError, match="already has step 30"):
            checkpoints.save(15)
        assert checkpoints.restore(10) == 10
        assert steps_in(tmp_path) == [10, 20, 30]
        state["x"].fill_(25)
        checkpoints.save(25)
        with pytest.raises(ValueError, match="already has step 25"):
            checkpoints.save(15)
    assert steps_in(tmp_path) == [10, 25]
    assert restored_count(tmp_path) == 25
    assert steps_in(tmp_path / "superseded-1") == [20, 30]
    assert restored_count(tmp_path / "superseded-1") == 30


def test_a_job_that_restored_the_newest_cannot_move_aside_what_came_later(tmp_path):
    save_counts(tmp_path, 1)
    with Checkpointer(tmp_path, {"x": None}) as late:
        late.restore()
        save_counts(tmp_path, 9)
        with pytest.raises(ValueError, match="already has step 9"):
            late.save(2)


def test_a_damaged_checkpoint_that_was_passed_over_is_moved_aside(tmp_path):
    save_counts(tmp_path, 1, 5)
    flip(folder(tmp_path, 5) / "manifest.json")
    with Checkpointer(tmp_path, {"x": None}) as checkpoints:
        checkpoints.save(checkpoints.restore() + 1)
    assert (steps_in(tmp_path), steps_in(tmp_path / "superseded-1")) == ([1, 2], [5])


def test_a_step_that_is_not_there_is_an_error_that_lists_those_that_are(tmp_path):
    with pytest.raises(FileNotFoundError, match="no step 3"):
        restored_count(tmp_path, 3)
    save_counts(tmp_path, 1, 2)
    with pytest.raises(FileNotFoundError, match="no step 3. It has 2, 1"):
        restored_count(tmp_path, 3)


def test_a_finished_run_that_starts_again_ends_with_the_same_checkpoint(tmp_path):
    for _ in range(2):
        state = {"x": torch.zeros(100, dtype=torch.int64)}
        with Checkpointer(tmp_path, state, every_steps=2) as checkpoints:
            step = checkpoints.restore()
            while step < 4:
                state["x"] += 1
                step += 1
                checkpoints.maybe_save(step)
            checkpoints.save(step)
        assert (steps_in(tmp_path), restored_count(tmp_path)) == ([2, 4], 4)


def test_another_thread_count_is_mentioned_as_it_may_change_bits(tmp_path, caplog, monkeypatch):
    save_counts(tmp_path, 1)
    with caplog.at_level(logging.WARNING):
        restored_count(tmp_path)
        assert not caplog.records
        monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
        restored_count(tmp_path)
    assert "threads was" in caplog.text


def test_a_relative_folder_stays_put_when_the_working_folder_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Checkpointer("a/b", {}) as checkpoints:
        monkeypatch.chdir(tmp_path.parent)
        checkpoints.save(1)
    assert restore(folder(tmp_path / "a/b", 1), {}) == 1


@pytest.mark.parametrize(
    "options",
    [
        *({"keep": 0}, {"keep": True}, {"every_steps": 1.5}, {"keep_every": -1}),
        *({"every_seconds": "60"}, {"every_seconds": float("nan")}),
        *({"best": "accuracy"}, {"best": ("accuracy", "highest")}),
        *({"best": ("accuracy", "max", 0)}, {"best": ("accuracy", "max", 1.5)}),
        *({"timeout": 0}, {"timeout": "60"}),
    ],
    ids=str,
)
def test_a_bad_option_is_named(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}="):
        Checkpointer(tmp_path, {}, **options)


def test_a_bad_state_or_step_is_named(tmp_path):
    with pytest.raises(TypeError, match=r"dict\(model=model\)"):
        Checkpointer(tmp_path, torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="reshard="):
        PerRank(1, reshard="sum")
    with Checkpointer(tmp_path, {}) as checkpoints:
        for call in (checkpoints.save, checkpoints.maybe_save, checkpoints.restore):
            for step in (-1, 1.0, "1"):
                with pytest.raises((TypeError, ValueError), match="^step="):
                    call(step)
