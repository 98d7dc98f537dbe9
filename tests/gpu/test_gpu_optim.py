"""tk_optim on CUDA: the CPU's results, without waiting for the device."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_costs import no_host_sync
from ranks import run_ranks
from tk_optim import EMA, build_lr_scheduler, build_optimizer, clip_grads


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(5, 1))


def step(model, optimizer):
    """Update with gradients that need no convolution, whose kernels differ by device."""
    for parameter in model.parameters():
        parameter.grad = parameter.detach() - 0.25
    norm = clip_grads(model, 0.5)
    optimizer.step()
    return norm


@pytest.mark.gpus(1)
def test_an_update_never_waits_and_agrees_with_the_cpu():
    results = []
    for device in "cpu", "cuda":
        model = network().to(device, memory_format=torch.channels_last)
        optimizer = build_optimizer(model, {"lr": 0.1, "no_decay": True, "layer_decay": 0.5})
        scheduler = build_lr_scheduler(optimizer, {"policy": "Cosine", "steps": 4})
        ema = EMA(model, 0.5)
        step(model, optimizer)
        with no_host_sync():
            for _ in range(3):
                norm = step(model, optimizer)
                scheduler.step()
                ema.update()
        assert optimizer.param_groups[0]["fused"]
        results.append((norm, ema.state_dict()))
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("value", [2.0**15, math.inf, math.nan])
def test_mixed_dtypes_clip_as_on_the_cpu(order, value):
    results = []
    for device in "cpu", "cuda":
        dtypes = torch.float16, torch.bfloat16, torch.float32
        parameters = [nn.Parameter(torch.zeros(1024, dtype=d, device=device)) for d in dtypes]
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, 2.0**15)
        parameters[0].grad[0] = value
        with no_host_sync():
            norm = clip_grads(parameters, 2**-6, order)
        results.append([norm, *(parameter.grad for parameter in parameters)])
    torch.testing.assert_close(*results, check_device=False, equal_nan=True, rtol=1e-2, atol=0)


@pytest.mark.gpus(1)
def test_channels_last_resumes_from_contiguous_moments_on_the_cpu():
    model = network().to("cuda", memory_format=torch.channels_last)
    optimizer = build_optimizer(model, {})
    step(model, optimizer)
    saved, resumed = copy.deepcopy((optimizer.state_dict(), model))
    for state in saved["state"].values():
        state.update({key: value.cpu().contiguous() for key, value in state.items()})
    fresh = build_optimizer(resumed, {})
    fresh.load_state_dict(saved)
    step(model, optimizer)
    step(resumed, fresh)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.gpus(1)
def test_the_copy_follows_the_model_to_the_gpu_and_a_passed_module_stays():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.zeros_(model.weight)
    emas = {"cuda": EMA(model, 0.75), "cpu": EMA(model, 0.75, module=copy.deepcopy(model))}
    nn.init.ones_(model.cuda().weight)
    for device, ema in emas.items():
        ema.update()
        assert (ema.module.weight.device.type, ema.module.weight.item()) == (device, 0.25)


def train_and_evaluate(sharded):
    model = network()
    if sharded:
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer, ema = build_optimizer(model, {"lr": 0.1}), EMA(model, 0.5)
    for _ in range(2):
        norm = step(model, optimizer)
        ema.update()
        with torch.no_grad():
            output = ema.module(torch.ones(2, 3, 3, 3, device=norm.device))
    return norm.cpu(), output.cpu()


@pytest.mark.gpus(2)
def test_fsdp2_agrees_with_one_process():
    first, second = run_ranks(train_and_evaluate, 2, True, backend="nccl")
    assert torch.equal(first[0], second[0])
    torch.testing.assert_close(first, train_and_evaluate(False), rtol=1e-2, atol=1e-3)  # TF32.


class Operations(TorchDispatchMode):
    """Records each operator that is called, with the addresses of the tensors that it gets."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        first = args[0] if args and isinstance(args[0], list) else args[:1]
        addresses = [item.data_ptr() for item in first if isinstance(item, torch.Tensor)]
        self.calls.append((function.__name__, addresses))
        return function(*args, **kwargs or {})

    def addresses_in_norms(self):
        return [address for name, given in self.calls if "norm" in name for address in given]


def with_gradients_in_a_bucket(offset, dtype=torch.float32):
    """As under DDP's `gradient_as_bucket_view`, behind a parameter of `offset` elements."""
    torch.manual_seed(0)
    sizes = [10, 4096, 12, 1000]
    values = torch.randn(sum(sizes), dtype=dtype)
    bucket = torch.cat([values[:offset], values]).cuda()
    parameters = nn.ParameterList(torch.ones(size, dtype=dtype, device="cuda") for size in sizes)
    for parameter, grad in zip(parameters, bucket[offset:].split(sizes), strict=True):
        parameter.grad = grad
    return parameters


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_clipping_does_not_depend_on_where_the_gradients_lie(dtype, monkeypatch):
    monkeypatch.setattr("tk_optim._clip.norms._GPU_ELEMENTS", 2000)
    results = []
    for offset in range(4):
        parameters = with_gradients_in_a_bucket(offset, dtype)
        addresses = [parameter.grad.data_ptr() for parameter in parameters]
        with no_host_sync(), Operations() as operations:
            norm = clip_grads(parameters, 1)
        # Simulated kernels give the same bits anywhere, so also check the cause.
        assert {address % 16 for address in operations.addresses_in_norms()} == {0}
        assert [parameter.grad.data_ptr() for parameter in parameters] == addresses
        results.append([norm, *(parameter.grad for parameter in parameters)])
    torch.testing.assert_close(results[1:], results[:1] * 3, rtol=0, atol=0)


@pytest.mark.gpus(1)
def test_an_optimizer_that_takes_norms_gets_aligned_gradients():
    parameters = with_gradients_in_a_bucket(1)
    optimizer = build_optimizer(parameters, {"name": "lars", "weight_decay": 0.1})
    with Operations() as operations:
        optimizer.step()
    assert {address % 16 for address in operations.addresses_in_norms()} == {0}


@pytest.mark.gpus(1)
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_bfloat16_is_clipped_to_at_most_the_limit_as_on_the_cpu(size):
    for seed in range(8):
        torch.manual_seed(seed)
        values, results = (50 + 20 * torch.randn(size).abs()).bfloat16(), []
        for device in "cpu", "cuda":
            parameter = nn.Parameter(torch.zeros_like(values, device=device))
            parameter.grad = values.to(device, copy=True)
            with no_host_sync():
                clip_grads(parameter, 33)
            results.append(parameter.grad.double().norm().item())
        assert 32.5 < results[1] <= 33
        assert results[1] == pytest.approx(results[0], rel=1e-2)


@pytest.mark.gpus(1)
@pytest.mark.parametrize(("dtype", "launches"), [(torch.float32, 2), (torch.bfloat16, 3)])
def test_an_ema_update_calls_a_few_operators_however_deep_the_model(dtype, launches):
    ema = EMA(nn.Sequential(*(network() for _ in range(20))).to("cuda", dtype))
    ema.update()
    with no_host_sync(), Operations() as operations:
        ema.update()
    assert sum("empty" not in name for name, _ in operations.calls) == launches


@pytest.mark.gpus(1)
def test_an_ema_of_spectral_norm_and_masks_never_waits_and_agrees_with_the_cpu():
    results = []
    for device in "cpu", "cuda":
        torch.manual_seed(0)
        model = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        model.register_buffer("mask", torch.tensor([0, -math.inf]))
        ema = EMA(model.to(device), 0.5)
        model.parametrizations.weight.original.data.add_(1)
        with no_host_sync():
            ema.update()
        results.append(ema.state_dict())
    torch.testing.assert_close(*results, check_device=False, rtol=1e-2, atol=1e-3)  # TF32.


@pytest.mark.gpus(1)
@pytest.mark.filterwarnings("ignore:.*create_graph=True")
def test_adahessian_resumes_its_generator_on_the_gpu():
    def start():
        torch.manual_seed(0)
        model = nn.Linear(3, 2).cuda()
        return model, build_optimizer(model, {"name": "adahessian", "update_each": 2})

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(3, device="cuda")).square().sum().backward(create_graph=True)
            optimizer.step()

    unbroken, resumed = start(), start()
    train(*unbroken)
    for old, new in zip(unbroken, resumed, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    train(*unbroken)
    train(*resumed)
    torch.testing.assert_close(resumed[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)
