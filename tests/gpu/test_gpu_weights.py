"""load_weights with models and files on GPUs."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ranks import run_ranks
from tk_ckpt import Checkpointer, load_weights, read_checkpoint
from tk_ckpt._weights import undo
from tk_ckpt._weights.formats import mapped


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 67), nn.BatchNorm1d(67), nn.Linear(67, 2))


def assert_equal(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_file_saved_from_a_gpu_loads_without_taking_gpu_memory(
    save, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(mapped, "_PIECE_BYTES", 4096)  # So that the weight is copied in pieces.
    save(network(0).cuda().state_dict(), tmp_path / "file")
    model = network(1).to(device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load_weights(model, tmp_path / "file", strict=True)
    assert torch.cuda.max_memory_allocated() == before
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert_equal(model.state_dict(), network(0).state_dict())


@pytest.mark.gpus(1)
@pytest.mark.parametrize("emptied", [False, True])
def test_only_an_emptied_gpu_model_is_told_of_a_buffer_that_no_file_has(emptied):
    model = copy.deepcopy(network(1))
    model.register_buffer("cache", torch.ones(3), persistent=False)
    model = model.to("meta").to_empty(device="cuda") if emptied else model.cuda()
    if emptied:
        model.cache.fill_(torch.nan)  # As in torch's deterministic mode.
    assert ("cache" in str(load_weights(model, network(0).state_dict()))) == emptied


@pytest.mark.gpus(1)
def test_a_checkpoint_of_a_gpu_model_is_read_onto_the_cpu(tmp_path):
    with Checkpointer(tmp_path, {"model": network(0).cuda()}) as checkpoints:
        checkpoints.save(1)
    weights = read_checkpoint(tmp_path)["model"]
    assert all(tensor.is_cpu for tensor in weights.values())
    assert_equal(weights, network(0).state_dict())


@pytest.mark.gpus(1)
def test_a_failing_hook_leaves_a_gpu_model_unchanged(monkeypatch):
    monkeypatch.setattr(undo, "_MEMORY_BYTES", 1000)  # So that the weight goes through a file.
    model = network(1).cuda()
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        load_weights(model, network(0).state_dict())
    assert_equal(model.state_dict(), network(1).state_dict())


def load_sharded(path):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(1).cuda())
    load_weights(model, path, strict=True)
    whole = {name: parameter.full_tensor() for name, parameter in model.named_parameters()}
    assert_equal(whole, dict(network(0).named_parameters()))


@pytest.mark.gpus(3)
def test_each_gpu_takes_its_shard(tmp_path):
    save_file(network(0).state_dict(), tmp_path / "file")
    run_ranks(load_sharded, 3, tmp_path / "file", backend="nccl")
