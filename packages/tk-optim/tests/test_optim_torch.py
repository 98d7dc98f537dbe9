"""Each private torch name that the package uses still exists, and means what it did."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from ranks import run_ranks
from tk_optim import _torch
from tk_optim._common.wrappers import is_fsdp, original_class, slots, unwrap


def test_the_names_for_modules():
    layer = nn.utils.parametrizations.spectral_norm(nn.Conv1d(1, 1, 1))
    layer.register_buffer("cache", torch.zeros(1), persistent=False)
    layer.register_forward_pre_hook(print)
    assert isinstance(layer, _torch.Conv)
    assert isinstance(nn.SyncBatchNorm(1), _torch.BatchNorm)
    parameters, buffers, children = _torch.registries(layer)
    assert (list(parameters), list(buffers)) == (["bias"], ["cache"])
    assert [name for name, slot in slots(layer).items() if not slot.is_saved] == ["cache"]
    assert _torch.forward_pre_hooks(layer) == [print]
    norm = children["parametrizations"].weight[0]
    assert isinstance(norm, _torch.SpectralNorm)
    assert tuple(dict(norm.named_buffers())) == _torch.SINGULAR_VECTORS
    before = _torch.versions(layer)
    nn.init.zeros_(layer.bias)
    assert before != _torch.versions(layer) == _torch.versions(layer)
    _torch.map_tensors(layer, torch.Tensor.double)
    assert layer.cache.dtype == layer.bias.dtype == torch.float64
    assert _torch.is_compiled(torch.compile(layer.forward, backend="eager"))
    assert not _torch.is_compiled(layer.forward)


def test_the_multi_tensor_kernels():
    tensors = [torch.zeros(1)]
    _torch.foreach_copy_(tensors, [torch.ones(1)])
    _torch.foreach_lerp_(tensors, [torch.full((1,), 3.0)], 0.5)
    _torch.foreach_mul_(tensors, 3)
    assert _torch.foreach_norm(_torch.foreach_mul(tensors, -2))[0] == 12


def test_the_names_for_optimizers():
    weight, calls = torch.zeros(1), []
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.register_step_pre_hook(lambda *_: calls.append(weight.item()))
    optimizer.register_step_post_hook(lambda *_: calls.append(weight.item()))
    weight.grad = torch.ones(1)
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        _torch.step_without_global_hooks(optimizer)
    assert calls == [0, -1]
    for when in "state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post":
        getattr(optimizer, f"register_{when}_hook")(print)
        assert _torch.hooks(optimizer, when) == [print]


def _wrappers():
    layer = nn.Linear(1, 1)
    wrapped = nn.parallel.DistributedDataParallel(nn.DataParallel(checkpoint_wrapper(layer)))
    assert unwrap(torch.compile(wrapped, backend="eager")) is layer

    first, second, policy = nn.Linear(1, 1), nn.Linear(1, 1), MixedPrecisionPolicy(torch.bfloat16)
    before = set(vars(first))
    fully_shard([first, second], mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    assert (is_fsdp(first), is_fsdp(layer), original_class(first)) == (True, False, nn.Linear)
    assert _torch.fsdp_call(first) == _torch.fsdp_call(second)
    assert _torch.fsdp_call(first)[1] == policy
    assert type(_torch.local(first.weight)) is not type(first.weight)
    return [key for key in set(vars(first)) - before if not key.startswith(_torch.FSDP_ATTRIBUTES)]


def test_the_names_for_wrappers_and_fsdp2():
    assert run_ranks(_wrappers, 1) == [[]]
