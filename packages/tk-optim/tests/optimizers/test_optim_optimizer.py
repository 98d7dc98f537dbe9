"""Which optimizer is built, with which kernels, and that it resumes."""

import copy
import io
import random
import sys

import numpy as np
import pytest
import timm.optim
import torch
from torch import nn

import forked
from tk_optim import EMA, build_lr_scheduler, build_optimizer


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4, 2))


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        x = torch.randn(5, 3, 3, 3, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    ("name", "kind", "fused"),
    [
        (None, torch.optim.AdamW, {"fused": True}),
        ("ADAM", torch.optim.Adam, {"fused": True}),
        ("sgd", torch.optim.SGD, {}),
        ("rmsprop", torch.optim.RMSprop, {}),
        ("Adafactor", torch.optim.Adafactor, {}),
        ("rprop", torch.optim.Rprop, {}),
    ],
)
def test_a_torch_name_gives_torchs_class_and_defaults(name, kind, fused):
    model = network()
    optimizer = build_optimizer(model, {"name": name})
    assert type(optimizer) is kind
    assert optimizer.state_dict() == kind(model.parameters(), **fused).state_dict()


TIMM_NAMES = ["Lion", "lamb", "lars", "adamp", "momentum", "nesterov", "adan", "lookahead_adamw"]


@pytest.mark.parametrize("name", TIMM_NAMES)
def test_a_timm_name_trains_as_timms_factory_does(name):
    ours, theirs = network(), network()
    train(ours, build_optimizer(ours, {"name": name, "lr": 0.01}), range(7))
    train(theirs, timm.optim.create_optimizer_v2(theirs, name.lower(), lr=0.01), range(7))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("name", ["AdamW", "SGD", "NAdam", *TIMM_NAMES])
def test_a_resumed_optimizer_ends_with_the_same_bits(name):
    def start():
        model = network()
        config = {"name": name, "lr": 0.01, "weight_decay": 0.1, "no_decay": True}
        optimizer = build_optimizer(model, config | {"layer_decay": 0.5})
        return model, optimizer, build_lr_scheduler(optimizer, {"policy": "Cosine", "steps": 14})

    unbroken, resumed = start(), start()
    train(*unbroken[:2], range(7), unbroken[2])
    for old, new in zip(unbroken, resumed, strict=True):
        new.load_state_dict(through_a_file(old.state_dict()))
    for model, optimizer, scheduler in unbroken, resumed:
        train(model, optimizer, range(7, 13), scheduler)
    for old, new in zip(unbroken, resumed, strict=True):
        assert_same(old, new)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({"foreach": True}, None),
        ({"foreach": "false"}, None),
        ({"fused": False}, False),
        ({"differentiable": True}, None),
        ({"groups": [{"match": "*", "foreach": True}]}, None),
        ({"amsgrad": True}, True),
        ({"name": "SGD", "fused": True}, True),
    ],
)
def test_the_users_choice_of_kernel_stands(options, fused):
    assert build_optimizer(network(), options).param_groups[0]["fused"] is fused


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.arange(6.0).view(2, 3) * (1 + 2j),
        lambda: torch.arange(12.0).view(3, 4)[:, ::2],
        lambda: torch.arange(6.0).view(2, 3).t(),
        lambda: torch.tensor(2.0, dtype=torch.float64),
    ],
    ids=["complex", "with gaps", "transposed", "scalar"],
)
def test_unusual_parameters_train_as_with_plain_adamw(make):
    ours, theirs = nn.ParameterList([make()]), nn.ParameterList([make()])
    plain = torch.optim.AdamW(theirs, lr=0.1, foreach=False)
    for model, optimizer in (ours, build_optimizer(ours, {"lr": 0.1})), (theirs, plain):
        for _ in range(3):
            optimizer.zero_grad()
            (model[0] - 2.5).abs().square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours[0], theirs[0])


def test_a_gradient_in_another_memory_order_moves_the_right_elements():
    model = nn.ParameterList([torch.zeros(2, 3)])
    optimizer = build_optimizer(model, {"lr": 1})
    model[0].grad = torch.tensor([[1.0, -1], [1, -1], [1, -1]]).t()
    optimizer.step()
    torch.testing.assert_close(model[0].data, torch.tensor([[-1.0, -1, -1], [1, 1, 1]]))


def test_channels_last_resumes_from_moments_that_were_stored_contiguously():
    model = network().to(memory_format=torch.channels_last)
    optimizer = build_optimizer(model, {"lr": 0.1})
    train(model, optimizer, range(3))
    saved, resumed = through_a_file(optimizer.state_dict()), copy.deepcopy(model)
    for state in saved["state"].values():
        state.update({key: value.contiguous() for key, value in state.items()})
    fresh = build_optimizer(resumed, {"lr": 0.1})
    fresh.load_state_dict(saved)
    train(model, optimizer, range(3, 6))
    train(resumed, fresh, range(3, 6))
    assert_same(model, resumed)


def test_sparse_gradients_train_with_sparseadam_and_adamw_says_so():
    model = nn.Embedding(3, 1, sparse=True, _weight=torch.zeros(3, 1))
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        build_optimizer(model, {}).step()
    build_optimizer(model, {"name": "sparseadam", "lr": 1, "no_decay": True}).step()
    assert model.weight.flatten().tolist() == pytest.approx([0, -1, 0], abs=1e-5)


@pytest.mark.parametrize("config", [{"name": "SGD", "momentum": 0.9}, {"name": "AdamW"}])
def test_a_first_step_that_the_scaler_skips_leaves_no_trace(config):
    models = []
    for factors in [torch.inf, 1, 1], [1, 1]:
        models.append(model := network())
        optimizer, scaler = build_optimizer(model, config), torch.amp.GradScaler("cpu")
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1, 3, 3, 3)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same(*models)


def test_building_draws_no_random_numbers():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())

    model = network()
    before = states()
    for name in "AdamW", "lamb":
        build_optimizer(model, {"name": name, "layer_decay": 0.5})
    EMA(model).update()
    assert states() == before


def test_timm_is_not_imported_until_it_is_needed():
    script = """
import sys, torch, tk_optim as tk
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
optimizer = tk.build_optimizer(model, {"layer_decay": 0.5, "no_decay": True})
tk.build_lr_scheduler(optimizer, {"policy": "CosineAnnealingWarm", "steps": 2})
tk.EMA(tk.freeze_batchnorm(model)).update()
print("timm" in sys.modules)
"""
    result = forked.run([sys.executable, "-c", script], timeout=200)
    assert result.stdout == "False\n", result.stderr
