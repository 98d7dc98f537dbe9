"""Each private torch name that the package uses still exists, and means what it did."""

import torch

from ranks import run_ranks
from tk_ckpt import _torch


def _distributed_names():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (3,))
    tensor = distribute_tensor(torch.arange(5), mesh, [Shard(0)])
    shape, offset = _torch.shard_shape_and_offset(tensor.shape, mesh, tensor.placements)
    layer = fully_shard(torch.nn.Linear(1, 1, bias=False), mesh=mesh)
    [record] = _torch.fsdp_parameters(layer)
    assert (record.sharded_param is layer.weight, _torch.unreduced_gradient(record)) == (True, None)
    return _torch.local_shard(tensor).tolist(), tuple(shape), tuple(offset)


def test_the_names_for_shards():
    assert run_ranks(_distributed_names, 3) == [
        ([0, 1], (2,), (0,)),
        ([2, 3], (2,), (2,)),
        ([4], (1,), (4,)),
    ]


def test_a_storage_id_is_shared_by_views_only():
    first, second = torch.empty(0), torch.empty(0)
    assert _torch.storage_id(first) == _torch.storage_id(first[:]) != _torch.storage_id(second)


def test_the_names_for_tensors():
    tensor = torch.ones(2)
    assert _torch.write_count(tensor) == 0
    assert _torch.write_count(tensor.add_(1)) == 1
    assert _torch.negated_view(tensor).tolist() == [-2, -2]


def test_the_names_for_loading_one_module():
    module = torch.nn.BatchNorm1d(1, affine=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.add_module("child", None)
    assert isinstance(module, _torch.NormBase)
    assert _torch.loader_of(type(module)) is _torch.loader_of(_torch.NormBase)
    assert _torch.submodules(module) == {"child": None}
    assert _torch.parameter_slots(module) == {"weight": None, "bias": None}
    assert _torch.buffer_slots(module)["cache"] is module.cache
    assert _torch.non_persistent_buffers(module) == {"cache"}
    state = _torch.own_state(module, "a.") | {"a.running_mean": torch.tensor([3.0])}
    _torch.load_own_state(module, state, "a.", {}, True, [], [], [])
    assert module.running_mean == 3
    assert isinstance(module.load_state_dict({}, strict=False), _torch.IncompatibleKeys)
    module.register_load_state_dict_pre_hook(print)
    assert (len(_torch.load_pre_hooks(module)), len(_torch.load_post_hooks(module))) == (1, 0)


def test_the_names_for_modules():
    layer = torch.nn.BatchNorm1d(1)
    assert all(hasattr(layer, method) for method in _torch.MODULE_STATE_METHODS)
    assert _torch.metadata(layer.state_dict())[""] == {"version": 2}
    assert not _torch.has_state_hooks(layer)
    layer.register_load_state_dict_post_hook(print)
    assert _torch.has_state_hooks(layer)
    handles = layer.register_forward_pre_hook(print), layer.bias.register_hook(print)
    assert list(_torch.hooks_within(layer)) == [(handle.id, print) for handle in handles]


def test_the_names_for_optimizers_schedulers_and_sparse_tensors():
    optimizer = torch.optim.SGD([torch.zeros(1)])
    part = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    chain = torch.optim.lr_scheduler.ChainedScheduler([part])
    optimizer.step()
    others = vars(optimizer).keys() - _torch.OPTIMIZER_ATTRIBUTES
    assert all(name == "step" or name.endswith("_hooks") for name in others)
    assert _torch.takes_step_hooks(optimizer)
    assert not _torch.has_load_hooks(optimizer)
    optimizer.register_load_state_dict_post_hook(print)
    assert _torch.has_load_hooks(optimizer)
    assert _torch.inner_schedulers(chain) == [part]
    assert _torch.inner_schedulers(chain.state_dict()) == [part.state_dict()]
    part.load_state_dict({"_last_lr": [3]})
    assert part.get_last_lr() == part.state_dict()["_last_lr"] == [3]
    twice = torch.sparse_coo_tensor([[1, 1]], [2, 3], check_invariants=True)
    assert [part.tolist() for part in _torch.coo_parts(twice)] == [[[1, 1]], [2, 3]]
