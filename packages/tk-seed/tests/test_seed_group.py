"""Ranks that hold the same data share their streams."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from tk_seed import RandomState, derive_seed, seed_everything


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def after_loading(state):
    RandomState().load_state_dict(state)
    return draws()


def on_meshes():
    rank = dist.get_rank()
    pairs, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    with pytest.raises(TypeError, match="must be a process group"):
        seed_everything(1, group=[0, 1])
    if rank:
        with pytest.raises(ValueError, match=f"Rank {rank} is not in group="):
            RandomState(group=dist.GroupMember.NON_GROUP_MEMBER)

    seed_everything(5, per_rank=True, group=pairs)
    states = [None] * 4
    dist.all_gather_object(states, RandomState(group=pairs).state_dict())
    own = draws()
    moved = after_loading(RandomState(group=across).reshard_state(states, rank, 4))
    flat = after_loading(RandomState().reshard_state(states, rank, 4))
    from_one = after_loading(RandomState(group=pairs).reshard_state(states[:1], rank, 4))
    return own, moved, flat, from_one


def test_peers_share_streams_also_after_a_change_of_mesh():
    seed_everything(5)
    first = draws()
    seed_everything(derive_seed(5, "rank", 1))
    second = draws()
    own, moved, flat, from_one = zip(*run_ranks(on_meshes, 4), strict=True)
    assert own == (first, first, second, second)
    assert moved == (first, second, first, second)
    assert flat[:2] == (first, second)
    assert len(set(flat)) == 4
    assert from_one[0] == from_one[1] == first != from_one[2] == from_one[3]
