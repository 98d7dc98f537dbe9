"""Generators, paths, enums, records and sparse tensors come back in place or as the live type."""

import argparse
import copy
import dataclasses
import enum
import functools
import json
import random
from collections import deque
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import xxhash
from ckpt_support import (
    Box,
    bits,
    contents,
    folder,
    loaded,
    network,
    restore,
    save,
    train,
    training,
)
from torch import nn

from tk_ckpt import Checkpointer
from tk_ckpt._cli import main

BITS = [np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64]
# Each draw leaves something buffered: a second normal number, or half of a 64-bit word.
GENERATORS = {
    "Random": (random.Random, lambda g: g.gauss()),
    "torch": (
        lambda s: torch.Generator().manual_seed(s),
        lambda g: torch.randn(1, generator=g).item(),
    ),
    "RandomState": (np.random.RandomState, lambda g: g.normal()),
    "RandomState(PCG64)": (lambda s: np.random.RandomState(BITS[1](s)), lambda g: g.normal()),
    "BitGenerator": (np.random.Philox, lambda g: g.random_raw()),
    "SeedSequence": (np.random.SeedSequence, lambda g: g.spawn(1)[0].generate_state(1).item()),
    "spawning": (np.random.default_rng, lambda g: g.spawn(1)[0].random()),
    **{
        kind.__name__: (
            lambda seed, kind=kind: np.random.Generator(kind(seed)),
            lambda g: g.integers(2**31, dtype=np.uint32),
        )
        for kind in BITS
    },
}


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_goes_on_in_place_and_is_rebuilt_where_there_is_none(tmp_path, kind):
    make, draw = GENERATORS[kind]
    old, new, nested = make(1), make(2), make(3)
    draw(old)
    save(tmp_path, {"rng": old, "nested": ({"rng": old},), "later": old, "box": Box(old)})
    state = {"rng": new, "nested": ({"rng": nested},), "later": None, "box": Box()}
    restore(tmp_path, state)
    expected = [draw(old) for _ in range(3)]
    assert state["rng"] is new
    for generator in (new, nested, state["later"], state["box"].value):
        assert [draw(generator) for _ in range(3)] == expected


def test_another_kind_of_generator_is_refused_and_diff_compares_states(tmp_path):
    save(tmp_path / "a", {"rng": np.random.default_rng(0)})
    with pytest.raises(ValueError, match=r"is a Generator\(SFC64\) but was saved as Gen.*PCG64"):
        restore(tmp_path / "a", {"rng": np.random.Generator(np.random.SFC64())})
    for seed, status in ((0, 0), (1, 1)):
        save(tmp_path / "b", {"rng": np.random.default_rng(seed)})
        assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == status


class Phase(enum.Enum):
    WARMUP = "warmup"
    TRAIN = object()


class Mode(enum.IntFlag):
    A = 1
    B = 2


class Score(NamedTuple):
    step: int
    value: float = 0.0

    def doubled(self):
        return 2 * self.value


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    score: Score
    where: Path = Path()


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARMUP
    best: Best | None = None
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.calls = 0

    @functools.cached_property
    def length(self):
        return len(self.history)


def test_records_enums_and_paths_come_back_as_the_scripts_own_types(tmp_path):
    progress = Progress(Phase.TRAIN, Best(Score(3, 0.5), Path("a/é b")), [Score(1), Score(2, 1.5)])
    progress.calls = 7
    values = {
        "keys": {Phase.TRAIN: Mode.A | Mode.B, Score(1): {Mode.B}, Best(Score(2)): Mode(0)},
        "arguments": argparse.Namespace(out=PureWindowsPath("c:/x"), **{"odd-name": Phase.WARMUP}),
        "simple": SimpleNamespace(best=Best(Score(4))),
        "score": Score(5, 0.25),
    }
    save(tmp_path, {"progress": progress, "box": Box(Phase.TRAIN), **values})

    new, arguments = Progress(), argparse.Namespace(out=None)
    history = new.history
    assert new.length == 0
    state = dict.fromkeys(values) | {"progress": new, "arguments": arguments, "box": Box()}
    restore(tmp_path, state)
    assert state["progress"] is new
    assert new.history is history
    assert (new, new.calls, new.length) == (progress, 7, 2)
    assert history[1].doubled() == 3
    assert state["arguments"] is arguments
    assert state["box"].value is Phase.TRAIN
    assert {name: state[name] for name in values} == values
    assert type(state["keys"][Phase.TRAIN]) is Mode


def test_a_frozen_record_is_replaced_and_objects_in_records_load_in_place(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Trainer:
        model: nn.Module
        optimizer: torch.optim.Optimizer
        epoch: int
        best: float

    old = train(training(), [0])
    save(
        tmp_path, {"trainer": Trainer(**old, epoch=3, best=0.5), "by phase": {Phase.TRAIN: Box(1)}}
    )
    new = training(seed=1)
    state = {
        "trainer": (first := Trainer(**new, epoch=0, best=0)),
        "by phase": {Phase.TRAIN: Box()},
    }
    restore(tmp_path, state)
    assert state["trainer"] == Trainer(**new, epoch=3, best=0.5)
    assert first.epoch == 0
    assert bits(contents(new)) == bits(contents(old))
    assert state["by phase"][Phase.TRAIN].value == 1


def test_a_class_that_is_not_at_hand_is_told_and_never_imported(tmp_path, caplog):
    row = dataclasses.make_dataclass("Popen", ["args"], namespace={"__module__": "subprocess"})
    save(tmp_path / "a", {"rows": [row("x")], "level": enum.Enum("Level", "LOW").LOW})
    assert "subprocess" not in (folder(tmp_path / "a", 1) / "manifest.json").read_text()
    with pytest.raises(ValueError, match="'level' was saved as Level.LOW.*top level of the script"):
        restore(tmp_path / "a", {"rows": [], "level": None})
    restore(tmp_path / "a", state := {"rows": []}, skip=["level"])
    assert dataclasses.asdict(state["rows"][0]) == {"args": "x"}
    [message] = caplog.messages
    assert "'rows/0' was saved as a Popen, but no such class is at hand" in message
    save(tmp_path / "b", state)
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--only", "rows"]) == 0


def test_a_record_may_be_renamed_and_a_change_of_its_fields_is_told(tmp_path, caplog):
    def config(name, *fields):
        return dataclasses.make_dataclass(name, fields, slots=True)

    save(tmp_path, {"config": config("Config", "lr", "old")(0.1, 1)})
    restore(tmp_path, {"config": (renamed := config("Settings", "lr", "old")(0, 0))})
    assert (renamed.lr, renamed.old, caplog.messages) == (0.1, 1, [])
    restore(tmp_path, {"config": (changed := config("Config", "lr", "new")(0, 5))})
    assert (changed.lr, changed.new) == (0.1, 5)
    assert "the new ['new'] stay as the script sets them, and the saved ['old'] are" in caplog.text


def test_arrays_sets_and_deques_change_in_place_unless_the_run_replaced_them(tmp_path):
    def run():
        counts, seen, recent, base = np.zeros(3), set(), deque(maxlen=2), np.arange(3)
        state = {"counts": counts, "more": {"seen": seen, "recent": recent}, "order": base}
        with Checkpointer(tmp_path, state) as checkpoints:
            step = checkpoints.restore() + 1
            counts += 1
            seen.add(step)
            recent.append(step)
            state["order"] = base + state["order"]
            checkpoints.save(step)
        return counts.tolist(), seen, list(recent), state["order"].tolist()

    assert [run() for _ in range(3)][-1] == ([3, 3, 3], {1, 2, 3}, [2, 3], [0, 4, 8])


def _sparse(layout, seed):
    dense = torch.rand(4, 6, generator=torch.Generator().manual_seed(seed)).double()
    blocks = {"blocksize": (2, 2)} if layout in (torch.sparse_bsr, torch.sparse_bsc) else {}
    return (dense * (dense > 1 - seed / 10)).to_sparse(layout=layout, **blocks)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize(("saved", "live"), [(3, 8), (3, 0), (0, 3)])
def test_sparse_buffers_and_entries_are_restored_in_place(tmp_path, name, saved, live):
    def state(seed):
        model = network(seed)
        model.register_buffer("adjacency", _sparse(layout, seed))
        return {"model": model, "mask": _sparse(layout, seed)}

    layout = getattr(torch, f"sparse_{name}")
    save(tmp_path, state(saved))
    new = state(live)
    tensors = [new["model"].adjacency, new["mask"]]
    restore(tmp_path, new)
    for tensor in [*tensors, loaded(tmp_path, "mask")]:
        assert tensor.layout == layout
        assert bits(tensor.to_dense()) == bits(_sparse(layout, saved).to_dense())
    with pytest.raises(ValueError, match=rf"shape \(4, 6\) but was saved as \(4, 6\) in .*{name}"):
        restore(tmp_path, {"mask": torch.zeros(4, 6)})


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
def test_an_optimizer_of_sparse_gradients_resumes_exactly(tmp_path, name):
    def state(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(9, 3, sparse=True)
        options = {"momentum": 0.9} if name == "SGD" else {}
        return {
            "model": model,
            "optimizer": getattr(torch.optim, name)(model.parameters(), **options),
        }

    def run(state, steps):
        for step in steps:
            state["optimizer"].zero_grad()
            rows = torch.tensor([step, 1, 1, 7, step, 1])  # Repeats leave the sum uncoalesced.
            (state["model"](rows).sin() * torch.arange(6.0)[:, None]).sum().backward()
            state["optimizer"].step()
        return bits(state["model"].weight)

    run(old := state(0), range(3))
    save(tmp_path, old)
    restore(tmp_path, new := state(1))
    assert run(new, range(3, 8)) == run(old, range(3, 8))


def test_an_optimizers_state_may_hold_what_torch_would_garble(tmp_path):
    old, new = (torch.optim.SGD(network().parameters()) for _ in range(2))
    odd = {"array": np.arange(3), "last": deque([torch.ones(1)], 2), "score": Score(1), "n": 1}
    old.state[old.param_groups[0]["params"][0]] = copy.deepcopy(odd)
    save(tmp_path, {"optimizer": old})
    restore(tmp_path, {"optimizer": new})
    assert bits(new.state_dict()["state"][0]) == bits(odd)
    assert new.state_dict()["state"][0]["last"].maxlen == 2


@pytest.mark.parametrize(
    ("value", "old", "new", "message"),
    [
        (np.random.RandomState(0), '["pos", 624]', '["pos", -99999]', "malformed"),
        (np.random.default_rng(0), '["pool_size", 4]', f'["pool_size", {2**40}]', "malformed"),
        (np.random.default_rng(0), "Generator(PCG64)", "Generator(seed)", "malformed"),
        (Best(Score(1)), '"where"', '"a=print(1)"', "malformed"),
        (Score(1), '"value": 0.0', '"__class__": 0', "malformed"),
        (torch.eye(3).to_sparse(), '"shape": [3, 3]', '"shape": [2, 2]', "sparse.*is invalid"),
        (torch.eye(3).to_sparse(), '"shape": [2, 3]', '"shape": [2, 300]', "malformed"),
    ],
)
def test_an_impossible_value_with_a_right_checksum_is_refused(tmp_path, value, old, new, message):
    save(tmp_path, {"x": value})
    path = folder(tmp_path, 1) / "manifest.json"
    fields = json.loads(path.read_bytes())
    del fields["checksum"]
    assert old in json.dumps(fields)
    body = json.dumps(fields).replace(old, new)[1:].encode()
    path.write_bytes(b'{"checksum": "%s",\n%s' % (xxhash.xxh3_64_hexdigest(body).encode(), body))
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, "x", 1)
