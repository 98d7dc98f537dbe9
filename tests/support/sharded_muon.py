"""tk's Muon on four ranks, against torch's Muon on the whole matrices."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tk_optim import _torch, build_optimizer

# Tall, wide and square; uneven, and with fewer rows than ranks; more of a shape than ranks.
SHAPES = [(24, 8), (8, 24), (16, 16), (10, 6), (2, 40), (36, 2), *[(14, 34)] * 6]


def _layouts(device):
    """Yield a name and a function that shards a list of layers."""
    line = init_device_mesh(device, (4,))
    square = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    three = DeviceMesh(device, [0, 1, 2])

    def fsdp(mesh, **options):
        return lambda layers: [fully_shard(layer, mesh=mesh, **options) for layer in layers]

    def tp(layers):
        for number, layer in enumerate(layers):
            parallelize_module(
                layer, square["tp"], [ColwiseParallel, RowwiseParallel][number % 2]()
            )
        return layers

    yield "fsdp2", fsdp(line)
    yield "hsdp", fsdp(square)
    yield "by columns", fsdp(square["dp"], shard_placement_fn=lambda _: Shard(1))
    yield "tp beside plain layers", lambda layers: tp(layers[:5])
    yield "fsdp2+tp", lambda layers: fsdp(square["dp"])([*tp(layers[:5]), *layers[5:]])
    if device == "cuda":
        yield "offloaded", fsdp(line, offload_policy=CPUOffloadPolicy())
    if three.get_coordinate():
        yield "three ranks", fsdp(three)


def _like(parameter, whole):
    """Return this rank's shard of a tensor, laid out as the parameter is."""
    if not isinstance(parameter, DTensor):
        return whole.clone()
    layout = parameter.device_mesh, parameter.placements
    return distribute_tensor(whole, *layout, src_data_rank=None).to(parameter.device)


def _compare(name, shard, device, options):
    """Return how many matrices this rank orthogonalized."""
    torch.manual_seed(0)
    plain = nn.ModuleList(nn.Linear(*shape[::-1], bias=False) for shape in SHAPES).to(device)
    shard(model := copy.deepcopy(plain))
    theirs = torch.optim.Muon(plain.parameters(), **options)
    ours = build_optimizer(model, {"name": "Muon", **options})
    pairs = list(zip(plain.parameters(), model.parameters(), strict=True))
    with mock.patch.object(_torch, "orthogonalize", wraps=_torch.orthogonalize) as calls:
        for step in range(3):
            for number, (whole, sharded) in enumerate(pairs):
                whole.grad = None if number == step else torch.randn(whole.shape).to(device)
                sharded.grad = None if number == step else _like(sharded, whole.grad)
            theirs.step()
            ours.step()
    for whole, sharded in pairs:
        momenta = theirs.state[whole]["momentum_buffer"], ours.state[sharded]["momentum_buffer"]
        for expected, found in (whole.detach(), sharded.detach()), momenta:
            locals_ = (getattr(t, "_local_tensor", t) for t in (found, _like(sharded, expected)))
            assert torch.equal(*locals_), (name, whole.shape, options)
    return calls.call_count


def check(device):
    """Call it on four ranks."""
    other = {"lr": 0.1, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}
    for name, shard in _layouts(device):
        _compare(name, shard, device, other)
        count = _compare(name, shard, device, {"lr": 0.02})
        if name in ("fsdp2", "hsdp"):  # Each matrix is one rank's work.
            counts = [None] * 4
            dist.all_gather_object(counts, count)
            assert sum(counts) == 3 * (len(SHAPES) - 1), (name, counts)
            assert min(counts) >= 3, (name, counts)
