"""Meters on a mesh, where peers have the same values."""

import pytest
import torch.distributed as dist

from ranks import run_ranks
from tk_log import Meters


def on_meshes():
    rank = dist.get_rank()
    pairs, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    with pytest.raises(TypeError, match="must be a process group"):
        Meters(group="dp")
    meters, states = Meters(group=pairs), [None] * 4
    meters.update(tokens=[3, 3, 40, 40][rank])
    dist.all_gather_object(states, meters.state_dict())
    sums = [meters.flush("sum")]
    if rank % 2:  # The other group need not take part.
        assert meters.flush() == {}
    for other in Meters(group=across), Meters():
        other.load_state_dict(other.reshard_state(states, rank, 4))
        sums.append(other.flush("sum"))
    return sums, states


def test_peers_count_once_also_after_a_change_of_mesh():
    for sums, states in run_ranks(on_meshes, 4):
        assert sums == [{"tokens": 43}] * 3
        assert Meters().reshard_state(states, 0, 1) == {"sums": {"tokens": [43, 2]}}
