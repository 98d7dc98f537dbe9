"""groups, no_decay and layer_decay."""

import pytest
import timm.optim
import timm.scheduler
import torch
import torchvision
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tk_optim import build_lr_scheduler, build_optimizer


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(2, 2)
        self.norm = nn.LayerNorm((2, 2))
        self.se_module = nn.Linear(2, 2, bias=False)
        self.head = nn.Linear(2, 2)


def small_vit(**options):
    return timm.models.VisionTransformer(8, 4, embed_dim=8, depth=3, num_heads=1, **options)


def by_name(model, optimizer, key):
    value_of = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: value_of[p] for name, p in model.named_parameters() if p in value_of}


def values(model, key, **config):
    return by_name(model, build_optimizer(model, config), key)


def test_the_first_matching_group_wins():
    groups = [{"match": "head.bias", "lr": 3}, {"match": ["head.*", "se_module.*"], "lr": 2}]
    assert list(values(Net(), "lr", lr=1, groups=groups).values()) == [1, 1, 1, 1, 2, 2, 3]


def test_groups_follow_the_order_of_the_parameters():
    config = {"no_decay": True, "groups": [{"match": "head.*", "lr": 2}]}
    model = Net()
    names = {p: name for name, p in model.named_parameters()}
    groups = build_optimizer(model, config).param_groups
    # Saved optimizers refer to parameters by these positions.
    assert [[names[p] for p in group["params"]] for group in groups] == [
        ["stem.weight", "se_module.weight"],
        ["stem.bias", "norm.weight", "norm.bias"],
        ["head.weight"],
        ["head.bias"],
    ]


def test_no_decay_is_off_unless_asked_for():
    assert set(values(Net(), "weight_decay", weight_decay=0.1).values()) == {0.1}


def test_no_decay_holds_inside_a_group_unless_the_group_means_only_such_parameters():
    groups = [{"match": "head.*", "weight_decay": 2}, {"match": "norm.*", "weight_decay": 3}]
    decays = values(Net(), "weight_decay", weight_decay=1, no_decay=True, groups=groups)
    assert list(decays.values()) == [1, 0, 3, 3, 1, 2, 0]


def test_no_decay_honours_a_nested_models_own_list():
    decays = values(nn.Sequential(small_vit()), "weight_decay", weight_decay=1, no_decay=True)
    assert decays["0.pos_embed"] == decays["0.cls_token"] == 0
    assert decays["0.patch_embed.proj.weight"] == 1


def test_frozen_parameters_are_left_out(caplog):
    model = Net()
    model.stem.requires_grad_(False)
    rates = values(model, "lr", groups=[{"match": "stem.*", "lr": 1}])
    assert list(rates) == [name for name, _ in model.named_parameters()][2:]
    assert "groups[0] has no effect" in caplog.text
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        build_optimizer(model.requires_grad_(False), {})


def test_a_tied_parameter_is_held_once_and_matches_by_either_name():
    model = Net()
    model.head.weight = model.stem.weight
    optimizer = build_optimizer(model, {"groups": [{"match": "head.weight", "lr": 2}]})
    assert by_name(model, optimizer, "lr")["stem.weight"] == 2
    assert sum(len(group["params"]) for group in optimizer.param_groups) == 6


@pytest.mark.parametrize("make", [Net, small_vit])
def test_wrappers_change_nothing(make):
    config = {"layer_decay": 0.5, "no_decay": True, "groups": [{"match": "head.bias", "lr": 2}]}
    model = make()
    expected = build_optimizer(model, config).state_dict()
    model.head = torch.compile(checkpoint_wrapper(model.head), backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert build_optimizer(wrapped, config).state_dict() == expected


@pytest.mark.parametrize("make", [small_vit, lambda: timm.create_model("test_resnet")])
def test_layer_decay_gives_timms_rates_at_once_and_under_the_scheduler(make):
    model = make()
    config = {"lr": 0.1, "weight_decay": 0.05, "layer_decay": 0.75}
    ours = build_optimizer(model, config | {"no_decay": True})
    theirs = timm.optim.create_optimizer_v2(model, "adamw", **config)
    scales = by_name(model, theirs, "lr_scale")
    assert by_name(model, ours, "lr") == {name: 0.1 * scale for name, scale in scales.items()}
    assert by_name(model, ours, "weight_decay") == by_name(model, theirs, "weight_decay")

    curve = {"steps": 8, "warmup_steps": 2, "warmup_lr": 0.01, "lr_min": 0.02}
    mixed = timm.optim.create_optimizer_v2(model, "adamw", **config)
    schedulers = [
        build_lr_scheduler(optimizer, curve | {"policy": "CosineAnnealingWarm"})
        for optimizer in (ours, mixed)
    ]
    reference = timm.scheduler.CosineLRScheduler(
        theirs, 8, lr_min=0.02, warmup_t=2, warmup_lr_init=0.01, t_in_epochs=False
    )
    for step in range(10):
        reference.step_update(step)
        for scheduler in schedulers:
            rates = by_name(model, scheduler.optimizer, "lr")
            assert rates == pytest.approx(by_name(model, theirs, "lr"), rel=1e-12)
            scheduler.step()


def test_layer_decay_works_on_a_plain_model_and_scales_a_groups_rate():
    rates = values(Net(), "lr", lr=1, layer_decay=0.5, groups=[{"match": "se_*", "lr": 8}])
    assert list(rates.values()) == [0.25, 0.25, 0.25, 0.25, 4, 1, 1]


def test_layer_decay_takes_a_stacks_blocks_as_layers():
    with torch.device("meta"):
        rates = values(torchvision.models.resnet18(), "lr", lr=512, layer_decay=0.5)
    assert rates["conv1.weight"] == rates["bn1.weight"] == 1
    assert rates["layer1.0.conv1.weight"] == rates["layer1.0.conv2.weight"] == 2
    assert rates["layer4.0.conv1.weight"] == rates["layer4.0.downsample.0.weight"] == 128
    assert rates["fc.weight"] == 512


def test_layer_decay_finds_the_layers_of_a_backbone_under_a_new_head():
    head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 2))
    rates = values(nn.Sequential(small_vit(num_classes=0), head), "lr", lr=16, layer_decay=0.5)
    names = ["0.pos_embed", "0.blocks.0.norm1.bias", "0.blocks.2.mlp.fc1.bias", "0.norm.bias"]
    assert [rates[name] for name in names] == [1, 2, 8, 8]
    assert {rate for name, rate in rates.items() if name.startswith("1.")} == {16}


def test_layer_decay_that_could_have_no_effect_is_refused():
    with pytest.raises(ValueError, match="layer_decay finds only one layer in Linear"):
        build_optimizer(nn.Linear(2, 2), {"layer_decay": 0.5})
