"""The average starts from the weights that training starts with."""

import math
import pickle

import pytest
import torch
from torch import nn

from tk_optim import EMA


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))


def train(model, ema, factors=(1, 1, 1), compiled=False):
    """Return the average. A factor of infinity makes the scaler skip the step."""
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    step = torch.compile(lambda: optimizer.step(), backend="eager") if compiled else None
    for factor in factors:
        optimizer.zero_grad()
        loss = model(torch.arange(8.0).view(4, 2)).square().mean()
        if step:
            loss.backward()
            step()
        else:
            scaler.scale(loss * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        ema.update()
    return ema.state_dict()


def assert_same(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(network(1).state_dict()),
        lambda model: model.load_state_dict(network(1).state_dict(), assign=True),
        lambda model: model[2].weight.data.fill_(0.5),
    ],
    ids=["loaded", "assigned", "initialized"],
)
def test_an_ema_made_before_the_weights_equals_one_made_after(change):
    early, late = network(0), network(0)
    ema = EMA(early, 0.9)
    change(early)
    torch.optim.SGD(network(2).parameters()).step()  # Another model's training.
    change(early)
    change(late)
    assert_same(train(early, ema), train(late, EMA(late, 0.9)))


def test_so_do_its_running_statistics_and_its_outputs_before_training():
    for evaluates in False, True:
        early, late = (network(seed).insert(1, nn.BatchNorm1d(3)) for seed in (0, 1))
        ema, other = EMA(early, 0.9), EMA(late, 0.9)
        early(torch.randn(4, 2))  # A dry run.
        early.load_state_dict(late.state_dict())
        if evaluates:
            assert torch.equal(ema.module(torch.eye(2)), other.module(torch.eye(2)))
        assert_same(train(early, ema), train(late, other))
        assert not early._forward_pre_hooks | ema.module._forward_pre_hooks


def test_a_model_with_a_new_ema_can_be_pickled_and_compiled_whole():
    model, x = network(0), torch.eye(2)
    ema = EMA(model)
    for other in pickle.loads(pickle.dumps(model)), ema.module:
        assert torch.equal(other(x), torch.compile(model, backend="eager", fullgraph=True)(x))


def test_so_it_does_if_a_gradient_scaler_skips_the_first_steps():
    early, late, factors = network(0), network(1), (math.inf, math.inf, 1, 1)
    ema = EMA(early, 0.9)
    early.load_state_dict(late.state_dict())
    assert_same(train(early, ema, factors), train(late, EMA(late, 0.9), factors))


def test_so_it_does_in_a_loop_without_an_optimizer_and_leaves_no_hook():
    model = network(0)
    ema = EMA(model, 1)
    model.load_state_dict(network(1).state_dict())
    model(torch.ones(2)).backward()
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    ema.update()
    assert_same(ema.module.state_dict(), network(1).state_dict())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_a_compiled_step_starts_the_average_too():
    early, late = network(0), network(1)
    ema = EMA(early, 0.9)
    early.load_state_dict(late.state_dict())
    assert_same(train(early, ema, compiled=True), train(late, EMA(late, 0.9), compiled=True))


def test_a_state_saved_before_training_has_the_loaded_weights_and_resumes_exactly():
    model, resumed = network(0), network(1)
    ema, other = EMA(model, 0.9), EMA(resumed, 0.9)
    for seed in 2, 1:
        model.load_state_dict(network(seed).state_dict())
        assert_same(ema.state_dict(), network(seed).state_dict())
    other.load_state_dict(ema.state_dict())
    assert_same(train(model, ema), train(resumed, other))


@pytest.mark.parametrize("holder", [lambda ema: ema, lambda ema: ema.module])
@pytest.mark.parametrize("factors", [(1,), (math.inf, 1)])
def test_weights_that_were_loaded_into_the_average_stay(holder, factors):
    model = network(0)
    ema = EMA(model, 1)
    holder(ema).load_state_dict(network(1).state_dict())
    model.load_state_dict(network(2).state_dict())
    assert_same(train(model, ema, factors), network(1).state_dict())


def test_an_average_of_updates_by_hand_outlasts_the_first_optimizer_step():
    model = network(0)
    ema = EMA(model, 1)
    for _ in range(2):
        model[0].bias.data.add_(1)
        ema.update()
    assert_same(train(model, ema), network(0).state_dict())


def test_without_other_weights_the_buffers_start_from_before_the_first_batch():
    model = network(0).insert(1, nn.BatchNorm1d(3))
    assert train(model, EMA(model, 1))["1.running_mean"].tolist() == [0, 0, 0]
