"""tk_optim on CUDA: the CPU's results, without waiting for the device."""

import contextlib
import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ranks import run_ranks
from tk_optim import EMA, build_lr_scheduler, build_optimizer, clip_grads


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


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
        with no_sync():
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
        with no_sync():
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
