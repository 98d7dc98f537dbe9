import argparse

import pytest
from torch import nn

from tk_log import bool_flag, parameter_table


def test_parameter_table_counts_tied_weights_once_and_marks_frozen_ones():
    model = nn.Sequential(nn.Embedding(1000, 4), nn.Linear(4, 1000), nn.LazyLinear(2, bias=False))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    assert parameter_table(model).splitlines() == [
        "name       shape       size",
        "0.weight   (1000, 4)  4,000",
        "1.bias     (1000,)    1,000  frozen",
        "2.weight   lazy           0",
        "total                 5,000",
        "trainable             4,000",
    ]


def test_parameter_table_takes_a_model_without_parameters():
    assert parameter_table(nn.ReLU()).splitlines()[1].split() == ["total", "0"]


def test_bool_flag_reads_each_pair_and_lists_them_for_anything_else(capsys):
    parser = argparse.ArgumentParser()
    parser.add_argument("--amp", type=bool_flag)
    for yes, no in [("on", "OFF"), ("True", "false"), ("yes", "No"), ("1", "0")]:
        assert parser.parse_args(["--amp", yes]).amp is True
        assert parser.parse_args(["--amp", no]).amp is False
    with pytest.raises(SystemExit):
        parser.parse_args(["--amp", "maybe"])
    assert "'maybe' is not one of on/off" in capsys.readouterr().err
