"""A load needs memory for a tensor, not for a second model."""

import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from weights_support import save_legacy, save_shards

from ranks import run_alone
from tk_ckpt import Checkpointer, load_weights

LAYERS, WIDTH = 40, 1024  # 160 MiB, in tensors of 4 MiB.


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def save_checkpoint(weights, folder):
    with Checkpointer(folder, {"model": weights}) as checkpoints:
        checkpoints.save(1)


def extra_memory(path, hook):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, False, "meta") for _ in range(LAYERS)))
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(-1)
    if hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    load_weights(model, path, strict=True)
    extra = megabytes("VmHWM") - before
    assert all((layer.weight == index).all() for index, layer in enumerate(model))
    assert str(path) not in Path("/proc/self/maps").read_text()
    return extra


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("save", "hook"),
    [
        (torch.save, False),
        (save_legacy, False),
        (save_shards, False),
        (save_checkpoint, False),
        (save_file, True),
    ],
)
def test_peak_memory_stays_far_below_a_second_model(save, hook, tmp_path):
    weights = {f"{i}.weight": torch.full((WIDTH, WIDTH), float(i)) for i in range(LAYERS)}
    save(weights, tmp_path / "weights")
    assert run_alone(extra_memory, tmp_path / "weights", hook) < 60
