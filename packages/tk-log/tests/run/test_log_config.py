"""config.json, and the warning when it changes."""

import argparse
import contextlib
import dataclasses
import enum
import json
import math
import os
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from log_support import attempt, python
from omegaconf import OmegaConf

from tk_log import Run

NESTED = {"lr": 0.1, "model": {"widths": [8, 16]}}


@dataclasses.dataclass
class Model:
    widths: tuple = (8, 16)


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    model: Model = dataclasses.field(default_factory=Model)


class Color(enum.Enum):
    RED = "red"


def saved(folder):
    return json.loads((folder / "config.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "config",
    [
        NESTED,
        Config(),
        argparse.Namespace(lr=0.1, model=types.SimpleNamespace(widths=(8, 16))),
        OmegaConf.create({"lr": 0.1, "model": {"widths": [8, 16]}}),
    ],
    ids=lambda config: type(config).__name__,
)
def test_each_kind_of_config_gives_the_same_file(tmp_path, config):
    attempt(tmp_path, [], config=config)
    assert saved(tmp_path) == NESTED


def test_omegaconf_is_resolved_where_it_can_be(tmp_path):
    attempt(tmp_path, [], config=OmegaConf.create({"a": 1, "b": "${a}", "c": "???"}))
    assert saved(tmp_path) == {"a": 1, "b": 1, "c": "???"}
    attempt(tmp_path, [], config=OmegaConf.create({"b": "${nowhere}"}))
    assert saved(tmp_path) == {"b": "${nowhere}"}


def test_values_beyond_json_are_written_plainly_and_give_no_false_warning(tmp_path, caplog):
    pairs = [
        (Path("/data"), "/data"),
        (Color.RED, "red"),
        (torch.bfloat16, "torch.bfloat16"),
        (torch.device("cpu"), "cpu"),
        (np.dtype("int8"), "int8"),
        ({"b", "a"}, ["a", "b"]),
        (math.nan, "nan"),
        (np.float32("-inf"), "-inf"),
        (np.arange(2), [0, 1]),
        (torch.tensor([0.5]), [0.5]),
        ((1, (2,)), [1, [2]]),
        ({1: "a", (2, 3): None}, {"1": "a", "[2, 3]": None}),
        (math.sqrt, "math.sqrt"),
        (Model, f"{__name__}.Model"),
        (object(), "<object object>"),
        ("é\udcff", "é\udcff"),
    ]
    for _ in range(2):
        attempt(tmp_path, [], config={"values": [value for value, _ in pairs]})
    assert saved(tmp_path) == {"values": [plain for _, plain in pairs]}
    assert "differs" not in caplog.text


def test_sets_and_addresses_give_no_false_warning_in_another_process(tmp_path):
    source = (
        "import tk_log; tk_log.Run('run', {'a': set('abcdefg'), 'b': object(), 'c': lambda: 0})"
    )
    for seed in "12":
        result = python(tmp_path, source, env={**os.environ, "PYTHONHASHSEED": seed})
        assert result.returncode == 0
        assert "WARNING" not in result.stderr


def test_a_changed_config_is_told_key_by_key(tmp_path, caplog):
    attempt(tmp_path, [], config={"lr": 0.1, "same": 1, "gone": 2, "model": {"depth": 3, "w": 4}})
    changed = {"lr": 0.2, "same": 1.0, "model": {"depth": 5, "w": 4}, "\x1b[2J": "a\nb"}
    attempt(tmp_path, [], config=changed)
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.getMessage().splitlines()[1:] == [
        "  lr: 0.1 -> 0.2",
        "  gone: 2 -> (not set)",
        "  model.depth: 3 -> 5",
        r'  \x1b[2J: (not set) -> "a\nb"',
    ]
    assert warning.getMessage() in (tmp_path / "train.log").read_text()
    assert saved(tmp_path) == changed


@pytest.mark.parametrize("course", ["refused", "finished", "in the state", "trains"])
def test_the_file_has_a_changed_config_only_if_that_runs(tmp_path, course):
    state, config = attempt(tmp_path, [1], config={"lr": 0.1})[1], {"lr": 0.001}
    with contextlib.suppress(ValueError), Run(tmp_path, config) as run:
        if course == "refused":
            raise ValueError
        run.load_state_dict(state)
        if course == "in the state":
            config["lr"] = 0.1
        run._on_checkpoint("run", "resume", 1)
        if course != "finished":
            run._on_checkpoint("run", "step", 2)
    assert saved(tmp_path) == {"lr": 0.001 if course == "trains" else 0.1}


def test_no_config_leaves_the_last_one(tmp_path, caplog):
    attempt(tmp_path, [], config=NESTED)
    attempt(tmp_path, [])
    assert saved(tmp_path) == NESTED
    assert "WARNING" not in caplog.text


def test_a_damaged_config_file_is_kept_and_does_not_stop_a_restart(tmp_path, caplog):
    (tmp_path / "config.json").write_text("{'lr': 1,}")
    attempt(tmp_path, [], config=NESTED)
    assert "config.json is not valid JSON" in caplog.text
    assert (tmp_path / "config.damaged.txt").read_text() == "{'lr': 1,}"
    assert saved(tmp_path) == NESTED


def test_a_bad_config_is_refused_before_the_folder_is_made(tmp_path):
    loop = {}
    loop["a"] = loop["b"] = loop
    with pytest.raises(ValueError, match="does it contain itself"):
        Run(tmp_path / "run", loop)
    with pytest.raises(TypeError, match="config must be a mapping.*got str"):
        Run(tmp_path / "run", "config.yaml")
    assert not (tmp_path / "run").exists()
