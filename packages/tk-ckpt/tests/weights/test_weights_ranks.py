"""Models that are wrapped or sharded over real ranks."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from weights_support import assert_holds, values_for

from ranks import run_ranks
from tk_ckpt import Checkpointer, load_weights


def network():
    torch.manual_seed(0)
    # Five rows split unevenly over three ranks, and two rows leave a rank without any.
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2), nn.Linear(2, 2))
    return model.eval()


def gathered(model):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value.clone()
        for name, value in model.state_dict().items()
    }


def assert_gathers_to(model, weights):
    torch.testing.assert_close(gathered(model), weights, rtol=0, atol=0)


@torch.no_grad()
def assert_computes_like(model, reference):
    if hasattr(torch.cpu.Stream, "record_event"):  # torch 2.6 cannot run FSDP2 on a CPU.
        assert torch.equal(model(torch.ones(2, 4)), reference(torch.ones(2, 4)))


def load_ddp_and_fsdp(path):
    from torch.distributed.fsdp import fully_shard

    weights, reference = values_for(network()), network()
    reference.load_state_dict(weights)
    wrapped = nn.parallel.DistributedDataParallel(network())
    assert load_weights(wrapped, path, strict=True).loaded == list(weights)
    assert_holds(wrapped.module, weights)

    mesh = init_device_mesh("cpu", (3,))
    model = network()
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_computes_like(model, network())  # Leaves the root's parameters gathered.
    for rank in range(3):  # One rank at a time: a collective would hang.
        if rank == dist.get_rank():
            load_weights(model, path, strict=True)
        dist.barrier()
    assert_computes_like(model, reference)
    assert_gathers_to(model, weights)

    with Checkpointer(path.parent / "run", {"model": model}) as checkpoints:
        checkpoints.save(1)
    other = fully_shard(network(), mesh=mesh)
    load_weights(other, path.parent / "run", strict=True)
    assert_gathers_to(other, weights)

    model.register_load_state_dict_post_hook(lambda *_: None)
    with pytest.raises(ValueError, match="strict"):
        load_weights(model, values_for(network(), 1), drop="3", strict=True)
    assert_gathers_to(model, weights)

    for other in (network(), fully_shard(network(), mesh=mesh)):
        load_weights(other, model.state_dict(), strict=True)
        assert_gathers_to(other, weights)

    with torch.device("meta"):
        empty = network()
    with pytest.raises(ValueError, match="to_empty"):
        load_weights(fully_shard(empty, mesh=mesh), path)
    load_weights(empty.to_empty(device="cpu"), path, strict=True)
    assert_computes_like(empty, reference)
    assert_gathers_to(empty, weights)


def test_ddp_and_fsdp_models_load_on_three_ranks(tmp_path):
    save_file(values_for(network()), tmp_path / "file")
    run_ranks(load_ddp_and_fsdp, 3, tmp_path / "file")

    def halve(module, state, *_):
        state["0.weight"] = state["0.weight"] / 2

    # Their sharded checkpoint loads in one process, and hooks see whole tensors.
    model, weights = network(), values_for(network())
    load_weights(model, tmp_path / "run", strict=True)
    assert_holds(model, weights)
    model.register_load_state_dict_pre_hook(halve)
    load_weights(model, tmp_path / "run", strict=True)
    assert_holds(model, weights | {"0.weight": weights["0.weight"] / 2})


def load_on_two_axes():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def layers():
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4))

    weights = values_for(layers())
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    split = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    both = fully_shard(parallelize_module(layers(), mesh["tensor"], split), mesh=mesh["data"])
    for model in (both, fully_shard(layers(), mesh=mesh)):
        load_weights(model, weights, strict=True)
        assert_gathers_to(model, weights)


def test_tensor_parallel_and_hybrid_sharded_models_load():
    run_ranks(load_on_two_axes, 4)
