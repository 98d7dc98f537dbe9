"""The `adapt` option."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from weights_support import assert_holds, assert_unchanged, prefixed, small_net, tree, values_for

from tk_ckpt import Checkpointer, load_weights


@pytest.mark.parametrize("kind", ["mapping", "arrays", "file", "checkpoint"])
def test_a_function_gets_a_copy_under_the_new_name_and_its_result_is_loaded(kind, tmp_path):
    saved = values_for(small_net(9))
    source = prefixed("module.net.", {name: value.clone() for name, value in saved.items()})
    if kind == "arrays":
        source = {name: value.numpy() for name, value in source.items()}
    elif kind == "file":
        save_file(source, source := tmp_path / "file")
    elif kind == "checkpoint":
        with Checkpointer(tmp_path, {"model": source}) as checkpoints:
            checkpoints.save(1)
        source = tmp_path
    adapt = {"fc.bias": lambda bias: bias[-5:], "fc": lambda weight: weight.mul_(2)[:5]}
    expected = saved | {"fc.weight": 2 * saved["fc.weight"][:5], "fc.bias": saved["fc.bias"][-5:]}
    for _ in range(2):  # The second load shows that the source is unchanged.
        model = small_net(5)
        load_weights(model, source, rename={"net": ""}, adapt=adapt, strict=True)
        assert_holds(model, expected)


def test_a_tied_weight_is_adapted_once_for_all_its_names():
    def language_model(words):
        model = nn.Sequential(nn.Embedding(words, 2), nn.Linear(2, words, bias=False))
        model[1].weight = model[0].weight
        return model

    old, new = language_model(3), language_model(4)
    adapt = {"0.weight": lambda rows: torch.cat([rows, torch.rand(1, 2)])}
    assert len(load_weights(new, old.state_dict(), adapt=adapt, strict=True).loaded) == 2
    assert torch.equal(new[1].weight[:3], old[0].weight)


@pytest.mark.parametrize(
    ("adapt", "error", "message"),
    [
        (torch.neg, TypeError, "`adapt` takes a mapping"),
        ({"b.w": 3}, TypeError, "not callable"),
        ({"c": torch.neg}, ValueError, "'c', which matches no key.*a.w, b.w"),
        ({"b": lambda _: None}, TypeError, "'b.w' returned None"),
        ({"b": lambda tensor: tensor.view(7)}, RuntimeError, "invalid for input of size 2"),
        ({"b": lambda tensor: tensor[:1]}, ValueError, r"b.w: \(1,\) in the source"),
    ],
)
def test_a_bad_function_is_named_and_changes_nothing(adapt, error, message):
    model = tree("a.w", "b.w")
    with assert_unchanged(model), pytest.raises(error, match=message):
        load_weights(model, values_for(model), adapt=adapt, strict=True)
