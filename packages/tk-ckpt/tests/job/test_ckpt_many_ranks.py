"""More ranks than one gloo group of the tree holds, as real processes."""

import os
import re
import signal
import socket
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from ckpt_support import (
    bits,
    data_files,
    flip,
    folder,
    rank,
    restore,
    restored_count,
    save,
    save_counts,
    steps_in,
    until,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from ranks import outcomes, run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._job import ranks, tree
from tk_ckpt._restore import search
from tk_ckpt._restore.reading import neighbours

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
    process = psutil.Process()
    listing = "net_connections" if psutil.version_info >= (6,) else "connections"
    return len(getattr(process, listing)("tcp"))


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


def _watched_restore(directory, state):
    """Return the step, the data files that this rank opens, and the bytes that it reads of them."""
    with (
        mock.patch("os.open", side_effect=os.open) as opening,
        mock.patch("os.preadv", side_effect=os.preadv) as reading,
    ):
        step = restore(directory, state)
    opened = [call for call in opening.call_args_list if "safetensors" in str(call.args[0])]
    return step, len(opened), sum(len(call.args[1][0]) for call in reading.call_args_list)


def _sharded(mesh, value):
    """Like FSDP2 with Adam: shards, small tensors that all ranks have, and a generator of each."""
    shards = [torch.full((2, 3), value * (rank() + 100.0 * index)) for index in range(30)]
    return {
        "shards": [DTensor.from_local(shard, mesh, [Shard(0)]) for shard in shards],
        "steps": [torch.tensor(value * index) for index in range(30)],
        "generator": torch.Generator().manual_seed(value * rank()),
    }


def _restore_on_the_same_mesh(directory):
    mesh = init_device_mesh("cpu", (MANY,))
    save(directory, _sharded(mesh, 1))
    with mock.patch.object(search, "_LARGEST_SENT", 0):
        _, files, _ = _watched_restore(directory, state := _sharded(mesh, 0))
    found = [shard.to_local()[1, 2].item() for shard in state["shards"]]
    assert found == [rank() + 100 * index for index in range(30)]
    assert state["steps"] == list(range(30))
    assert state["generator"].initial_seed() == rank()
    return files


def _replicated(seed):
    draw = torch.Generator().manual_seed(seed)
    tensors = [torch.randn(100_000 * (index % 3) + 1, generator=draw) for index in range(30)]
    return {"model": [*tensors, seed < torch.ones(3, 2).T], "mine": torch.tensor(seed * rank())}


def _restore_on_three_nodes(directory):
    neighbours._MESSAGE, socket.gethostname = 600_000, lambda: f"node {rank() % 3}"
    save(directory, _replicated(1), 1)
    save(directory, _replicated(2), 2)
    _, _, nbytes = _watched_restore(directory, state := _replicated(0))
    assert bits(state) == bits(_replicated(2))
    if rank() == 0:  # Only one rank of each node sees this.
        flip(data_files(folder(directory, 2))[5], 300_000)
    assert restore(directory, state) == 1
    assert bits(state) == bits(_replicated(1))
    return nbytes


def _all_cases(root):
    cases = _stop_and_resume, _restore_on_the_same_mesh, _restore_on_three_nodes
    return [case(root / case.__name__) for case in cases]


@pytest.mark.sweep
def test_many_ranks_resume_with_few_sockets_few_files_and_one_read_for_each_node(tmp_path):
    sockets, files, nbytes = zip(*run_ranks(_all_cases, MANY, tmp_path, timeout=280), strict=True)
    # For votes and for meetings: at most two groups of nine, each with a listening socket.
    assert max(sockets) <= 2 * 2 * 9
    assert max(files) <= 2
    size = sum(tensor.nbytes for tensor in _replicated(0)["model"])
    assert [sum(nbytes[node::3]) for node in range(3)] == pytest.approx([size] * 3, rel=0.01)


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


def _death_while_passing_tensors_on(directory):
    save(directory, _replicated(1))
    if rank() == 1:
        tree.Group.broadcast = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ConnectionError, match="has died"):
        restore(directory, state := _replicated(0))
    return bits(state) == bits(_replicated(0))


def test_a_death_among_ranks_that_share_their_reading_fails_all_and_changes_nothing(tmp_path):
    ends = outcomes(_death_while_passing_tensors_on, 3, tmp_path)
    assert [end.error or end.value for end in ends] == [True, None, True]
