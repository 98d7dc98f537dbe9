"""The lock outlasts what the job does to its folder, and a held one is waited for."""

import fcntl
import os
import shutil
import threading

import pytest
from ckpt_support import messages, restored_count, save_counts, steps_in, until

from ranks import run_alone
from tk_ckpt import Checkpointer
from tk_ckpt._common import lock
from tk_ckpt._storage import open_store


def _is_refused(directory):
    lock.PATIENCE = 0.2
    try:
        save_counts(directory, 9)
    except RuntimeError as error:
        return "Another live job" in str(error)


def _replace_the_file(directory):
    shutil.copy(directory / ".lock", directory / "copy").replace(directory / ".lock")


@pytest.mark.parametrize("change", [lambda path: (path / ".lock").unlink(), _replace_the_file])
def test_the_lock_holds_without_its_file(tmp_path, change):
    with Checkpointer(tmp_path, {}) as checkpoints:
        checkpoints.maybe_save(1)
        change(tmp_path)
        assert run_alone(_is_refused, tmp_path)
        checkpoints.save(2)
        with (tmp_path / ".lock").open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # As a job on another node would.
    save_counts(tmp_path, 3)
    assert steps_in(tmp_path) == [2, 3]


def test_a_folder_that_the_job_has_deleted_is_made_and_locked_again(tmp_path):
    with Checkpointer(directory := tmp_path / "run", {}) as checkpoints:
        checkpoints.maybe_save(1)
        shutil.rmtree(directory)
        checkpoints.save(2)
        assert run_alone(_is_refused, directory)
    assert steps_in(directory) == [2]


def test_a_dead_nodes_lock_is_waited_for_and_no_extra_step_is_saved(tmp_path):
    (tmp_path / ".lock").write_text("process 77 on node-3\n")
    with (tmp_path / ".lock").open() as lease, messages() as logged:
        fcntl.flock(lease, fcntl.LOCK_EX)
        threading.Thread(target=lambda: (until(lambda: logged), lease.close())).start()
        with Checkpointer(tmp_path, {}, every_steps=2) as checkpoints:
            checkpoints.maybe_save(1)
            checkpoints.maybe_save(2)
    [line] = logged
    assert f"Waiting up to 120 s for the lock on {tmp_path}" in line
    assert "process 77 on node-3" in line
    assert steps_in(tmp_path) == [2]


def test_a_lock_that_stays_held_is_waited_for_once(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE", 0.2)
    with (tmp_path / ".lock").open("w") as other, messages() as logged:
        fcntl.flock(other, fcntl.LOCK_EX)
        with Checkpointer(tmp_path, {}) as checkpoints, pytest.raises(RuntimeError, match="live"):
            checkpoints.maybe_save(1)
    assert len(logged) == 1


def test_a_second_checkpointer_of_this_process_is_refused_without_a_wait(tmp_path):
    with messages() as logged, Checkpointer(tmp_path, {}) as first:
        first.maybe_save(1)
        with pytest.raises(RuntimeError, match=f"process {os.getpid()}, this one"):
            save_counts(tmp_path, 2)
        first.save(3)
    assert (logged, steps_in(tmp_path)) == ([], [3])


def test_a_rollback_between_the_restore_and_the_first_step_is_not_lost(tmp_path):
    save_counts(tmp_path, 1, 2)
    with Checkpointer(tmp_path, {"x": None}) as checkpoints:
        checkpoints.restore()
        open_store(tmp_path).supersede([2])
        with pytest.raises(RuntimeError, match="rolled back to step 1 after .* step 2"):
            checkpoints.maybe_save(3)
    assert restored_count(tmp_path) == 1
