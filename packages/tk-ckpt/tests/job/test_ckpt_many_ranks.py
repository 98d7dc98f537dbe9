"""More ranks than one gloo group of the tree holds, as real processes."""

import os
import re
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from ckpt_support import rank, restored_count, save_counts, steps_in, until

from ranks import outcomes, run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._job import ranks, tree

MANY = 40 if os.environ.get("TK_FULL_SWEEP") == "1" else 12


@pytest.mark.parametrize(("size", "levels"), [(2, 1), (9, 1), (10, 2), (1024, 4), (16_384, 5)])
def test_the_tree_holds_each_rank_once_in_few_levels(size, levels):
    level, seen = [range(size)], []
    for _ in range(levels + 1):
        assert level
        seen += [subtree[0] for subtree in level]
        level = [branch for subtree in level for branch in tree.branches(subtree)]
    assert (level, sorted(seen)) == ([], list(range(size)))


def _sockets():
    return len(psutil.Process().net_connections("tcp"))


def _stop_and_resume(directory):
    """Return the sockets that a Checkpointer adds."""
    before, state = _sockets(), {"mine": PerRank(None), "step": 0}
    with pytest.raises(SystemExit) as stop, Checkpointer(directory, state) as checkpoints:  # noqa: PT012
        added = _sockets() - before
        for step in range(1, 100):
            state["mine"].obj, state["step"] = torch.tensor(rank()), step
            if (step, rank()) == (5, MANY - 1):
                signal.raise_signal(signal.SIGUSR1)
            checkpoints.maybe_save(step)
    assert stop.value.code == 128 + signal.SIGUSR1
    state = {"mine": PerRank(None), "step": 0}
    with Checkpointer(directory, state) as checkpoints:
        assert (checkpoints.restore(), state["step"], state["mine"].obj) == (6, 6, rank())
        state["bad"] = object() if rank() == MANY - 1 else None
        with pytest.raises(TypeError, match="'bad'"):
            checkpoints.save(7)
        with pytest.raises(RuntimeError, match="step 8 and others with 7"):
            checkpoints.save(7 + (rank() == MANY - 1))
    return added


@pytest.mark.sweep
def test_many_ranks_stop_at_one_step_and_resume_with_few_sockets(tmp_path):
    added = run_ranks(_stop_and_resume, MANY, tmp_path, timeout=280)
    # For votes and for meetings: at most two groups of nine, each with a listening socket.
    assert max(added) <= 2 * 2 * 9


class _Hook:
    def __init__(self, call):
        self.state_dict = lambda: call() or {}

    def load_state_dict(self, state):
        pass


def _deep_tree():
    """Of six ranks, 0 has the children 1 and 3, 1 has 2, and 3 has 4 and 5."""
    tree.FAN_OUT, ranks._GRACE_SECONDS = 2, 0.1


def _late_in_a_deep_tree(root):
    _deep_tree()
    errors = []
    for place, late in [("vote", 3), ("vote", 5), ("meeting", 3), ("meeting", 5)]:
        (flags := root / f"{place} {late}").mkdir(exist_ok=True)

        def stay_away(here, place=place, late=late, flags=flags):
            if (here, rank()) == (place, late):
                until(lambda: len(list(flags.iterdir())) == 5)

        dist.barrier()
        state = {"x": _Hook(lambda: stay_away("meeting"))}
        with (  # noqa: PT012
            pytest.raises(TimeoutError) as caught,
            Checkpointer(root / "checkpoints", state, timeout=2) as checkpoints,
        ):
            stay_away("vote")
            checkpoints.save(7)
        errors.append(re.search(r"waiting for (.*) save\(\) at step 7", str(caught.value))[1])
        (flags / str(rank())).touch()
    return errors


def test_a_late_rank_is_named_and_not_those_that_wait_to_pass_its_message_on(tmp_path):
    expected = [
        f"rank {late} to {what}" for what in ("reach", "finish its part of") for late in (3, 5)
    ]
    assert run_ranks(_late_in_a_deep_tree, 6, tmp_path) == [expected] * 6


def _death_in_a_deep_tree(root, victim, place):
    def die(here):
        if (here, rank()) == (place, victim):
            os.kill(os.getpid(), signal.SIGKILL)

    _deep_tree()
    save_counts(root / "checkpoints", 1)
    with Checkpointer(root / "checkpoints", {"x": _Hook(lambda: die("meeting"))}) as checkpoints:
        die("vote")
        with pytest.raises(ConnectionError) as caught:
            checkpoints.save(2)
        # Nobody may depend on another's leaving in order to hear of it.
        (root / f"{rank()}.knows").touch()
        until(lambda: len(list(root.glob("*.knows"))) == 5)
        time.sleep(0.05)
    return str(caught.value)


@pytest.mark.parametrize(("victim", "place"), [(0, "meeting"), (3, "meeting"), (5, "vote")])
def test_all_hear_of_a_death_anywhere_in_the_tree(tmp_path, victim, place):
    ends = outcomes(_death_in_a_deep_tree, 6, tmp_path, victim, place)
    assert ends.pop(victim).exit_code == -signal.SIGKILL
    who = f"Rank {victim}" if place == "meeting" else "Another rank"
    assert [end.error or end.value.partition(" has died")[0] for end in ends] == [who] * 5
    assert (steps_in(tmp_path / "checkpoints"), restored_count(tmp_path / "checkpoints")) == (
        [1],
        1,
    )
