"""What a step of `accumulate` costs besides its sums, counted."""

import pickle
from unittest import mock

import torch
import torch.distributed as dist
from dist_models import Net, batch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tk_dist
from ranks import run_ranks
from tk_dist._sums import workspace


class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d" and op.overloadpacket.__name__ not in ("send", "recv_"):
            self.count += 1
        return op(*args, **(kwargs or {}))


def count_collectives():
    experts = nn.ModuleList(nn.Linear(1, 1) for _ in range(100))
    counts = []
    for model, weight in (experts, None), (nn.BatchNorm1d(1), lambda n: n + 1):
        list(tk_dist.accumulate(model, [None]))  # A first step also compares the models.
        with Collectives() as seen, mock.patch.object(pickle, "loads", side_effect=AssertionError):
            for index, _ in tk_dist.accumulate(model, range(2), weight=weight):
                layer = model[index] if model is experts else model
                layer(torch.tensor([[1.0], [dist.get_rank() + 2.0]])).sum().backward()
        counts.append(seen.count)
    return counts


def test_a_step_makes_a_few_tensor_collectives_and_unpickles_nothing():
    assert run_ranks(count_collectives, 3) == [[2, 4]] * 3


def plans_made_by_each_step():
    model, counts = tk_dist.parallelize(Net(), bucket_cap_mb=0.0001), []
    for accumulating in [True] * 3 + [False] * 5:
        with mock.patch.object(workspace, "rounds", wraps=workspace.rounds) as rounds:
            for _ in tk_dist.accumulate(model, range(2)) if accumulating else [None]:
                model(batch(0)).sum().backward()
        counts.append(rounds.call_count)
    return counts


def test_the_sums_of_gradients_are_planned_once():
    for counts in run_ranks(plans_made_by_each_step, 3):
        assert counts[0] > counts[2]  # That of the buffers is planned at each step.
        assert counts[3] > counts[-1] == 0
