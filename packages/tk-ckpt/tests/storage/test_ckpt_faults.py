"""Kills, full disks and failed flushes: the last durable checkpoint survives whole."""

import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ckpt_support import (
    folder,
    leftovers,
    loaded,
    rank,
    restore,
    restored_count,
    save,
    save_counts,
    steps_in,
)

from ranks import outcomes, run_alone, run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._cli import main
from tk_ckpt._common import files

CALLS = ("mkdir", "open", "pwrite", "fsync", "replace", "rename", "unlink", "rmdir")
RAISED, UNSTRUCK = 3, 4  # Exit codes.


def _strike_at(number, strike):
    """Call `strike` in place of the process's file-system step of that number."""
    counter = itertools.count()

    def wrap(real):
        return lambda *args, **options: (
            strike() if next(counter) == number else real(*args, **options)
        )

    for name in CALLS:
        setattr(os, name, wrap(getattr(os, name)))
    return counter


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


def _fail():
    raise OSError(errno.ENOSPC, "No space left on device")


def _hiccup():
    raise OSError(errno.ESTALE, "Stale file handle")


def _exit_code(function):
    try:
        return function()
    except OSError:
        return RAISED


def _in_child(function):
    """Return the exit code of a forked process. Forking here saves a round of the fork server."""
    if (pid := os.fork()) == 0:
        try:
            os._exit(_exit_code(function))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


# From the checkpoints 10, 20 and 30: the step restored, the step saved, and what may be found.
SCENES = {
    "save and prune": (30, 40, {(30, "old"), (40, "new")}),
    "save again": (30, 30, {(30, "old"), (30, "new")}),
    "move aside": (10, 20, {(30, "old"), (10, "old"), (20, "new")}),
}


def _strike_everywhere(root, scene, strike):
    files.PAUSES = (0,)
    start, step, allowed = SCENES[scene]
    save(root / "first", {"tag": "old", "x": torch.zeros(9)}, 10, 20, 30)
    found = set()
    for number in itertools.count():
        directory = shutil.copytree(root / "first", root / str(number))

        def job(directory=directory, number=number):
            with Checkpointer(directory, {"tag": "new", "x": None}, keep=2) as checkpoints:
                checkpoints.restore(start, skip=["tag"])
                counter = _strike_at(number, strike)
                checkpoints.save(step)
            return UNSTRUCK if next(counter) <= number else 0

        # Only a kill needs a process of its own.
        with mock.patch.multiple(os, **{name: getattr(os, name) for name in CALLS}):
            code = _in_child(job) if strike is _die else _exit_code(job)
        assert code in (0, UNSTRUCK, *{_die: [-signal.SIGKILL], _fail: [RAISED]}.get(strike, []))
        assert main(["verify", str(directory)]) == 0
        outcome = restore(directory, {}), loaded(directory, "tag")
        assert outcome in ({(step, "new")} if code in (0, UNSTRUCK) else allowed)
        found.add(outcome)
        if scene == "move aside":
            assert len(list(directory.rglob("step-000000030"))) == 1
        save(directory, {"tag": "next"}, 50, keep=2)
        assert (loaded(directory, "tag"), leftovers(directory)) == ("next", [])
        assert [len(list(path.iterdir())) for path in directory.glob("step-*")] == [2, 2]
        if code == UNSTRUCK:
            break
    assert number > 12
    assert found == ({(step, "new")} if strike is _hiccup else allowed)


@pytest.mark.parametrize("strike", [_die, _fail, _hiccup])
@pytest.mark.parametrize("scene", SCENES)
def test_a_kill_or_an_error_at_any_file_system_step_loses_nothing(tmp_path, scene, strike):
    run_alone(_strike_everywhere, tmp_path, scene, strike)


def _kill_at_random(directory):
    draw, durable = random.Random(0), directory / "durable"
    durable.symlink_to("0")

    def job():
        state = {"x": torch.zeros(5_000_000, dtype=torch.int32)}
        with Checkpointer(directory, state, keep=1) as checkpoints:
            start = checkpoints.restore()
            signal.setitimer(signal.ITIMER_REAL, delay)  # SIGALRM kills outright.
            for step in itertools.count(start + 1):
                state["x"].fill_(step)
                checkpoints.save(step)
                checkpoints.save(step)
                checkpoints.wait()
                (directory / f"next{step}-{os.getpid()}").symlink_to(str(step))
                (directory / f"next{step}-{os.getpid()}").replace(durable)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    save(directory, {"x": torch.zeros(5_000_000, dtype=torch.int32)}, 0)
    for _ in range(12):
        delay = draw.uniform(0.001, 0.25)
        assert _in_child(job) == -signal.SIGALRM
        step = restore(directory, state := {"x": None})
        assert step >= int(durable.readlink().name)
        assert bool((state["x"] == step).all())
        assert len(leftovers(directory)) <= 1


def test_kills_at_random_instants_lose_nothing_and_leftovers_do_not_pile_up(tmp_path):
    run_alone(_kill_at_random, tmp_path)


def test_everything_is_flushed_before_it_is_named_and_old_ones_go_after(tmp_path, monkeypatch):
    save_counts(tmp_path, 1)
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(b.name[:9]), replace(a, b)))
    save_counts(tmp_path, 2, keep=1)
    new, parent = folder(tmp_path, 2), tmp_path.stat().st_ino
    assert events.pop(0) == ".writing-"  # The probe of whether a folder can be renamed.
    assert set(events[:2]) == {path.stat().st_ino for path in new.iterdir()}
    assert events[2:] == [new.stat().st_ino, "step-0000", parent, ".deleting", parent]


def _run_out_of_room(directory, fault, call):
    state = {"x": PerRank(torch.full((100_000,), rank()))}
    limit, real = resource.getrlimit(resource.RLIMIT_FSIZE), os.fsync

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fail():
        with Checkpointer(directory, state, keep=1) as checkpoints:
            checkpoints.save(1)
            checkpoints.wait()
            if rank() == (dist.get_world_size() - 1 if dist.is_initialized() else 0):
                if fault == "write":
                    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limit[1]))
                else:
                    os.fsync = full
            checkpoints.save(2)
            if call != "leave":
                checkpoints.wait() if call == "wait" else checkpoints.save(3)
                pytest.fail("the failure was not raised")

    reason = "File too large" if fault == "write" else "No space left"
    with pytest.raises(OSError, match=f"{folder(directory, 2)}: {reason}") as caught:
        fail()
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    os.fsync = real
    assert (steps_in(directory), leftovers(directory)) == ([1], [])
    assert restore(directory, state) == 1
    return errno.errorcode[caught.value.errno]


@pytest.mark.parametrize(
    ("size", "fault", "call", "code"),
    [
        (1, "flush", "wait", "ENOSPC"),
        (1, "write", "leave", "EFBIG"),
        (3, "flush", "save", "ENOSPC"),
        (3, "flush", "leave", "ENOSPC"),
        (3, "write", "wait", "EFBIG"),
    ],
)
def test_a_failed_write_on_one_rank_is_raised_on_all(tmp_path, size, fault, call, code):
    assert run_ranks(_run_out_of_room, size, tmp_path, fault, call) == [code] * size


def _die_in_a_save(directory, victim):
    save_counts(directory, 1)
    if rank() == victim:
        os.pwrite = lambda *args: _die()
    save_counts(directory, 2)


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_dies_in_a_save_hangs_no_other(tmp_path, victim):
    for index, outcome in enumerate(outcomes(_die_in_a_save, 3, tmp_path, victim)):
        assert index == victim or f"Rank {victim} has died" in outcome.error
    assert restored_count(tmp_path) == 1
    save_counts(tmp_path, 2)
    assert (restored_count(tmp_path), leftovers(tmp_path)) == (2, [])


def _leave_early(directory, leaver, how, others):
    try:
        with Checkpointer(directory, {"x": torch.ones(3)}) as checkpoints:
            checkpoints.maybe_save(1)
            checkpoints.save(1)
            if rank() == leaver and how == "raise":
                raise KeyError("a bug")
            for step in range(2, 6) if rank() != leaver and others else ():
                getattr(checkpoints, others)(step)
        ended = "quietly"
    except (KeyError, ConnectionError, RuntimeError) as error:
        ended = type(error).__name__
    dist.barrier()  # All are still alive, so no death has set the others free.
    return ended


@pytest.mark.parametrize(
    ("leaver", "how", "others", "ends"),
    [
        (0, "raise", "save", ["KeyError", "ConnectionError", "ConnectionError"]),
        (1, "raise", "maybe_save", ["ConnectionError", "KeyError", "ConnectionError"]),
        (2, "raise", None, ["quietly", "quietly", "KeyError"]),
        (1, "break", "save", ["RuntimeError"] * 3),
    ],
)
def test_a_rank_that_leaves_early_hangs_no_other(tmp_path, leaver, how, others, ends):
    assert run_ranks(_leave_early, 3, tmp_path, leaver, how, others) == ends
    assert steps_in(tmp_path) == [1]


def test_a_file_system_that_refuses_direct_writes_gets_plain_ones(tmp_path, monkeypatch):
    real = os.pwrite

    def picky(descriptor, data, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(descriptor, data[:1_000_001], offset)  # And short ones, at that.

    monkeypatch.setattr(os, "pwrite", picky)
    values = torch.arange(5_000_001, dtype=torch.int32)
    save(tmp_path, {"x": values})
    assert torch.equal(loaded(tmp_path, "x"), values)
