"""How the drill reads a script's own files and values."""

import collections
import copy
import logging
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tk_ckpt._drill.outputs import read_outputs
from tk_ckpt._drill.probe.digests import Digests


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("plain.csv", "epoch,loss\n0,0.5\n1,0.25\n", "loss"),
        ("excel.csv", "\ufeffepoch;loss\r\n0;0.5\r\n1;0.25\r\n", "loss"),
        ("titled.csv", "# My run\n\nepoch,loss\n0,0.5\n1,0.25\n", "loss"),
        ("bare.csv", "0,0.5\n1,0.25\n", "column 2"),
        ("notes.tsv", "note\tloss\na,b,c,d\t0.5\ne,f,g\t0.25\n", "loss"),
        (
            "rows.jsonl",
            '{"step": 1, "loss": 0.5}\n\n# Note\n{"step": 2, "loss": 0.25}\n{"st',
            "loss",
        ),
        ("history.json", '[{"loss": 0.5}, {"loss": 0.25}]', "loss"),
    ],
)
def test_every_form_of_table_gives_the_same_column(tmp_path, name, text, column):
    (tmp_path / name).write_text(text, "utf-8", newline="")
    cells = read_outputs(tmp_path, [])[name]
    assert [digest for (key, _, _), digest in cells.items() if key == f"/{column}"] == [
        "=0.5",
        "=0.25",
    ]


LEAVES = [1, 2.5, "text", b"bytes", None, {1, 2}, random.Random(0), np.random.default_rng(0)]
LEAVES += [np.arange(3), np.float32(7), torch.ones(2, dtype=torch.bfloat16), torch.tensor(3), {}]
HOLDERS = [
    lambda item: [0, item],
    lambda item: [*range(2000), item],
    lambda item: collections.deque([(0, item)]),
    lambda item: {"key": item},
    lambda item: {(0, 1): item},
    lambda item: SimpleNamespace(item=item, lock=threading.Lock(), log=logging.getLogger()),
]


@pytest.mark.parametrize("seed", range(10))
def test_digests_tell_any_two_values_apart_at_any_depth_and_no_copy_from_its_original(seed):
    holders = random.Random(seed).choices(HOLDERS, k=3)

    def digests(value):
        for holder in holders:
            value = holder(value)
        return tuple(Digests().of(value).items())

    found = [digests(leaf) for leaf in LEAVES]
    assert len(set(found)) == len(LEAVES)
    assert found == [digests(leaf) for leaf in copy.deepcopy(LEAVES)]


def test_an_object_may_hold_itself():
    node = SimpleNamespace(count=1)
    node.family = [node, node]
    assert Digests().of(node) == {"/count": "=1", "/family/length": "2"}
