"""A config means the same however it is written, and a wrong one is refused by name."""

import argparse
import copy
import dataclasses
import json
import types
from collections import namedtuple

import numpy as np
import pytest
import yaml
from easydict import EasyDict
from omegaconf import OmegaConf
from torch import nn

from tk_optim import build_lr_scheduler, build_optimizer, schedule

OPTIMIZER = {
    "name": "AdamW",
    "lr": 0.001,
    "weight_decay": 0.05,
    "betas": (0.0, 0.95),
    "amsgrad": False,
    "no_decay": True,
    "groups": [{"match": "1.*", "lr": 0.01, "betas": (0.5, 0.9)}],
}
OPTIMIZER_YAML = """
name: adamw
lr: 1e-3
weight_decay: 5e-2
betas: [0, 95e-2]
amsgrad: "false"
no_decay: "true"
layer_decay: None
groups:
  - {match: "1.*", lr: 1e-2, betas: "(0.5, 0.9)"}
"""
SCHEDULER = {"milestones": [1, 2.5], "gamma": 0.5, "warmup_epochs": 0.5, "warmup_lr": 1e-5}
SCHEDULER_YAML = "{milestones: '1, 2.5', gamma: 5e-1, warmup_epochs: .5, warmup_lr: 1e-5}"


def as_argparse(config):
    parser = argparse.ArgumentParser()
    arguments = []
    for key, value in config.items():
        if key == "groups":
            parser.add_argument("--groups", type=json.loads)
            arguments += ["--groups", json.dumps(value)]
        else:
            many = isinstance(value, list | tuple)
            parser.add_argument(f"--{key}", nargs="+" if many else None)
            arguments += [f"--{key}", *map(str, value if many else [value])]
    parser.add_argument("--momentum")
    parser.add_argument("--steps")
    return parser.parse_args(arguments)


def as_interpolations(config):
    return OmegaConf.create({"a": config, "b": {key: f"${{a.{key}}}" for key in config}}).b


def as_numpy(config):
    convert = {float: np.float64, bool: np.bool_, tuple: np.array}
    return {key: convert.get(type(value), lambda v: v)(value) for key, value in config.items()}


FORMS = {
    "argparse": as_argparse,
    "easydict": EasyDict,
    "omegaconf": as_interpolations,
    "numpy": as_numpy,
    "read-only": types.MappingProxyType,
    "dataclass": lambda config: dataclasses.make_dataclass("C", config, slots=True)(**config),
    "namedtuple": lambda config: namedtuple("C", config)(**config),
    "class attributes": lambda config: type("C", (), config)(),
}


def model():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def result(optimizer_config, scheduler_config):
    optimizer = build_optimizer(model(), optimizer_config)
    scheduler = build_lr_scheduler(optimizer, scheduler_config, 4)
    states = []
    for _ in range(12):
        states.append(optimizer.state_dict())
        scheduler.step()
    return repr(states)  # Which tells a list from a tuple, and NumPy's floats from Python's.


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_kind_of_config_gives_the_same_state(form):
    assert result(form(OPTIMIZER), form(SCHEDULER)) == result(OPTIMIZER, SCHEDULER)


@pytest.mark.parametrize("read", [yaml.safe_load, OmegaConf.create])
def test_yaml_gives_the_same_state_and_is_not_changed(read):
    configs = read(OPTIMIZER_YAML), read(SCHEDULER_YAML)
    before = copy.deepcopy(configs)
    assert result(*configs) == result(OPTIMIZER, SCHEDULER)
    assert configs == before


def test_text_options_stay_text_and_counts_stay_ints():
    config = {"name": "lbfgs", "line_search_fn": "strong_wolfe", "max_iter": "5", "max_eval": "7"}
    group = build_optimizer(model(), config).param_groups[0]
    assert repr([group[key] for key in list(config)[1:]]) == "['strong_wolfe', 5, 7]"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"weight_dacay": 0}, "'weight_dacay'.*'weight_decay'"),
        ({"learning_rate": 1}, "'learning_rate'.*The keys are .*'lr'"),
        ({"LR": 1}, "'LR'.*'lr'"),
        ({"momentum": 0.9}, "'momentum' in the config of AdamW"),
        ({"name": "AdmW"}, "Unknown optimizer 'AdmW'"),
        ({"name": "lyon"}, "'lyon'.*list_optimizers"),
        ({"name": "lion", "eps": 1e-8}, "'eps' in the config of lion"),
        ({"lr": "0,001"}, "lr must be a number.*'0,001'"),
        ({"lr": True}, "lr must be a number"),
        ({"lr": "nan"}, "lr must be a number"),
        ({"betas": 0.9}, "betas takes 2 numbers"),
        ({"no_decay": ["bias"]}, "no_decay must be true or false"),
        ({"layer_decay": 0}, "layer_decay must be above 0"),
        ({"groups": {"match": "*"}}, "groups must be a list"),
        ({"groups": [{"lr": 1}]}, r"groups\[0\] needs 'match'"),
        ({"groups": [{"macth": "*"}]}, "needs 'match'.*'macth'"),
        ({"groups": [{"match": "*", "lr": -1}]}, "lr must be finite and at least 0"),
        ({"groups": [{"match": "1."}]}, r"'1\.' .*matches no parameter.*whole name"),
        ({"groups": [{"match": []}]}, r"groups\[0\] needs 'match'"),
    ],
)
def test_a_wrong_optimizer_config_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(model(), config)


@pytest.mark.parametrize(
    ("config", "steps_per_epoch", "message"),
    [
        ({}, 4, "needs 'milestones'"),
        ({"milestone": [1]}, 4, "'milestone'.*'milestones'"),
        ({"polcy": "Cosine", "lr_min": 0}, 4, "'polcy'.*'policy'"),
        ({"policy": "cosin"}, 4, "'cosin'.*'Cosine'"),
        ({"policy": "Cosine"}, 4, "needs 'epochs', or else 'steps'"),
        ({"policy": "Cosine", "steps": 4, "min_lr": 0}, 4, "'min_lr'.*The keys are .*'lr_min'"),
        ({"policy": "Cosine", "steps": 4, "gamma": 0.1}, 4, "'gamma' in the config of Cosine"),
        ({"policy": "Cosine", "epochs": 2}, None, "pass steps_per_epoch"),
        ({"policy": "Cosine", "epochs": 2}, 0, "steps_per_epoch is 0"),
        ({"policy": "Cosine", "epochs": 2, "steps": 9}, 4, "epochs=2 and steps=9 disagree"),
        ({"policy": "Cosine", "steps": 0}, 4, "at least one step"),
        ({"policy": "Cosine", "steps": 2.5}, 4, "steps must be a whole number"),
        ({"policy": "Cosine", "steps": 4, "warmup_epochs": 2}, 4, "warmup of 8 steps.*run of 4"),
        ({"policy": "WarmupStableDecay", "steps": 4}, 4, "needs 'decay_epochs'"),
        ({"policy": "WarmupStableDecay", "steps": 4, "decay_steps": 5}, 4, "do not fit"),
    ],
)
def test_a_wrong_schedule_is_refused_by_name(config, steps_per_epoch, message):
    with pytest.raises(ValueError, match=message):
        schedule(config, 1, steps_per_epoch)


@pytest.mark.parametrize("config", [None, "adamw", 1e-3, [("lr", 1)]])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(TypeError, match="mapping or a namespace"):
        build_optimizer(model(), config)


def test_parameters_in_place_of_the_model_are_refused():
    with pytest.raises(TypeError, match="model itself"):
        build_optimizer(model().parameters(), {})
