"""The best several stay, and a damaged checkpoint never costs a sound one its place."""

import errno
import json
import os
import random
import re
import shutil
from unittest import mock

import pytest
import torch
from ckpt_support import data_files, flip, folder, messages, save, save_counts, steps_in
from cli_support import run

from tk_ckpt import Checkpointer
from tk_ckpt._common import files
from tk_ckpt._format.manifest import seal
from tk_ckpt._save import retention

HARMS = {
    "lost": lambda path: data_files(path)[0].unlink(),
    "cut": lambda path: os.truncate(data_files(path)[0], 70),
    "flipped": lambda path: flip(data_files(path)[0]),
    "manifest": lambda path: flip(path / "manifest.json", 100),
}


def _checkpointer(directory, **options):
    options = {"keep": 1, "best": ("accuracy", "max"), **options}
    return Checkpointer(directory, {"x": torch.ones(50)}, **options)


@pytest.mark.parametrize("seed", range(4))
def test_the_best_k_and_the_newest_stay_through_restarts(tmp_path, seed):
    draw, scores = random.Random(seed), {}
    count, keep, mode = draw.randint(2, 3), draw.randint(1, 2), ["min", "max"][seed % 2]
    for start in (1, 5, 9):
        with _checkpointer(tmp_path, keep=keep, best=("score", mode, count)) as checkpoints:
            for step in range(start, start + 4):
                if draw.random() < 0.8:
                    scores[step] = draw.randint(0, 5)
                checkpoints.save(step, {"score": scores[step]} if step in scores else None)
            ranked = sorted(scores, key=scores.get, reverse=mode == "max")  # Stable for ties.
            assert checkpoints.best_path == folder(tmp_path, ranked[0])
        assert set(steps_in(tmp_path)) == {*ranked[:count], *range(step - keep + 1, step + 1)}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_the_runner_up_takes_the_place_of_a_damaged_best(
    tmp_path, monkeypatch, harm, restart, large
):
    if large:
        monkeypatch.setattr(retention, "_CHEAP_TO_READ", 0)
    with messages() as logged, _checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"accuracy": 0.90})
        checkpoints.save(2, {"accuracy": 0.5})
        checkpoints.wait()
        if restart:
            checkpoints.__exit__(None)
            checkpoints = _checkpointer(tmp_path)
        HARMS[harm](folder(tmp_path, 1))
        with checkpoints:
            for step, accuracy in [(3, 0.89), (4, 0.7), (5, 0.6)]:
                checkpoints.save(step, {"accuracy": accuracy})
            assert checkpoints.best_path == folder(tmp_path, 3)
    assert steps_in(tmp_path) == [1, 3, 5]
    [line] = logged
    assert f"{folder(tmp_path, 1)} is damaged" in line


def test_a_best_that_is_damaged_after_the_last_save_is_not_best_path(tmp_path):
    with _checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"accuracy": 0.9})
        checkpoints.save(2, {"accuracy": 0.8})
        assert checkpoints.best_path == folder(tmp_path, 1)
        HARMS["lost"](folder(tmp_path, 1))
        assert checkpoints.best_path == folder(tmp_path, 2)
        shutil.rmtree(folder(tmp_path, 2))
        assert checkpoints.best_path is None


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_checkpoint_does_not_count_towards_keep(tmp_path, harm):
    with _checkpointer(tmp_path, keep=2, best=None) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
        checkpoints.wait()
        HARMS[harm](folder(tmp_path, 2))
        checkpoints.save(3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_the_last_sound_checkpoint_stays_if_the_new_one_loses_a_file_at_once(tmp_path, monkeypatch):
    save_counts(tmp_path, 1)
    real = os.replace
    monkeypatch.setattr(
        os, "replace", lambda a, b: (real(a, b), data_files(b) and HARMS["lost"](b))
    )
    with messages() as logged:
        save_counts(tmp_path, 2, keep=1)
    assert steps_in(tmp_path) == [1, 2]
    assert "000002 is damaged" in logged[0]


def test_a_best_that_cannot_be_read_for_now_is_neither_damaged_nor_replaced(tmp_path, monkeypatch):
    def unreadable(*args):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files, "PAUSES", ())
    with messages() as logged, _checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"accuracy": 0.9})
        checkpoints.save(2, {"accuracy": 0.8})
        checkpoints.wait()
        with monkeypatch.context() as patch:
            patch.setattr(os, "preadv", unreadable)
            checkpoints.save(3)
            checkpoints.wait()
        assert steps_in(tmp_path) == [1, 2, 3]
        assert checkpoints.best_path == folder(tmp_path, 1)
    assert not any("damaged" in line for line in logged)


def test_a_large_best_that_this_job_wrote_is_not_read_back(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_CHEAP_TO_READ", 0)
    monkeypatch.delattr(os, "preadv")
    with _checkpointer(tmp_path) as checkpoints:
        for step, accuracy in enumerate([0.9, 0.8, 0.7], 1):
            checkpoints.save(step, {"accuracy": accuracy})
    assert steps_in(tmp_path) == [1, 3]


def test_a_save_that_keeps_all_opens_no_older_checkpoint(tmp_path):
    with Checkpointer(tmp_path, {}, keep=None) as checkpoints:
        for step in range(1, 4):
            checkpoints.save(step)
        checkpoints.wait()
        with mock.patch("os.open", side_effect=os.open) as opening:
            checkpoints.save(4)
            checkpoints.wait()
    opened = " ".join(str(call.args[0]) for call in opening.call_args_list)
    assert set(re.findall(r"step-\d+", opened)) == {"step-000000004"}


def _run_with_rules(directory, best=2):
    with _checkpointer(directory, keep=3, keep_every=4) as checkpoints:
        for step in range(1, 13):
            checkpoints.save(step, {"accuracy": -abs(step - best)})


def test_a_checkpointer_that_names_no_rule_deletes_nothing_that_was_kept_for_one(tmp_path):
    _run_with_rules(tmp_path)
    assert steps_in(tmp_path) == [2, 4, 8, 10, 11, 12]
    save(tmp_path, {}, 13)
    assert steps_in(tmp_path) == [2, 4, 8, 11, 12, 13]
    save(tmp_path, {}, 16, 17, keep=1, metrics={"accuracy": 5})
    assert steps_in(tmp_path) == [2, 4, 8, 12, 17]
    assert (
        "keep_every: steps 4, 8, 12\nkept for best accuracy: step 2\n" in run("show", tmp_path)[1]
    )
    save(tmp_path, {}, 18, keep=1, keep_every=8)  # A rule that it does name is its own to apply.
    assert steps_in(tmp_path) == [2, 8, 18]
    save(tmp_path, {}, 19, keep=1, best=("accuracy", "max"), metrics={"accuracy": 1})
    assert steps_in(tmp_path) == [8, 19]


@pytest.mark.parametrize(
    ("best", "options", "staying"),
    [
        (2, {}, {2, 4, 8, 12}),  # Step 12 is the best if lower is better.
        (11, {}, {4, 8, 11}),
        (2, {"keep_every": 8, "best": ("accuracy", "max")}, {2, 8}),
    ],
)
def test_nor_what_a_release_that_recorded_no_reasons_may_have_kept(
    tmp_path, best, options, staying
):
    _run_with_rules(tmp_path, best)
    for path in tmp_path.glob("step-*/manifest.json"):
        fields = json.loads(path.read_bytes())
        del fields["checksum"], fields["head_checksum"], fields["kept"]
        path.write_bytes(seal(fields))
    save(tmp_path, {}, 13, 14, **options)
    save(tmp_path, {}, 15, **options)
    assert set(steps_in(tmp_path)) == staying | {13, 14, 15}


def test_metrics_without_that_of_best_are_refused_unless_it_has_come_before(tmp_path):
    with _checkpointer(tmp_path) as checkpoints:
        with pytest.raises(ValueError, match="best goes by 'accuracy'.* are 'val/accuracy'"):
            checkpoints.save(1, {"val/accuracy": 0.5})
        checkpoints.save(1, {"accuracy": 0.5})
    with _checkpointer(tmp_path) as checkpoints:
        checkpoints.save(2, {"loss": 0.1})
    assert steps_in(tmp_path) == [1, 2]
