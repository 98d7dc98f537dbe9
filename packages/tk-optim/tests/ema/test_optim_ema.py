"""EMA in one process."""

import copy
import io
import math

import pytest
import torch
from torch import nn

from tk_optim import EMA, freeze_batchnorm


def network():
    return fill(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), 0)


@torch.no_grad()
def fill(model, value):
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.fill_(value)
    return model


def floats(holder):
    tensors = [tensor for tensor in holder.state_dict().values() if tensor.is_floating_point()]
    return {value for tensor in tensors for value in tensor.flatten().tolist()}


def test_float_buffers_are_averaged_and_integer_ones_copied():
    model = network()
    ema = EMA(model, 0.5)
    model[1].running_mean.fill_(4)
    model[1].num_batches_tracked.fill_(3)
    ema.update()
    assert ema.module[1].running_mean.tolist() == [2, 2]
    torch.testing.assert_close(ema.module[1].num_batches_tracked, torch.tensor(3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_the_average_follows_its_formula(dtype):
    torch.manual_seed(0)
    model = nn.Linear(3, 3, dtype=dtype)
    ema, expected = EMA(model, 0.9), model.weight.detach().clone()
    for decay in None, 0.2, None, 1, 0, None:
        model.weight.data.add_(torch.randn(3, 3, dtype=dtype))
        ema.update(decay)
        kept = 0.9 if decay is None else decay
        expected = kept * expected + (1 - kept) * model.weight.detach()
        torch.testing.assert_close(ema.module.weight, expected)


def test_the_copy_is_apart_from_the_model_and_ready_to_evaluate():
    model = freeze_batchnorm(network())
    model(torch.ones(3, 2)).sum().backward()
    module = EMA(model).module
    assert not any(layer.training for layer in module.modules())
    assert not any(p.requires_grad or p.grad is not None for p in module.parameters())
    assert model.training
    assert model[0].weight.requires_grad
    fill(model, 1)
    assert floats(module) == {0}


def test_a_tied_weight_is_averaged_once_and_stays_tied():
    model = fill(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), 0).bfloat16()
    model[1].weight = model[0].weight
    for ema in EMA(model, 0.5), EMA(model, 0.5, module=copy.deepcopy(model)):
        fill(model, 4)
        ema.update()
        assert floats(ema) == floats(ema.module) == {2}
        assert ema.module[0].weight is ema.module[1].weight
        assert list(ema.state_dict()) == list(model.state_dict())


def test_wrappers_are_left_out():
    model = network()
    keys = list(model.state_dict())
    model[0] = torch.compile(model[0], backend="eager")
    model.forward = torch.compile(model.forward, backend="eager")
    ema = EMA(torch.compile(nn.DataParallel(model), backend="eager"), 0.5)
    fill(model, 4)
    ema.update()
    assert list(ema.state_dict()) == list(ema.module.state_dict()) == keys
    assert ema.module(torch.zeros(1, 2)).tolist() == [[2, 2]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_module", [False, True])
def test_a_narrow_model_is_averaged_in_float32_and_resumes_exactly(dtype, own_module):
    def start():
        model = fill(nn.Linear(1, 1, dtype=dtype), 1)
        ema = EMA(model, module=nn.Linear(1, 1, dtype=dtype) if own_module else None)
        fill(model, 2)
        return ema

    unbroken, resumed = start(), start()
    for _ in range(300):
        unbroken.update()
    file = io.BytesIO()
    torch.save(unbroken.state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert floats(resumed.module) == floats(unbroken.module)
    for _ in range(300):
        unbroken.update()
        resumed.update()
    assert floats(resumed) == floats(unbroken)
    assert resumed.state_dict()["weight"].item() == pytest.approx(2 - 0.9999**600, rel=1e-4)
    assert resumed.module.weight.dtype == (dtype if own_module else torch.float32)
    assert resumed.module.weight.item() == pytest.approx(2 - 0.9999**600, rel=4e-3)


def test_a_passed_module_starts_from_the_model_and_keeps_its_mode():
    module = fill(network(), 7)
    assert EMA(network(), module=module).module is module
    assert floats(module) == {0}
    assert module.training


def test_a_deep_copy_of_model_and_ema_goes_its_own_way():
    model = network()
    ema = EMA(model, 0.5)
    other_model, other_ema = copy.deepcopy((model, ema))
    fill(other_model, 4)
    ema.update()
    other_ema.update()
    assert (floats(ema), floats(other_ema)) == ({0}, {2})


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_averaged():
    model = torch.jit.script(network())
    ema = EMA(model, 0.5)
    fill(model, 4)
    ema.update()
    assert floats(ema) == floats(ema.module) == {2}


def rebind(model):
    model[1].running_mean = torch.zeros(2)


def replace_layer(model):
    model[0] = nn.Linear(2, 2)


@pytest.mark.parametrize(
    "change",
    [
        rebind,
        replace_layer,
        lambda model: model.load_state_dict(network().state_dict(), assign=True),
        nn.Module.double,
        nn.Module.bfloat16,
        nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
)
def test_the_average_follows_a_model_whose_tensors_were_replaced(change):
    model = network()
    ema = EMA(model, 0.5)
    ema.update()
    change(model)
    fill(model, 4)
    with torch.inference_mode():
        ema.update()
    ema.update()
    assert floats(ema) == {3}


def test_the_copy_follows_the_model_to_another_device():
    model = network()
    ema = EMA(model)
    model.to("meta")
    ema.update()
    assert {tensor.device.type for tensor in ema.state_dict().values()} == {"meta"}
    fill(model.to_empty(device="cpu"), 3)
    ema.update()
    assert floats(ema) == {3}


def test_decay_zero_starts_afresh_even_from_nan():
    model = fill(nn.Linear(2, 2), math.nan)
    ema = EMA(model)
    fill(model, 3)
    ema.update(0)
    assert floats(ema) == {3}


def test_a_mask_keeps_its_infinities():
    model = nn.Module()
    model.register_buffer("mask", torch.tensor([0, -math.inf, math.inf]))
    ema = EMA(model, 0.5)
    model.mask.copy_(torch.tensor([4, -math.inf, 1]))
    ema.update()
    assert ema.module.mask.tolist() == [2, -math.inf, 1]


def test_a_non_persistent_buffer_is_copied_and_not_saved():
    model = nn.Module()
    model.register_buffer("scale", torch.zeros(1), persistent=False)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    ema = EMA(model, 0.5)
    model.scale, model.cache = torch.ones(1), torch.ones(5)
    ema.update()
    assert (ema.module.scale.tolist(), ema.module.cache.tolist()) == ([1], [0])
    assert ema.state_dict() == {}
    with torch.inference_mode():
        ema.module.cache = torch.full((5,), 2.0)
    ema.update()
    assert ema.module.cache.tolist() == [2] * 5


def test_a_sparse_buffer_is_copied():
    model = nn.Module()
    model.register_buffer("edges", torch.eye(2).to_sparse())
    ema = EMA(model)
    model.edges.mul_(3)
    ema.update()
    assert ema.module.edges.to_dense().tolist() == [[3, 0], [0, 3]]


def test_a_buffer_that_is_filled_later_is_averaged_from_then_on():
    model = nn.Module()
    model.register_buffer("center", None)
    ema = EMA(model, 0.5)
    for value in 2.0, 4.0:
        model.center = torch.full((2,), value, requires_grad=True) * 1
        ema.update()
    assert ema.module.center.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_deepcopy_refuses_is_copied():
    model = nn.utils.weight_norm(nn.Linear(2, 2))
    assert torch.equal(EMA(model).module(torch.ones(2)), model(torch.ones(2)))


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    ema = EMA(network())
    state = fill(network(), 1).state_dict() | {"1.bias": torch.ones(3), "extra": torch.ones(1)}
    del state["0.bias"]
    with pytest.raises(ValueError, match=r"0.bias .*missing.*\[2\].*\[3\].*extra is missing"):
        ema.load_state_dict(state)
    assert floats(ema) == {0}


def test_a_new_head_is_reported():
    model = network()
    ema = EMA(model)
    model[0] = nn.Linear(2, 5)
    with pytest.raises(ValueError, match=r"0.weight is \[2, 2\].*\[5, 2\] in the model"):
        ema.update()


def test_bad_arguments_are_refused_by_name():
    model = network()
    with pytest.raises(ValueError, match="between 0 and 1"):
        EMA(model, 999)
    with pytest.raises(ValueError, match="the model itself"):
        EMA(model, module=model)
    with pytest.raises(ValueError, match="weight is lazy"):
        EMA(nn.LazyLinear(2))
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match=r"1.weight is \[3\]"):
        EMA(model, module=module)
    assert module[1].running_mean.shape == (3,)
