"""load_weights with models and files on GPUs."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from ranks import run_ranks
from tk_ckpt import load_weights


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(2048, 4099), nn.BatchNorm1d(4099), nn.Linear(4099, 2))


def assert_equal(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.gpus(1)
@pytest.mark.parametrize("save", [torch.save, save_file])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_file_saved_from_a_gpu_loads_without_taking_gpu_memory(save, device, tmp_path):
    save(network(0).cuda().state_dict(), tmp_path / "file")
    model = network(1).to(device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load_weights(model, tmp_path / "file", strict=True)
    assert torch.cuda.max_memory_allocated() == before
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert_equal(model.state_dict(), network(0).state_dict())


@pytest.mark.gpus(1)
def test_a_failing_hook_leaves_a_gpu_model_unchanged():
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
