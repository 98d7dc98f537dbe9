"""tk-ckpt rollback. tests/integration/test_run_life.py tries it on a training run."""

import itertools
import shutil

import pytest
from ckpt_support import data_files, flip, folder, restored_count, save, save_counts, steps_in
from cli_support import files_in, killed_at, run

from ranks import run_alone
from tk_ckpt import Checkpointer


def checkpoint_files(directory):
    """Return the checkpoints' files, wherever they lie."""
    paths = directory.glob("**/step-*/*")
    return sorted((path.parent.name, path.name, path.read_bytes()) for path in paths)


@pytest.mark.parametrize("step", ["2", "step-000000002"])
def test_later_checkpoints_move_aside_and_the_next_start_goes_on_from_the_step(step, tmp_path):
    directory = tmp_path / "checkpoints"
    save_counts(directory, 1, 2, 3, 4, keep=None)
    before = checkpoint_files(directory)
    status, text = run("rollback", tmp_path, step)
    assert (status, "(3, 4)" in text, "superseded-1" in text) == (0, True, True)
    assert restored_count(directory) == 2
    assert restored_count(directory / "superseded-1") == 4
    assert checkpoint_files(directory) == before

    after = files_in(directory)
    assert run("rollback", directory, step)[0] == 0
    assert files_in(directory) == after

    save_counts(directory, 3, keep=None)
    assert run("rollback", directory, 1)[0] == 0
    assert steps_in(directory / "superseded-2") == [2, 3]


def test_the_best_is_then_the_best_of_those_that_remain(tmp_path):
    for step, accuracy in [(1, 0.7), (2, 0.6), (3, 0.9)]:
        save(tmp_path, {}, step, metrics={"accuracy": accuracy})
    run("rollback", tmp_path, 2)
    with Checkpointer(tmp_path, {}, keep=1, best=("accuracy", "max")) as checkpoints:
        checkpoints.restore()
        assert checkpoints.best_path == folder(tmp_path, 1)
        checkpoints.save(3, {"accuracy": 0.8})
        assert checkpoints.best_path == folder(tmp_path, 3)


def test_it_refuses_while_a_job_holds_the_folder(tmp_path):
    with Checkpointer(tmp_path, {}) as checkpoints:
        checkpoints.save(1)
        checkpoints.save(2)
        checkpoints.wait()
        status, text = run_alone(run, "rollback", tmp_path, 1)
        assert (status, "Another live job (process" in text) == (2, True)
        checkpoints.save(3)
    assert steps_in(tmp_path) == [1, 2, 3]


def test_bad_input_is_named_and_changes_nothing(tmp_path):
    directory = tmp_path / "run"
    save_counts(directory, 10, 20, 30)
    flip(data_files(folder(directory, 10))[0])
    (tmp_path / "empty").mkdir()
    before = files_in(tmp_path)
    for arguments, expected, message in [
        (
            [directory, 15],
            2,
            "no step 15, so nothing was moved. The nearest that it has are 10, 20",
        ),
        ([directory, -1], 2, "'-1' is not a step"),
        ([directory, "best"], 2, "'best' is not a step"),
        ([directory, 10], 1, "checksum"),
        ([folder(directory, 20), 20], 2, "is one checkpoint"),
        ([tmp_path / "absent", 1], 2, "does not exist"),
        ([tmp_path / "empty", 1], 2, "holds no checkpoint"),
    ]:
        status, text = run("rollback", *arguments)
        assert (status, message in text) == (expected, True), text
        assert files_in(tmp_path) == before


def _kill_everywhere(root):
    save_counts(root / "original", 1, 2, 3, 4, 5, keep=None)
    seen = set()
    for count in itertools.count():
        directory = shutil.copytree(root / "original", root / str(count))
        killed = killed_at(count, "rollback", directory, 2)
        seen.add(tuple(steps_in(directory)))
        assert restored_count(directory) in (2, 5)
        assert run("rollback", directory, 2)[0] == 0
        assert steps_in(directory) == [1, 2]
        assert checkpoint_files(directory) == checkpoint_files(root / "original")
        if not killed:
            return seen


def test_a_kill_at_any_instant_loses_nothing_and_the_same_command_finishes(tmp_path):
    assert {(1, 2, 3, 4, 5), (1, 2, 4, 5), (1, 2, 5), (1, 2)} <= run_alone(
        _kill_everywhere, tmp_path
    )
