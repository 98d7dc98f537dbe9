"""Frozen BatchNorm."""

import copy
import pickle
from pathlib import Path

import pytest
import timm.layers
import torch
from torch import nn

from tk_optim import build_optimizer, freeze_batchnorm, unfreeze_batchnorm


def network():
    return nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())


def tracks(model, dimensions=2):
    """Tell whether a training batch moves the statistics."""
    model.train()(torch.full((3, 2, 1, 1, 1)[:dimensions], 5.0))
    layer = model[0]
    statistics = layer.running_mean.tolist(), layer.running_var.tolist(), layer.num_batches_tracked
    return statistics != ([0, 0], [1, 1], 0)


@pytest.mark.parametrize(
    ("make", "dimensions"),
    [
        (lambda: nn.BatchNorm1d(2), 2),
        (lambda: nn.BatchNorm2d(2, affine=False), 4),
        (lambda: nn.BatchNorm3d(2), 5),
        (lambda: nn.SyncBatchNorm(2), 2),
        (nn.LazyBatchNorm2d, 4),
        (lambda: timm.layers.BatchNormAct2d(2), 4),
    ],
)
def test_every_kind_stays_frozen_through_train(make, dimensions):
    model = nn.Sequential(make(), nn.Dropout())
    keys = list(model.state_dict())
    freeze_batchnorm(model, freeze_affine=True)
    assert not tracks(model, dimensions)
    assert model[1].training
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert list(model.state_dict()) == keys
    assert tracks(unfreeze_batchnorm(model), dimensions)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_frozen_and_independent(clone):
    model = freeze_batchnorm(network(), freeze_affine=True)
    copied = clone(model)
    assert not tracks(copied)
    assert tracks(unfreeze_batchnorm(copied))
    assert copied[0].weight.requires_grad
    assert not tracks(model)
    assert not model[0].weight.requires_grad


def test_a_compiled_model_stays_frozen():
    model = freeze_batchnorm(network())
    torch.compile(model, backend="eager", fullgraph=True).train()(torch.ones(3, 2))
    assert model[0].num_batches_tracked == 0


def test_a_dropout_inside_the_layer_still_follows_the_mode():
    layer = freeze_batchnorm(timm.layers.BatchNormAct2d(2, drop_layer=nn.Dropout))
    assert layer.train().drop.training
    assert not layer.eval().drop.training


def test_the_affine_parameters_learn_unless_frozen_too():
    model = freeze_batchnorm(network())
    model(torch.ones(3, 2)).sum().backward()
    assert model[0].bias.grad is not None
    optimizer = build_optimizer(model, {})
    freeze_batchnorm(model, freeze_affine=True)
    optimizer.step()
    assert model[0].weight.tolist() == [1, 1]


@pytest.mark.parametrize("mode", [True, False])
def test_unfreezing_restores_what_was_there(mode):
    model = network().train(not mode)
    model[0].bias.requires_grad_(False)
    attributes = set(vars(model[0]))
    for freeze_affine in False, True, True, False:
        freeze_batchnorm(model, freeze_affine=freeze_affine)
    unfreeze_batchnorm(unfreeze_batchnorm(model.train(mode)))
    assert model[0].training is mode
    assert (model[0].weight.requires_grad, model[0].bias.requires_grad) == (True, False)
    assert set(vars(model[0])) == attributes


def test_a_frozen_model_that_release_0_1_0_saved_whole_still_loads():
    """The sample is `network()` with a running mean of 3, frozen with `freeze_affine=True`."""
    model = torch.load(Path(__file__).parent / "samples/frozen_model_0.1.0.pt", weights_only=False)
    model.train()(torch.ones(3, 2))
    assert model[0].running_mean.tolist() == [3, 3]
    assert not model[0].weight.requires_grad
    unfreeze_batchnorm(model)(torch.ones(3, 2))
    assert model[0].running_mean.tolist() == pytest.approx([2.8, 2.8])
    assert model[0].weight.requires_grad
