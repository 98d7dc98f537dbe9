"""A parameter that gets gradients learns, or is refused."""

import sys

import pytest
import torch
from torch import nn

import forked
from tk_optim import build_optimizer, freeze_batchnorm, unfreeze_batchnorm


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    model[0].requires_grad_(False)
    return freeze_batchnorm(model, freeze_affine=True)


def train(model, *updates, steps=5):
    for _ in range(steps):
        model.zero_grad()
        model(torch.randn(4, 2)).square().mean().backward()
        for update in updates:
            update()


@pytest.mark.parametrize("name", ["AdamW", "lookahead_sgd"])
@pytest.mark.parametrize("steps_before", [0, 7])
@pytest.mark.parametrize(
    ("change", "named"),
    [(lambda model: model[0].requires_grad_(True), "0.weight"), (unfreeze_batchnorm, "1.weight")],
)
def test_a_layer_unfrozen_after_the_build_is_refused(change, named, steps_before, name):
    model = network()
    optimizer = build_optimizer(model, {"name": name})
    train(model, optimizer.step, steps=steps_before)
    change(model)
    with pytest.raises(RuntimeError, match=rf"'{named}' \(of 2 such\) .*add_param_group"):
        train(model, optimizer.step, steps=3)


@pytest.mark.parametrize(("steps_before", "steps"), [(0, 3), (1, 102)])
def test_a_head_replaced_after_the_build_is_refused(steps_before, steps):
    model = network()
    optimizer = build_optimizer(model, {})
    train(model, optimizer.step, steps=steps_before)
    model[2] = nn.Linear(2, 3)
    with pytest.raises(RuntimeError, match="'2.weight'"):
        train(model, optimizer.step, steps=steps)


def test_a_compiled_step_refuses_too():
    model = network()
    optimizer = build_optimizer(model, {"name": "SGD"})
    model[0].requires_grad_(True)
    with pytest.raises(RuntimeError, match="'0.weight'"):
        train(model, torch.compile(lambda: optimizer.step(), backend="eager"))


@pytest.mark.parametrize("way", ["a group", "torch's optimizer", "tk's optimizer", "by hand"])
def test_a_layer_that_something_else_updates_learns(way, caplog):
    model = network()
    optimizer = build_optimizer(model, {})
    layer, before = model[0].requires_grad_(True), model[0].weight.clone()
    updates = [optimizer.step]
    if way == "a group":
        optimizer.add_param_group({"params": layer.parameters()})
    elif way == "by hand":
        updates.append(lambda: layer.weight.data.sub_(layer.weight.grad, alpha=1e-3))
    elif way == "tk's optimizer":  # As a critic's does, it waits for many steps.
        other = build_optimizer(layer, {})
        train(model, optimizer.step, steps=120)
        updates.append(other.step)
    else:  # A warmup starts at 0, so the weights do not show that it has stepped.
        other = torch.optim.SGD(layer.parameters(), lr=0)
        train(model, optimizer.step, optimizer.step, other.step)
        other.param_groups[0]["lr"] = 0.1
        updates.append(other.step)
    train(model, *updates)
    assert not torch.equal(layer.weight, before)
    assert not caplog.records


@pytest.mark.parametrize("wait", [5, 150])
def test_a_hand_built_optimizer_may_take_its_first_step_late(wait, caplog):
    model = network()
    critic = build_optimizer(model, {})
    before = model[0].requires_grad_(True).weight.clone()
    generator = torch.optim.Adam(model[0].parameters())
    train(model, critic.step, steps=wait)
    assert torch.equal(model[0].weight, before)
    train(model, generator.step, critic.step)
    assert not torch.equal(model[0].weight, before)
    assert not caplog.records


def test_an_unrelated_earlier_optimizer_excuses_nothing():
    script = """
import torch, tk_optim
model = torch.nn.Sequential(torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 1))
torch.optim.Adam(model[1].parameters())
optimizer = tk_optim.build_optimizer(model, {})
model.requires_grad_(True)
for _ in range(9):
    model(torch.ones(2)).backward()
    optimizer.step()
"""
    result = forked.run([sys.executable, "-c", script], timeout=200)
    assert "RuntimeError: '0.weight' (of 2 such) gets gradients" in result.stderr


def test_a_second_optimizer_whose_first_steps_overflow_is_waited_for():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizers = build_optimizer(model, {}), torch.optim.SGD(model[0].parameters())
    before = model[0].requires_grad_(True).weight.clone()
    for factor in [torch.inf] * 5 + [1] * 3:
        model.zero_grad()
        scaler.scale(model(torch.randn(4, 2)).sum() * factor).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert not torch.equal(model[0].weight, before)


def test_two_optimizers_over_one_model_each_train_only_their_part():
    model = network()
    head = build_optimizer(model, {})
    model[0].requires_grad_(True)
    model[2].requires_grad_(False)
    body = build_optimizer(model, {})
    model[2].requires_grad_(True)
    for optimizer, moving, still in (head, model[2], model[0]), (body, model[0], model[2]):
        before = moving.weight.clone(), still.weight.clone()
        train(model, optimizer.step)
        assert not torch.equal(moving.weight, before[0])
        assert torch.equal(still.weight, before[1])
