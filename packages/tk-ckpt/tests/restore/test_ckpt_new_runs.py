"""`fork`, and the arguments of `restore` that would break a later resume."""

import contextlib
import itertools
import json
import logging
import os
import shutil
import signal

import pytest
import torch
from ckpt_support import (
    Box,
    flip,
    folder,
    messages,
    rank,
    save,
    steps_in,
)

from ranks import run_alone, run_ranks
from tk_ckpt import Checkpointer, PerRank


def _branch(directory, source, last=8):
    """Add each step's number to `kept`, which comes from the source, and to `fresh`."""
    state = {"kept": PerRank(torch.tensor(0)), "fresh": torch.tensor(0)}
    with Checkpointer(directory, state, every_steps=2, keep=1) as checkpoints:
        for step in range(checkpoints.fork(source, skip=["fresh"]) + 1, last + 1):
            state["kept"].obj += step
            state["fresh"] += step
            checkpoints.maybe_save(step)
    return state["kept"].obj.item(), state["fresh"].item()


def _trunk(directory, *steps):
    state = {"kept": PerRank(torch.tensor(100 + rank())), "fresh": torch.tensor(-1)}
    save(directory, state, *steps, metrics={"score": 1})


def _files(directory):
    return {path: path.is_dir() or path.stat().st_ctime_ns for path in directory.rglob("*")}


def _fork_and_lose_the_source(root):
    _trunk(root / "trunk", 4, 5)
    before = _files(root / "trunk")
    with messages(logging.INFO) as logged:
        assert _branch(root / "branch", root / "trunk", last=5) == (100 + rank(), 0)
    assert f"Forked from {folder(root / 'trunk', 5)} at step 5." in logged
    assert _files(root / "trunk") == before
    torch.distributed.barrier()
    if rank() == 0:
        shutil.rmtree(root / "trunk")
    with messages() as logged:
        _branch(root / "branch", root / "trunk", last=6)
        return _branch(root / "branch", root / "trunk"), logged


@pytest.mark.parametrize("size", [1, 3])
def test_a_fork_skips_only_at_its_start_and_never_needs_its_source_again(tmp_path, size):
    ends = run_ranks(_fork_and_lose_the_source, size, tmp_path)
    assert ends == [((100 + index + 21, 21), []) for index in range(size)]
    manifest = json.loads((folder(tmp_path / "branch", 8) / "manifest.json").read_bytes())
    trunk = tmp_path / "trunk"
    origin = {"path": str(folder(trunk, 5)), "source": str(trunk), "step": 5}
    assert (manifest["forked_from"], manifest["metrics"]) == (origin, {})


def _kill_a_fork_everywhere(root):
    _trunk(root / "trunk", 5)
    for number in itertools.count():
        if (pid := os.fork()) == 0:
            counter = itertools.count()

            def wrap(real, number=number, counter=counter):
                def call(*args, **options):
                    if next(counter) == number:
                        os.kill(os.getpid(), signal.SIGKILL)
                    return real(*args, **options)

                return call

            try:
                for name in ("mkdir", "pwrite", "fsync", "replace"):
                    setattr(os, name, wrap(getattr(os, name)))
                _branch(root / str(number), root / "trunk", last=5)
            finally:
                os._exit(0)
        status = os.waitpid(pid, 0)[1]
        assert _branch(root / str(number), root / "trunk") == (121, 21)
        if status == 0:
            return number


def test_a_fork_that_is_killed_at_any_file_system_step_ends_the_same(tmp_path):
    assert run_alone(_kill_a_fork_everywhere, tmp_path) >= 9


def test_a_source_is_a_checkpoint_a_folder_a_run_or_a_torch_file(tmp_path):
    _trunk(trunk := tmp_path / "run" / "checkpoints", 3, 4, 5)
    flip(folder(trunk, 5) / "manifest.json")
    torch.save({"kept": torch.tensor(100), "step": 7}, tmp_path / "last.pt")
    sources = [folder(trunk, 3), trunk, str(tmp_path / "run"), tmp_path / "last.pt"]
    ends = [_branch(tmp_path / str(n), source) for n, source in enumerate(sources)]
    assert ends == [(130, 30), (126, 26), (126, 26), (108, 8)]
    assert _branch(tmp_path / "run" / "cooldown", tmp_path / "run") == (126, 26)


def test_a_bad_source_is_an_error_and_changes_nothing(tmp_path):
    _trunk(trunk := tmp_path / "run" / "checkpoints", 4, 5)
    (tmp_path / "link").symlink_to(trunk)
    (tmp_path / "empty").mkdir()
    before, new = _files(tmp_path), tmp_path / "new"
    for directory, source, error, text in [
        (new, tmp_path / "absent", FileNotFoundError, "absent does not exist"),
        (new, tmp_path / "empty", FileNotFoundError, "holds no checkpoint"),
        (new, [trunk], TypeError, "^source="),
        (trunk, trunk, ValueError, "the source's own folder"),
        (trunk, folder(trunk, 4), ValueError, "the source's own folder"),
        (trunk, folder(trunk, 2), ValueError, "the source's own folder"),
        (trunk, tmp_path / "run", ValueError, "the source's own folder"),
        (tmp_path / "link", trunk, ValueError, "the source's own folder"),
        (folder(trunk, 4) / "inside", trunk, ValueError, "the source's own folder"),
    ]:
        with pytest.raises(error, match=text):
            _branch(directory, source)
    assert _files(tmp_path) == before


def test_a_fork_into_the_folder_of_another_run_is_refused_unless_the_source_has_moved(tmp_path):
    _trunk(tmp_path / "a", 4, 5)
    _trunk(tmp_path / "b", 3, 5)
    _branch(tmp_path / "branch", folder(tmp_path / "a", 4))
    before = _files(tmp_path)
    for directory, source, text in [
        ("b", tmp_path / "a", "which was not forked"),
        ("branch", tmp_path / "b", "which was forked from"),
        ("branch", folder(tmp_path / "a", 5), "which was forked from"),
    ]:
        with pytest.raises(ValueError, match=f"{text}.*a new folder"):
            _branch(tmp_path / directory, source, last=10)
    assert _files(tmp_path) == before
    with messages() as logged:
        _branch(tmp_path / "branch", shutil.copytree(tmp_path / "a", tmp_path / "copy"))
        _branch(tmp_path / "branch", folder((tmp_path / "a").rename(tmp_path / "moved"), 4))
    assert not logged


def _told(directory, trains, schedule=None, **arguments):
    state = {"x": None, "head": Box(0)}
    checkpoints = Checkpointer(directory, state, every_steps=schedule)
    # It leaves by an exception, so that no last step is saved.
    with messages() as logged, contextlib.suppress(InterruptedError), checkpoints:
        step = checkpoints.restore(**arguments)
        for offset in (1, 2) if trains else ():
            checkpoints.maybe_save(step + offset)
        raise InterruptedError
    return logged


def test_skip_in_a_script_that_trains_points_to_fork(tmp_path):
    save(tmp_path / "old", {"x": 1, "head": Box(1), "gone": 2})
    assert _told(tmp_path / "old", False, skip=["head", "gone"]) == []
    assert _told(tmp_path / "old", True, skip=["gone"]) == []
    for directory, trains in [("new", True), ("old", True), ("old", False)]:
        [line] = _told(
            tmp_path / directory, trains, fallback=tmp_path / "old", skip=["head", "gone"]
        )
        assert "use fork(source, skip=['head'])" in line


def test_a_fallback_that_does_not_exist_is_told_only_while_it_matters(tmp_path):
    [line] = _told(tmp_path / "new", False, fallback=[tmp_path / "tpyo"])
    assert "tpyo does not exist, so this run starts from scratch" in line
    save(tmp_path / "new", {"x": 1, "head": Box(1)})
    assert _told(tmp_path / "new", True, fallback=[tmp_path / "tpyo"]) == []


def test_training_on_from_an_earlier_step_points_to_rollback(tmp_path):
    save(tmp_path, {"x": 1, "head": Box(1)}, 10, 20)
    assert _told(tmp_path, False, step=10) == _told(tmp_path, True, step=20) == []
    for trains, schedule in [(True, None), (False, 100)]:
        [line] = _told(tmp_path, trains, schedule, step=10)
        assert f"`tk-ckpt rollback {tmp_path} 10`" in line
    assert steps_in(tmp_path) == [10, 20]


class _Observer(Box):
    def __init__(self, logs_after=None):
        super().__init__()
        self.events, self._logs_after = [], logs_after

    def _on_checkpoint(self, name, event, step):
        self.events.append((name, event, step))
        return step == self._logs_after


def test_an_observer_hears_of_each_restore_step_and_save(tmp_path):
    save(tmp_path / "old", {"logs": [PerRank(Box())]}, 4)
    observer = _Observer()
    for _ in range(2):
        with Checkpointer(tmp_path / "new", {"logs": [PerRank(observer)]}) as checkpoints:
            checkpoints.maybe_save(checkpoints.fork(tmp_path / "old") + 1)
    expected = [("fork", 4), ("save", 4), ("step", 5), ("finish", 5)]
    expected += [("resume", 5), ("step", 6), ("finish", 6)]
    assert observer.events == [("logs/0", *event) for event in expected]


def _stop_with_a_row_to_log(directory):
    state, reached = {"run": _Observer(4 if rank() == 1 else None)}, []
    with pytest.raises(SystemExit, match="143"), Checkpointer(directory, state) as checkpoints:  # noqa: PT012
        for step in range(1, 9):
            if step == 3 and rank() == 2:
                signal.raise_signal(signal.SIGTERM)
            checkpoints.maybe_save(step)
            reached.append(step)
    return reached


def test_a_stop_waits_on_all_ranks_for_the_row_that_one_logs_after_the_save(tmp_path):
    assert run_ranks(_stop_with_a_row_to_log, 3, tmp_path) == [[1, 2, 3, 4]] * 3
    assert steps_in(tmp_path) == [4]
