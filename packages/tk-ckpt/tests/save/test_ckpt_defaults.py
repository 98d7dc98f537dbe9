"""With no option set, a run is saved, and one that would be lost is refused at its first step."""

import copy
import math
import random
import sys
import time
import weakref

import numpy as np
import pytest
import torch
from ckpt_support import (
    Box,
    bits,
    contents,
    loaded,
    rank,
    restore,
    save,
    steps_in,
    train,
    training,
)
from cli_support import files_in
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import forked
from ranks import run_ranks
from tk_ckpt import Checkpointer


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [6, 12, 14]),
        ({"keep_every": 10}, [6, 10, 14]),
        ({"every_steps": 10}, [10, 14]),
        ({"every_seconds": math.inf}, [14]),
    ],
)
def test_it_saves_every_600_seconds_and_the_last_step(tmp_path, monkeypatch, options, expected):
    step = 0
    monkeypatch.setattr(time, "monotonic", lambda: 100 * step)
    with Checkpointer(tmp_path, {}, **options) as checkpoints:
        for step in range(1, 15):
            checkpoints.maybe_save(step)
    assert steps_in(tmp_path) == expected


def test_a_block_that_ends_by_an_error_saves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, {}) as checkpoints:  # noqa: PT012
        checkpoints.maybe_save(1)
        raise ZeroDivisionError
    assert steps_in(tmp_path) == []


def _job(directory, last, wrap=lambda model: model):
    """Train, and then evaluate and draw samples. Return the weights and those samples."""
    random.seed(0), np.random.seed(0)
    state = training(wrap=wrap) | {"noise": torch.Generator().manual_seed(0)}

    def draw():
        numbers = random.random() + np.random.rand() + torch.rand(1)
        return numbers * torch.randn(8, 5, generator=state["noise"])

    with Checkpointer(directory, state) as checkpoints:
        for step in range(checkpoints.restore() + 1, last + 1):
            state["optimizer"].zero_grad()
            state["model"](draw()).square().mean().backward()
            state["optimizer"].step()
            checkpoints.maybe_save(step)
        with torch.no_grad():
            samples = state["model"].eval()(draw())
    assert not state["model"].training
    return bits([samples, draw()])


def _rerun_and_extend(root, wrap=lambda model: model):
    first = _job(root / "run", 5, wrap)
    files = files_in(root / "run")
    assert steps_in(root / "run") == [5]
    assert _job(root / "run", 5, wrap) == first
    assert files_in(root / "run") == files
    assert _job(root / "run", 8, wrap) == _job(root / "unbroken", 8, wrap)


def test_after_a_final_evaluation_a_rerun_changes_nothing_and_an_extension_is_exact(tmp_path):
    _rerun_and_extend(tmp_path)


@pytest.mark.parametrize("draws", [(0, 0, 0), (2, 0, 0), (0, 0, 2), (0, 1, 0), (0, 1, 1)])
def test_numpy_is_saved_as_at_the_last_step_however_seldom_it_is_used(tmp_path, draws):
    """Normal values come in pairs, so every second one leaves the bit generator as it is."""
    np.random.seed(0)
    with Checkpointer(tmp_path, training()) as checkpoints:
        for step, count in enumerate(draws, 1):
            np.random.randn(count)
            checkpoints.maybe_save(step)
        expected = np.random.randn(3).tolist()
    assert restore(tmp_path, training()) == 3
    assert np.random.randn(3).tolist() == expected


def _last_step_on_ranks(root):
    _rerun_and_extend(
        root / "ddp", lambda m: DistributedDataParallel(m, find_unused_parameters=True)
    )
    if hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs that on the CPU.
        _rerun_and_extend(root / "fsdp", fully_shard)
    with Checkpointer(root / "one", state := training()) as checkpoints:
        checkpoints.maybe_save(1)
        if rank() == 2:
            state["model"][0].weight.data.mul_(2)
    return steps_in(root / "one")


def test_so_it_is_on_ranks_and_weights_that_changed_on_one_count_for_all(tmp_path):
    assert run_ranks(_last_step_on_ranks, 3, tmp_path) == [[]] * 3


def test_what_a_counted_epochs_end_has_drawn_stays_drawn(tmp_path):
    def job(directory, epochs):
        state = {"epoch": 0, "noise": torch.Generator().manual_seed(0), "drawn": []}
        with Checkpointer(directory, state) as checkpoints:
            checkpoints.restore()
            while state["epoch"] < epochs:
                checkpoints.maybe_save(state["epoch"] + 1)
                state["drawn"].append(torch.rand(1, generator=state["noise"]).item())
                state["epoch"] += 1
        return state["drawn"]

    job(tmp_path / "run", 2)
    assert job(tmp_path / "run", 4) == job(tmp_path / "unbroken", 4)


def _set_data(state, other):
    for own, new in zip(state["model"].parameters(), other.parameters(), strict=True):
        own.data = new.data


def _swap_and_swap_back(state, other):
    own = copy.deepcopy(state["model"].state_dict())
    state["model"].load_state_dict(other.state_dict())
    state["model"].load_state_dict(own)


@pytest.mark.parametrize(
    ("change", "is_saved"),
    [
        (lambda state, other: state["model"].load_state_dict(other.state_dict()), False),
        (
            lambda state, other: state["model"].load_state_dict(other.state_dict(), assign=True),
            False,
        ),
        (lambda state, other: state["model"][3].bias.data.lerp_(other[3].bias.data, 0.5), False),
        (lambda state, other: state["model"](torch.ones(2, 5)), False),  # BatchNorm's statistics.
        (lambda state, other: state["model"].half(), False),
        (lambda state, other: state.update(model=other), False),
        (lambda state, other: state.pop("optimizer"), False),
        (_set_data, False),
        (_swap_and_swap_back, True),
    ],
)
def test_weights_that_changed_after_the_last_step_are_not_saved(tmp_path, change, is_saved):
    other, state = training(seed=1)["model"], training()
    with Checkpointer(tmp_path, state, every_steps=2) as checkpoints:
        for step in range(1, 4):
            train(state, [step])
            checkpoints.maybe_save(step)
        change(state, other)
    assert steps_in(tmp_path) == [2, 3][: 1 + is_saved]


def test_a_step_below_the_restored_or_the_newest_one_is_refused_at_once(tmp_path):
    save(tmp_path, {}, 100)
    with Checkpointer(tmp_path, {}) as checkpoints:
        with pytest.raises(ValueError, match=r"already has step 100.*not called restore\(\)"):
            checkpoints.maybe_save(1)
        checkpoints.restore()
        with pytest.raises(ValueError, match=r"maybe_save\(1\) is below step 100.*enumerate"):
            checkpoints.maybe_save(1)
    assert steps_in(tmp_path) == [100]


def test_another_jobs_checkpoint_of_the_same_step_is_moved_aside(tmp_path):
    save(tmp_path, {"job": "first"}, 100)
    save(tmp_path, {"job": "second"}, 100, 100)
    with Checkpointer(tmp_path, state := {"job": None}) as checkpoints:
        checkpoints.restore()
        state["job"] += ", resumed"
        checkpoints.save(100)
    assert loaded(tmp_path, "job") == "second, resumed"
    assert [loaded(path, "job") for path in tmp_path.glob("superseded-*")] == ["first"]


def test_what_cannot_be_saved_is_refused_at_the_first_step(tmp_path):
    with (
        Checkpointer(tmp_path, {"batches": Box(x for x in [1])}) as checkpoints,
        pytest.raises(TypeError, match="'batches/value'"),
    ):
        checkpoints.maybe_save(1)


class _Copying(Box):
    def state_dict(self):
        moments = self.value.state_dict()["state"].values()
        return [tensor.bfloat16() for own in moments for tensor in own.values()]


@pytest.mark.parametrize(
    ("entries", "elsewhere", "is_refused"),
    [
        (lambda optimizer: {}, False, True),
        (
            lambda optimizer: {"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 1)},
            False,
            True,
        ),
        (lambda optimizer: {"inside": [{"a": optimizer}]}, False, False),
        (lambda optimizer: {"wrapper": _Copying(optimizer)}, False, False),
        (lambda optimizer: {"optimizer": optimizer}, True, False),
        (lambda optimizer: {"wrapper": _Copying(optimizer)}, True, False),
    ],
)
def test_an_optimizer_that_no_checkpointer_saves_is_refused(
    tmp_path, entries, elsewhere, is_refused
):
    parts = training()
    own, other = {"model": parts["model"]}, {}
    (other if elsewhere else own).update(entries(parts["optimizer"]))
    with Checkpointer(tmp_path / "a", own) as checkpoints, Checkpointer(tmp_path / "b", other):
        checkpoints.maybe_save(0)
        train(parts, [0])
        checkpoints.save(1)
        if is_refused:
            with pytest.raises(
                ValueError, match=r"\(AdamW\) trains 'model/0.weight' but is not in"
            ):
                checkpoints.maybe_save(1)
        else:
            checkpoints.maybe_save(1)


def test_so_is_one_whose_average_still_equals_the_weights(tmp_path):
    model = training()["model"]
    optimizer = torch.optim.ASGD(model.parameters())
    with Checkpointer(tmp_path, {"model": model}) as checkpoints:
        train({"model": model, "optimizer": optimizer}, [0])
        with pytest.raises(ValueError, match=r"\(ASGD\) trains"):
            checkpoints.maybe_save(1)


def test_optimizers_without_moments_or_of_other_models_are_neither_refused_nor_kept(tmp_path):
    model, probe = training()["model"], training()
    plain = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    with Checkpointer(tmp_path, {"model": model}) as checkpoints:
        train(plain, [0]), train(probe, [0])
        checkpoints.maybe_save(1)
        gone = weakref.ref(probe.pop("optimizer"))
        assert gone() is None
    assert restore(tmp_path, fresh := {"model": training(seed=1)["model"]}) == 1
    assert bits(contents(fresh)) == bits(contents({"model": model}))


RESUMES = """
import sys, torch, tk_ckpt
weight = torch.zeros(1, requires_grad=True)
with tk_ckpt.Checkpointer(sys.argv[1], {"weight": weight}, every_steps=10) as checkpoints:
    for step in range(checkpoints.restore() + 1, 13):
        weight.data += 1
        checkpoints.maybe_save(step)
    sys.exit()
"""


def test_a_script_without_logging_prints_its_step_and_the_checks_verdict(tmp_path):
    first, second = (forked.run([sys.executable, "-c", RESUMES, tmp_path]) for _ in range(2))
    assert (first.stdout, first.stderr, second.stdout) == ("", "", "")
    assert second.stderr.splitlines() == [
        f"Restored step 10 from {tmp_path}/step-000000010.",
        "Checked the restart: steps 11, 12 have the same bits as before it.",
    ]
