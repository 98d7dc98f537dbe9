"""Buffers that are not statistics, and models that are hard to copy."""

import copy
import math
import threading
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tk_optim import EMA

SPECTRAL_NORMS = pytest.mark.parametrize(
    "spectral_norm", [nn.utils.spectral_norm, parametrizations.spectral_norm], ids=["hook", "new"]
)


def set_weight(layer, weight):
    """Set a spectral-norm layer's raw weight, and let its power iteration converge."""
    [raw] = layer.parameters()
    raw.data.copy_(weight)
    for vector in layer.buffers():
        vector.copy_(nn.functional.normalize(torch.ones_like(vector), dim=0))
    for _ in range(60):
        layer(torch.zeros(weight.shape[1], dtype=raw.dtype))
    return layer


def matrix_of(layer, inputs, dtype=torch.float32):
    return layer(torch.eye(inputs, dtype=dtype)).T


@SPECTRAL_NORMS
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([2, 1], [1, 2], [1, 1]),
        ([4, 1], [1, 2], [1, 0.6]),  # The model's vectors are wrong for the average.
        ([2, 1], [1, 4], [0.6, 1]),  # The average's old vectors are.
        ([2, 1], [-4, 0], [-1, 0.5]),
    ],
)
def test_spectral_norm_normalizes_the_averaged_weight(spectral_norm, before, after, expected):
    layer = set_weight(spectral_norm(nn.Linear(2, 2, bias=False)), torch.tensor(before).diag())
    ema = EMA(layer, 0.5)
    set_weight(layer, torch.tensor(after).diag())
    ema.update()
    torch.testing.assert_close(matrix_of(ema.module, 2), torch.tensor(expected).float().diag())


@SPECTRAL_NORMS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spectral_norm_stays_at_one_through_training_and_a_resume(spectral_norm, dtype):
    def start():
        torch.manual_seed(0)
        layer = spectral_norm(nn.ConvTranspose1d(3, 5, 2, bias=False, dtype=dtype))
        return layer, EMA(layer, 0.9, module=copy.deepcopy(layer).eval())

    def train(layer, ema, steps):
        for step in steps:
            torch.manual_seed(step)
            [raw] = layer.parameters()
            raw.data.add_(0.1 * torch.randn_like(raw))
            layer(torch.zeros(3, 1, dtype=dtype))
            ema.update()

    unbroken, resumed = start(), start()
    train(*unbroken, range(20))
    for old, new in zip(unbroken, resumed, strict=True):
        new.load_state_dict(old.state_dict())
    for layer, ema in unbroken, resumed:
        train(layer, ema, range(20, 40))
    torch.testing.assert_close(resumed[1].state_dict(), unbroken[1].state_dict(), rtol=0, atol=0)
    ema.module(torch.zeros(3, 1, dtype=dtype))
    matrix = ema.module.weight.transpose(0, 1).flatten(1).float()
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.01)


@SPECTRAL_NORMS
def test_a_new_average_of_spectral_norm_is_the_model(spectral_norm):
    layer = spectral_norm(nn.Linear(4, 3))
    model = nn.Sequential(layer, nn.Linear(3, 4), layer)
    parametrizations.spectral_norm(model[1], "bias")  # It has no vectors.
    torch.testing.assert_close(EMA(model).state_dict(), dict(model.state_dict()), rtol=0, atol=0)


def test_an_orthogonal_weight_stays_orthogonal():
    layer = parametrizations.orthogonal(nn.Linear(3, 3, bias=False))
    ema = EMA(layer, 0.5)
    layer.weight = torch.eye(3).flip(0)  # This moves the parametrization's base point.
    ema.update()
    torch.testing.assert_close(ema.module.weight @ ema.module.weight.T, torch.eye(3))


def test_a_pruned_weight_is_zero_in_the_average_too():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1.0, 3.0]])
    ema = EMA(prune.identity(layer, "weight"), 0.5)
    prune.l1_unstructured(layer, "weight", 1)
    ema.update()
    assert matrix_of(ema.module, 2).tolist() == [[0, 3]]


def holder(name, owner="Block"):
    module = type(owner, (nn.Module,), {})()
    module.register_buffer(name, torch.zeros(2))
    return nn.Sequential(module)


def after_update(model, **options):
    """Return the average's value once the model's only buffer has gone from 0 to 4."""
    ema = EMA(model, 0.5, **options)
    next(model.buffers()).fill_(4)
    ema.update()
    [[saved, _]], [[used, _]] = ema.state_dict().values(), ema.module.buffers()
    assert saved == used
    return saved


@pytest.mark.parametrize(
    ("name", "owner", "expected"),
    [
        ("queue", "MoCo", 4),
        ("attn_masks", "Block", 4),
        ("cos_cached", "Block", 4),
        ("u0", "SNConv2d", 4),
        ("steps", "Block", 4),
        ("embed", "EuclideanCodebook", 4),
        ("weight", "VectorQuantizerEMA", 4),
        ("scale", "FakeQuantize", 4),
        ("center", "DINOLoss", 2),
        ("w_avg", "MappingNetwork", 2),
        ("cosine_mean", "MaskedAutoencoder", 2),
        ("running_var", "QuantizeBatchNorm", 2),
    ],
)
def test_only_statistics_are_averaged(name, owner, expected):
    assert after_update(holder(name, owner)) == expected
    narrow = holder(name, owner).bfloat16()
    assert after_update(narrow, module=copy.deepcopy(narrow)) == expected


def test_the_choice_can_be_overridden():
    assert after_update(holder("center"), buffers={"*.center": "copy", "*": "average"}) == 4
    assert after_update(holder("queue"), buffers={"0.queue": "average"}) == 2
    with pytest.raises(ValueError, match="'centre' .*matches no.*'0.center'"):
        EMA(holder("center"), buffers={"centre": "copy"})
    with pytest.raises(ValueError, match="'average' or 'copy', not True"):
        EMA(holder("center"), buffers={"*": True})
    with pytest.raises(TypeError, match="must be a mapping"):
        EMA(holder("center"), buffers=["*"])


def test_a_buffer_that_gets_an_infinity_later_does_not_become_nan():
    model = holder("bias")
    ema = EMA(model, 0.5)
    for values, expected in ([4, -math.inf], [2, -math.inf]), ([4, -math.inf], [3, -math.inf]):
        model[0].bias.copy_(torch.tensor(values))
        ema.update()
        assert ema.module[0].bias.tolist() == expected


class GrowingScale(nn.Module):
    """As a dynamic rotary embedding does, it recomputes a buffer for a longer sequence."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("scale", torch.ones(1), persistent=False)

    def forward(self, length):
        if length > self.length:
            self.length, self.scale = length, torch.full((1,), 1 / length)
        return self.scale.item()


def test_a_cache_that_the_average_has_filled_for_itself_is_left_alone():
    ema = EMA(GrowingScale())
    for _ in range(2):
        assert ema.module(4) == 0.25
        ema.update()


def test_a_buffer_that_is_registered_later_is_followed():
    model = nn.Sequential(nn.Identity())
    ema = EMA(model, 0.5)
    for value in 2.0, 4.0:
        model[0].register_buffer("center", torch.tensor(value))
        ema.update()
    assert ema.state_dict() == {"0.center": 3}


@pytest.mark.parametrize("first", [None, torch.zeros(1)])
@pytest.mark.parametrize("model_first", [True, False])
def test_a_grown_buffer_loads_before_or_after_the_models(first, model_first):
    model = nn.Module()
    model.register_buffer("center", first)
    ema = EMA(model, 0.5)
    if model_first:
        model.center = torch.full((3,), 4.0)
    ema.load_state_dict({"center": torch.full((3,), 2.0)})
    if not model_first:
        model.center = torch.full((3,), 4.0)
    ema.update()
    assert ema.module.center.tolist() == [3, 3, 3]


def test_tensors_with_a_history_are_copied_wherever_they_are():
    model = nn.Linear(2, 2)
    output = model(torch.ones(2))
    model.outputs = [output, {"loss": (output.sum(),)}]
    model.last = types.SimpleNamespace(posterior=torch.distributions.Normal(output, output.exp()))
    module = EMA(model).module
    assert torch.equal(module.outputs[0], output)
    assert not module.last.posterior.scale.requires_grad
    assert model.outputs[0] is output
    model.outputs[1]["loss"][0].backward()
    assert model.bias.grad.tolist() == [1, 1]


def test_a_model_that_cannot_be_copied_is_told_the_way_out():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="lock.*module="):
        EMA(model)


def test_a_narrow_model_larger_than_the_scratch_memory_is_averaged(monkeypatch):
    monkeypatch.setattr("tk_optim._ema.pairs._BATCH_ELEMENTS", 30)
    torch.manual_seed(0)
    shapes = [(3,), (2, 3, 2, 2), (), (0,), (8, 9), (4, 5), (11,)]
    model = nn.ParameterList(map(torch.randn, shapes)).bfloat16()
    model.to(memory_format=torch.channels_last)
    ema, expected = EMA(model, 0.75), [parameter.detach().float() for parameter in model]
    for mode in True, False:
        for parameter, average in zip(model, expected, strict=True):
            average.lerp_(parameter.data.normal_().float(), 0.25)
        with torch.inference_mode(mode):
            ema.update()
    torch.testing.assert_close(list(ema.module), expected)


def test_an_ema_that_release_0_1_0_pickled_whole_goes_on():
    """The sample is a weight of 1, and its average of 0.5 at a decay of 0.5."""
    path = Path(__file__).parents[1] / "samples/model_and_ema_0.1.0.pt"
    _, ema = torch.load(path, weights_only=False)
    ema.update()
    assert ema.module.weight.item() == 0.75
