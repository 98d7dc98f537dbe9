import math

import pytest
import torch
from dist_models import batch, bits
from torch import nn

import tk_dist
from ranks import run_ranks

CONSTANT = torch.cat([torch.linspace(0.1, 7, 99), torch.tensor([math.nan, -0.0, math.inf])])


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("constant", CONSTANT.clone())
        self.register_buffer("positions", torch.arange(4).expand(3, 4))
        self.register_buffer("rebound", torch.tensor(1.0))
        self.register_buffer("rare", torch.tensor(2.0, dtype=torch.bfloat16))
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("latest", torch.tensor(-1))
        self.register_buffer("seen", torch.tensor(False))
        self.register_buffer("cache", torch.zeros(0), persistent=False)
        self.cached = 0

    def forward(self, index):
        assert (self.rebound, self.rare, self.latest, self.seen) == (1, 2, -1, False)
        assert len(self.cache) == self.cached
        if index > self.cached:
            self.cache, self.cached = torch.zeros(index), index
        self.rebound = self.rebound + index
        self.lowest.clamp_(max=index)
        if index in (5, 10):
            self.rare += 3
            self.latest.fill_(index)
            self.seen.fill_(True)
        return self.norm(batch(index)).square().mean()


def run_step():
    model = Buffers()
    before = dict(model.named_buffers())
    for index, _ in tk_dist.accumulate(model, range(12 // tk_dist.get_world_size())):
        model(index).backward()
    assert all(getattr(model, name) is before[name] for name in ("rebound", "rare", "latest"))
    return model.state_dict()


@pytest.fixture(scope="module")
def state():
    return run_step()


def test_floats_that_changed_are_averaged_over_all_micro_batches(state):
    assert (state["rebound"], state["rare"], state["lowest"]) == (6.5, 2.5, 5.5)
    means = torch.stack([batch(index).mean(0) for index in range(12)])
    torch.testing.assert_close(state["norm.running_mean"], 0.1 * means.mean(0))


def test_unchanged_buffers_keep_their_bits(state):
    assert bits(state["constant"]) == bits(CONSTANT)


def test_other_buffers_come_from_the_first_micro_batch_that_changed_them(state):
    assert (state["norm.num_batches_tracked"], state["latest"], state["seen"]) == (1, 5, True)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_buffers_have_the_same_bits_on_any_number_of_ranks(state, size):
    assert {bits(*theirs.values()) for theirs in run_ranks(run_step, size)} == {
        bits(*state.values())
    }


def change_a_buffer_of_uneven_shape():
    model = nn.Module()
    model.register_buffer("queue", torch.zeros(1 + tk_dist.get_rank()))
    with pytest.raises(ValueError, match="'queue'"):
        [model.queue.add_(1) for _ in tk_dist.accumulate(model, [None])]


def test_a_changed_buffer_whose_shape_differs_by_rank_is_refused_by_name():
    run_ranks(change_a_buffer_of_uneven_shape, 3)
