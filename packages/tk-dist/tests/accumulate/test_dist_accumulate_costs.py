"""What a step of `accumulate` costs besides its sums, counted."""

import pickle
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tk_dist
from ranks import run_ranks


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
