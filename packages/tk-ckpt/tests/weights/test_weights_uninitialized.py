"""A load that leaves tensors without values says so, and a sound one does not."""

import copy
import logging
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from weights_support import values_for

from ranks import run_ranks
from tk_ckpt import load_weights


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1 / torch.arange(1.0, 9), persistent=False)


def network():
    layers = {"embed": nn.Embedding(6, 8), "norm": nn.LayerNorm(8), "rotary": Rotary()}
    return nn.Sequential(OrderedDict(**layers, head=nn.Linear(8, 6)))


def on_meta():
    with torch.device("meta"):
        return network()


def emptied(wrap=lambda model: model):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # New memory is then NaN.
    try:
        return wrap(on_meta()).to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(before)


WEIGHTS = values_for(network())


@pytest.fixture
def warned(caplog):
    def load(model, weights=WEIGHTS, **options):
        caplog.clear()
        load_weights(model, weights, strict=True, **options)
        return "".join(text for _, level, text in caplog.record_tuples if level >= logging.WARNING)

    return load


def test_a_buffer_of_nan_is_named_after_a_conversion_or_inside_wrappers(warned):
    for model in emptied(), emptied().bfloat16(), nn.DataParallel(emptied()):
        assert "to_empty(): rotary.inv_freq. Initialize" in warned(model)


def test_a_head_that_is_ignored_or_of_another_shape_is_named(warned):
    expected = "to_empty(): rotary.inv_freq, head.weight, head.bias."
    assert expected in warned(emptied(), drop="head", ignore="head")
    other = WEIGHTS | {"head.weight": torch.ones(2, 8), "head.bias": torch.ones(2)}
    assert expected in warned(emptied(), other, ignore="head")


def test_only_the_emptied_part_of_a_model_is_named(warned):
    model = nn.ModuleDict({"old": network(), "new": emptied()})
    assert "to_empty(): new.rotary.inv_freq." in warned(model, values_for(model))


def test_a_buffer_of_nan_is_named_though_the_weights_were_initialized(warned):
    model = emptied()
    for layer in (model.embed, model.norm, model.head):
        layer.reset_parameters()
    assert "rotary.inv_freq" in warned(model)


def test_a_buffer_that_stays_on_the_meta_device_is_named(warned):
    assert "meta device, or NaN as after to_empty(): rotary.inv_freq." in warned(on_meta())


def test_each_fix_ends_the_warning(warned):
    model = emptied()
    model.rotary.inv_freq.copy_(Rotary().inv_freq)
    assert warned(model) == ""
    model = emptied()
    model.rotary = Rotary()
    assert warned(model) == ""
    assert warned(emptied(), ignore="rotary.inv_freq") == ""
    model = emptied()
    model.rotary.register_load_state_dict_post_hook(lambda module, _: module.inv_freq.fill_(1))
    assert warned(model) == ""


def assigned(folder):
    save_file(WEIGHTS, folder / "file")
    model = network()
    model.load_state_dict(load_file(folder / "file"), assign=True)
    return model


def unpickled(folder):
    torch.save(network(), folder / "file")
    return torch.load(folder / "file", weights_only=False)


def zeroed(_):
    model = network()
    for parameter in model.parameters():
        parameter.data.zero_()
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda _: network(),
        lambda _: network().double(),
        lambda _: copy.deepcopy(network()),
        lambda _: copy.deepcopy(network()).bfloat16(),
        lambda _: copy.deepcopy(network()).half(),
        assigned,
        unpickled,
        zeroed,
    ],
)
def test_a_model_that_has_its_values_gets_no_warning(build, warned, tmp_path):
    assert warned(build(tmp_path), drop="head", ignore="head") == ""


def test_a_model_from_inference_mode_gets_no_warning(warned):
    with torch.inference_mode():
        assert warned(network()) == ""


def wrapped_reports():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (3,))
    sharded = emptied(lambda model: fully_shard(model, mesh=mesh))
    ddp = nn.parallel.DistributedDataParallel
    models = sharded, ddp(emptied()), fully_shard(network(), mesh=mesh), ddp(network())
    return ["inv_freq" in str(load_weights(model, WEIGHTS, strict=True)) for model in models]


def test_under_fsdp_and_ddp_only_an_emptied_model_is_reported():
    assert run_ranks(wrapped_reports, 3) == [[True, True, False, False]] * 3
