"""Each wait says what it is for, yields to Ctrl-C, and ends in an error with the true cause."""

import contextlib
import itertools
import os
import random
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ckpt_support import leftovers, messages, rank, restored_count, save_counts, steps_in, until

import forked
from ranks import run_alone, run_ranks
from tk_ckpt import Checkpointer
from tk_ckpt._common import waiting
from tk_ckpt._job import ranks


def _late_at_each_place(root):
    """The late ranks stay away until the others have given up, and then come."""
    waiting.FIRST_NOTICE, ranks._GRACE_SECONDS, ends = 0.6, 0.1, {}
    for place, late in [("make", [1]), ("restore", [0]), ("poll", [2]), ("save", [1, 2])]:
        flags = root / f"{place} flags"
        flags.mkdir(exist_ok=True)

        def stay_away(here, place=place, late=late, flags=flags):
            if here == place and rank() in late:
                until(lambda: len(list(flags.iterdir())) == 3 - len(late))

        dist.barrier()
        with messages() as logged:
            try:
                stay_away("make")
                with Checkpointer(root / place, {}, timeout=2) as checkpoints:
                    stay_away("restore")
                    checkpoints.restore()
                    stay_away("poll")
                    checkpoints.maybe_save(6)
                    checkpoints.maybe_save(7)
                    stay_away("save")
                    checkpoints.save(7)
            except TimeoutError as error:
                ends[place] = str(error), [text for text in logged if text.startswith("Still")]
        (flags / str(rank())).touch()
    return ends


def test_late_ranks_are_named_with_the_step_and_are_not_called_dead(tmp_path):
    ends = run_ranks(_late_at_each_place, 3, tmp_path)
    for place, awaited in [
        ("make", "rank 1 to make its Checkpointer"),
        ("restore", "rank 0 to reach restore()"),
        ("poll", "rank 2 to reach maybe_save() at step 6"),
        ("save", "ranks 1, 2 to reach save() at step 7"),
    ]:
        # A rank that comes after the others have left their meeting finds nobody.
        for end in ends[::2] if place == "make" else ends:
            assert f"Gave up after 2 s of waiting for {awaited}" in end[place][0]
        assert any(f"s for {awaited}." in text for end in ends for text in end[place][1])
        assert all(len(end[place][1]) <= 2 for end in ends)


def _stuck_write(directory):
    release, real = threading.Event(), os.pwrite
    save_counts(directory, 1)

    def stuck(*args):
        if threading.current_thread() is not threading.main_thread():  # Not the lock's file.
            release.wait(100)
        return real(*args)

    if rank() == dist.get_world_size() - 1:
        os.pwrite = stuck
    waiting.FIRST_NOTICE = 0.5
    with messages() as logged, pytest.raises(TimeoutError) as caught:
        save_counts(directory, 2, timeout=1.5)
    dist.barrier()
    release.set()
    until(lambda: not any(t.name.startswith("tk-ckpt") for t in threading.enumerate()))
    assert restored_count(directory) == 1
    save_counts(directory, 3)
    return str(caught.value), logged


@pytest.mark.parametrize("size", [1, 3])
def test_a_write_that_hangs_is_named_and_never_becomes_a_checkpoint(tmp_path, size):
    ends = run_ranks(_stuck_write, size, tmp_path)
    awaited = "the write of step 2" if size == 1 else r"rank 2('s write of| to finish .* at) step 2"
    for error, _ in ends:
        assert re.search(f"Gave up after 1.5 s of waiting for {awaited}", error)
    assert any(re.match(f"Still waiting after . s for {awaited}", text) for text in ends[-1][1])
    assert (steps_in(tmp_path), leftovers(tmp_path)) == ([1, 3], [])


def _slow_write(directory):
    real, waiting.FIRST_NOTICE = os.fsync, 0.1
    os.fsync = lambda descriptor: (time.sleep(0.15), real(descriptor))
    with messages() as logged, Checkpointer(directory, {}, timeout=0.3) as checkpoints:
        checkpoints.save(1)
        until(lambda: not any(t.name == "tk-ckpt writer" for t in threading.enumerate()))
    return [text for text in logged if "no step" not in text]


def test_a_slow_write_that_nobody_waits_for_is_neither_mentioned_nor_given_up(tmp_path):
    assert (run_alone(_slow_write, tmp_path), steps_in(tmp_path)) == ([], [1])


class _StuckOnRank1:
    def __init__(self, flags):
        self.flags = flags

    def state_dict(self):
        if rank() == 1:
            until(lambda: len(list(self.flags.iterdir())) == 2)
        return {}

    def load_state_dict(self, state):
        pass


def _await_ctrl_c():
    """One long sleep would miss a signal that a timer's thread sends just as the sleep begins."""
    for _ in range(1200):
        time.sleep(0.05)


def _interrupted_while_waiting(root):
    ranks._GRACE_SECONDS, ends = 0.1, []
    for place in ("vote", "meeting"):
        (flags := root / f"{place} flags").mkdir(exist_ok=True)
        state = {"x": _StuckOnRank1(flags)}
        try:
            with Checkpointer(root / place, state) as checkpoints:
                if rank() != 1:
                    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                elif place == "vote":
                    state["x"].state_dict()
                try:
                    checkpoints.save(1)
                except ConnectionError:  # Another rank's Ctrl-C came first.
                    if rank() != 1:
                        _await_ctrl_c()
                    raise
        except (KeyboardInterrupt, ConnectionError) as error:
            ends.append(type(error))
        (flags / str(rank())).touch()
        dist.barrier()
    return ends


def test_ctrl_c_interrupts_the_wait_for_a_rank_that_hangs(tmp_path):
    interrupted = [KeyboardInterrupt] * 2
    expected = [interrupted, [ConnectionError] * 2, interrupted]
    assert run_ranks(_interrupted_while_waiting, 3, tmp_path) == expected


def _interrupted_at_random(directory):
    ranks._GRACE_SECONDS, draw, state = 0.1, random.Random(rank()), {"x": torch.zeros(100).long()}
    for _ in range(100 if os.environ.get("TK_FULL_SWEEP") == "1" else 6):
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            with (
                contextlib.suppress(ConnectionError),  # Another rank's Ctrl-C came first.
                Checkpointer(directory, state, every_steps=2) as checkpoints,
            ):
                start = checkpoints.restore()
                assert state["x"].tolist() == [start] * 100
                dist.barrier()
                delay = draw.uniform(0.05, 0.15)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
                for step in itertools.count(start + 1):
                    state["x"].fill_(step)
                    checkpoints.maybe_save(step)
            _await_ctrl_c()
        checkpoints.__exit__(KeyboardInterrupt)  # In case Ctrl-C struck as the block was left.
        state["x"].zero_()
        dist.barrier()
    return restored_count(directory)


@pytest.mark.sweep
def test_ctrl_c_on_ranks_that_are_saving_ends_all_and_leaves_a_whole_checkpoint(tmp_path):
    assert len(set(run_ranks(_interrupted_at_random, 3, tmp_path, timeout=280))) == 1


INTERRUPTED = """
import contextlib, os, signal, sys, threading, time, tk_ckpt
tk_ckpt._base.waiting._GRACE_AFTER_INTERRUPT = 0.2
how, real = sys.argv[2], os.pwrite
def slow(*args):
    if threading.current_thread() is not threading.main_thread():  # Not the lock's file.
        time.sleep(0.3 if how == "saves" else 1000)
    return real(*args)
os.pwrite = slow
checkpoints = tk_ckpt.Checkpointer(sys.argv[1], {})
with contextlib.nullcontext() if how == "bare" else checkpoints:
    try:
        if how != "saves":
            checkpoints.save(1)
        if how == "leaving":
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        if how == "saves":
            checkpoints.save(1)
        raise
"""


@pytest.mark.parametrize("how", ["inside", "leaving", "bare", "saves"])
def test_ctrl_c_gives_up_a_write_that_hangs_unless_the_script_saves_in_answer(tmp_path, how):
    ended = forked.run([sys.executable, "-c", INTERRUPTED, tmp_path, how], timeout=100)
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert ("step 1 was not saved" in ended.stderr) == (how != "saves")
    assert steps_in(tmp_path) == ([1] if how == "saves" else [])


def test_a_closed_checkpointer_leaves_no_thread_and_no_descriptor(tmp_path):
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()  # noqa: PTH208

    save_counts(tmp_path, 1)
    until(lambda: not any(t.name.startswith("tk-ckpt") for t in threading.enumerate()))
    before = held()
    with Checkpointer(tmp_path, {"x": torch.zeros(5_000_000)}, every_steps=1) as checkpoints:
        checkpoints.maybe_save(2)
    until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
