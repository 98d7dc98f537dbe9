"""Other jobs, readers and forked children beside a writer."""

import multiprocessing
import os
import shutil
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from ckpt_support import loaded, restored_count, save_counts, steps_in

from ranks import run_alone, run_ranks
from tk_ckpt import Checkpointer
from tk_ckpt._cli import main

FORK = multiprocessing.get_context("fork")


@mock.patch("tk_ckpt._common.lock.PATIENCE", 0.2)
def _second_job(directory):
    assert restored_count(directory) == 1
    with pytest.raises(RuntimeError, match=r"Another live job \(process \d+"):
        save_counts(directory, 2)

    def loop():
        with Checkpointer(directory, {}, every_seconds=600) as checkpoints:
            checkpoints.maybe_save(2)
            checkpoints.maybe_save(3)

    with pytest.raises(RuntimeError, match="Another live job"):
        loop()


def test_a_second_job_may_read_but_not_write_until_the_first_has_left(tmp_path):
    directory = tmp_path / "run"
    with Checkpointer(directory, {"x": torch.full((100,), 1)}) as first:
        first.save(1)
        first.wait()
        _second_job(directory)
        shutil.copytree(directory, tmp_path / "copy")  # This would drop a `lockf` lock.
        run_ranks(_second_job, 3, directory)
    save_counts(directory, 2)
    assert steps_in(directory) == [1, 2]


def _killed_with_a_child(directory):
    hold, release = os.pipe()
    if (job := os.fork()) == 0:
        checkpoints = Checkpointer(directory, {"x": torch.full((100,), 1)})
        checkpoints.save(1)
        checkpoints.wait()
        if os.fork() == 0:  # A loader worker, which outlives the job.
            os.kill(os.getppid(), signal.SIGKILL)
            os.close(release)
            os.read(hold, 1)
        else:
            time.sleep(100)
        os._exit(0)
    assert os.waitpid(job, 0)[1] == signal.SIGKILL
    save_counts(directory, 2)


def test_the_lock_ends_with_a_killed_job_although_its_children_live(tmp_path):
    run_alone(_killed_with_a_child, tmp_path)
    assert steps_in(tmp_path) == [1, 2]


def test_a_read_only_folder_is_restored_from_and_not_touched(tmp_path):
    save_counts(tmp_path, 1)
    (tmp_path / ".lock").unlink()
    paths = [tmp_path, *tmp_path.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    before = [path.stat().st_ctime_ns for path in paths]
    assert restored_count(tmp_path) == 1
    assert [path.stat().st_ctime_ns for path in paths] == before
    for path in paths:
        path.chmod(0o755)


def _read_beside_a_writer(directory):
    save_counts(directory, 1)
    steps = [step for step in range(2, 100) for _ in range(2)]
    writer = FORK.Process(target=save_counts, args=(directory, *steps), kwargs={"keep": 1})
    writer.start()
    seen = []
    while writer.is_alive():
        seen.append(restored_count(directory))
        assert main(["verify", str(directory)]) == 0
    assert writer.exitcode == 0
    return seen


def test_a_reader_during_pruning_and_saving_again_always_gets_a_whole_checkpoint(tmp_path):
    seen = run_alone(_read_beside_a_writer, tmp_path)
    assert seen == sorted(seen)
    assert seen[0] >= 1
    assert len(set(seen)) > 1


def _fork_during_a_write(directory):
    real, forked = os.pwrite, threading.Event()
    os.pwrite = lambda fd, data, at: (len(data) < 1e6 or forked.wait(60)) and real(fd, data, at)
    values = torch.arange(6_000_000, dtype=torch.int32)
    with Checkpointer(directory, {"x": values}) as checkpoints:
        checkpoints.save(1)
        ready = FORK.Event()
        child = FORK.Process(target=lambda: (ready.set(), time.sleep(100)))
        child.start()
        assert ready.wait(60)
        forked.set()
        os.kill(child.pid, signal.SIGUSR1)
        checkpoints.save(2)
        checkpoints.wait()
        child.terminate()
        child.join(60)
    assert all(torch.equal(loaded(directory, "x", step), values) for step in (1, 2))
    return child.exitcode


def test_a_child_forked_during_a_write_outlives_sigusr1_and_can_be_terminated(tmp_path):
    assert run_alone(_fork_during_a_write, tmp_path) == -signal.SIGTERM
