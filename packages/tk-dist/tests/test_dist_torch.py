"""The private names of torch that tk-dist uses exist, and do what it expects."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ranks import run_ranks
from tk_dist import _torch


def use_each():
    group, layer, calls = dist.group.WORLD, nn.BatchNorm1d(1), []
    assert _torch.never_compiled(lambda: 7)() == 7
    assert _torch.own_buffers(layer)["running_mean"] is layer.running_mean
    _torch.add_each(totals := [torch.ones(1)], [torch.ones(1)])
    _torch.scale_each(totals, 3.0)
    assert totals[0] == 6
    assert _torch.write_count(totals[0]) == 2
    assert _torch.timeout_of(group, "cpu") > timedelta(0)
    assert callable(dist.distributed_c10d._abort_process_group)

    # An override whose name torch has dropped would never be called.
    private = {name for name in vars(_torch.ExtensibleDDP) if name[0] == "_" and name[1] != "_"}
    assert private - {"_abc_impl"} == {"_pre_forward", "_distributed_broadcast_coalesced"}
    assert all(hasattr(DistributedDataParallel, name) for name in private)

    def hook(state, bucket):
        _torch.after_backward(lambda: calls.append("after backward"))
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model = _torch.ExtensibleDDP(layer)
    model.before_forward = lambda: calls.append("before forward")
    model.check_comm_hook(hook)
    model.set_bucket_hook(None, hook)
    model(torch.randn(2, 1)).sum().backward()
    model.copy_buffers_from_rank_0()
    assert calls == ["before forward", "after backward"]
    assert not model.has_joined


def use_those_of_fsdp2():
    layer = fully_shard(nn.Linear(2, 3), mesh=init_device_mesh("cpu", (1,)))
    [unit] = _torch.fsdp_units(layer)
    weight, bias = unit.parameters
    assert (unit.reduces, unit.waits_for_gradients, unit.groups[0].size()) == (True, True, 1)
    assert (weight.padded_length, bias.shard_shape, bias.shard_dim) == (6, (3,), 0)
    assert weight.gathered is weight.held_gradient is None
    assert weight.as_dtensor(torch.ones(3, 2)).placements == layer.weight.placements
    unit.hook(print, print)
    unit.unhook()
    assert _torch.chunk_cat([torch.ones(3)], 2).tolist() == [[1, 1], [1, 0]]


def test_each_private_name_of_fsdp2_exists():
    run_ranks(use_those_of_fsdp2, 1)


def test_each_private_name_exists():
    run_ranks(use_each, 1)
