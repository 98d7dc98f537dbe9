"""State whose shape changes in mid-run, and entries that depend on each other."""

import dataclasses
import itertools
import random

import pytest
import torch
from ckpt_support import Box, bits, contents, network, restore, save, train, training
from torch import nn
from torch.optim import lr_scheduler

from tk_ckpt import Checkpointer, PerRank


def _adding(directory, last, make):
    with Checkpointer(directory, state := training()) as checkpoints:
        for step in range(checkpoints.restore() + 1, last + 1):
            train(state, [step])
            if step == 2:
                state["added"] = make()
            checkpoints.save(step)
    return state


@dataclasses.dataclass
class Best:
    weights: torch.Tensor


class Meter:
    def __init__(self):
        self.total = 4


def test_an_entry_that_the_script_adds_in_mid_run_comes_back(tmp_path, caplog):
    for name, make, read in [
        ("number", lambda: 0.5, lambda added: added == 0.5),
        ("record", lambda: [Best(torch.ones(1))], lambda added: added == [Best(torch.ones(1))]),
        ("object", Meter, lambda added: (type(added), added.total) == (Meter, 4)),
        ("marked", lambda: PerRank(7), lambda added: added.obj == 7),
    ]:
        for last in (2, 3, 4):
            assert read(_adding(tmp_path / name, last, make)["added"])
    for state, options in [(training(), {"skip": ["added"]}), ({"model": network()}, {})]:
        restore(tmp_path / "number", state, **options)
        assert "added" not in state
    restore(tmp_path / "new", state := training(), fallback=tmp_path / "number")
    assert ("added" in state, caplog.messages) == (False, [])


def test_an_object_with_a_state_dict_that_is_built_in_mid_run_is_refused(tmp_path, caplog):
    _adding(tmp_path / "run", 3, Box)
    for state in (training(), training() | {"added": None}):
        with pytest.raises(ValueError, match=r"'added' was an object of class Box.*before restore"):
            restore(tmp_path / "run", state)
    assert restore(tmp_path / "run", training() | {"added": Box()}) == 3
    save(tmp_path / "dropped", training() | {"ema": Box()})
    restore(tmp_path / "dropped", training())
    assert ["the run goes on without it" in text for text in caplog.messages] == [True]


def test_a_switch_to_another_class_of_optimizer_in_mid_run_is_refused(tmp_path):
    with Checkpointer(tmp_path, state := training()) as checkpoints:
        state["optimizer"] = torch.optim.SGD(state["model"].parameters())
        checkpoints.save(1)
    with pytest.raises(ValueError, match="saved as SGD, to which the script switched.*Keep both"):
        restore(tmp_path, training())


@pytest.mark.parametrize("live", [None, {}, {"other": Box()}])
def test_an_object_that_the_script_builds_in_mid_run_is_told(tmp_path, caplog, live):
    late = Box(1) if live is None else {"other": 0, **live, "ema": Box(1)}
    save(tmp_path, {"model": network(), "late": late})
    restore(tmp_path, {"model": network(), "late": live})
    [message] = caplog.messages
    assert "was an object of class Box, but state has no object there now" in message


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.empty(0, 2))
        self.register_buffer("center", None)


class HookedQueue(Queue):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)


@pytest.mark.parametrize("kind", [Queue, HookedQueue])
def test_tensors_and_buffers_that_start_empty_take_the_size_that_they_grew_to(tmp_path, kind):
    old, new = kind(), kind()
    old.rows, old.center = torch.rand(3, 2), torch.rand(2)
    save(tmp_path, {"queue": nn.Sequential(old), "bank": old.rows * 2})
    restore(tmp_path, state := {"queue": nn.Sequential(new), "bank": torch.empty(0, 2)})
    assert bits([new.rows, new.center, state["bank"]]) == bits([old.rows, old.center, old.rows * 2])


def _unfreezing(directory, last, how, schedule=None):
    """The script as people write it: what it does at step 2 is never done again."""
    model = network()
    model[0].requires_grad_(False)
    first = model if how == "requires_grad" else model[1:]
    state = {"model": model, "optimizer": torch.optim.AdamW(first.named_parameters(), lr=0.01)}
    if schedule:
        state["scheduler"] = schedule(state["optimizer"])
    with Checkpointer(directory, state) as checkpoints:
        for step in range(checkpoints.restore() + 1, last + 1):
            if step == 2:
                model[0].requires_grad_(True)
                if how == "add_param_group":
                    group = {"params": model[0].named_parameters(), "lr": 0.1}
                    state["optimizer"].add_param_group(group)
                elif how == "rebuild":
                    state["optimizer"] = torch.optim.AdamW(model.parameters())
                if schedule:
                    state["scheduler"] = schedule(state["optimizer"])
            if step == 4:
                model[3].requires_grad_(False)
            train(state, [step])
            if schedule:
                state["scheduler"].step()
            checkpoints.save(step)
    return bits(contents(state))


@pytest.mark.parametrize("how", ["requires_grad", "add_param_group"])
@pytest.mark.parametrize("schedule", [None, lambda o: lr_scheduler.CosineAnnealingLR(o, 9)])
def test_gradual_unfreezing_resumes_exactly_from_every_step(tmp_path, caplog, how, schedule):
    for last in range(1, 6):
        _unfreezing(tmp_path / "killed", last, how, schedule)
    expected = _unfreezing(tmp_path / "whole", 6, how, schedule)
    assert _unfreezing(tmp_path / "killed", 6, how, schedule) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("how", "schedule"),
    [("rebuild", None), ("add_param_group", lambda o: lr_scheduler.LambdaLR(o, lambda step: 1))],
)
def test_unfreezing_that_cannot_be_repeated_is_refused_with_a_recipe(tmp_path, how, schedule):
    _unfreezing(tmp_path, 3, how, schedule)
    with pytest.raises(ValueError, match=r"with all of them, and then only call requires_grad_"):
        _unfreezing(tmp_path, 4, how, schedule)


def test_what_the_script_froze_from_its_start_is_left_to_the_script(tmp_path):
    state = training()
    state["model"][0].requires_grad_(False)
    save(tmp_path, train(state, [1]))
    restore(tmp_path, second_phase := training())
    assert second_phase["model"][0].weight.requires_grad


def test_moments_follow_their_parameters_when_a_set_lists_them_in_another_order(tmp_path, caplog):
    def state(order):
        model = network(width=5)
        parameters = list(model.parameters())
        return {"model": model, "optimizer": torch.optim.Adam([parameters[i] for i in order])}

    save(tmp_path, old := train(state([0, 1, 2, 3, 4]), [0]))
    restore(tmp_path, new := state([4, 3, 1, 2, 0]))
    assert bits(contents(train(new, [1]))["model"]) == bits(contents(train(old, [1]))["model"])
    assert not caplog.messages
    save(tmp_path, train(state([1]), [0]))
    with pytest.raises(ValueError, match="model/0.bias as its parameter 0, and now has another"):
        restore(tmp_path, state([2]))


def test_another_class_of_optimizer_is_told_and_references_to_groups_stay_live(tmp_path, caplog):
    save(tmp_path, train(training(), [0]))
    optimizer = torch.optim.Adam((model := network()).parameters(), lr=0.01)
    group = optimizer.param_groups[0]
    restore(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0] is group
    assert len(optimizer.state) == 6
    assert "'optimizer' was saved as AdamW, and that state now goes into Adam." in caplog.text


class Reader(Box):
    """Its loading looks at other entries, and draws random numbers."""

    def __init__(self, value, look):
        self.value, self.look, self.saw = value, look, None

    def load_state_dict(self, state):
        self.saw, self.value = self.look(), state.pop("value")
        torch.rand(1)


class Sized(Box):
    """Like a loader, it refuses a dataset of another length, which it reaches by a closure."""

    def __init__(self, length):
        self.length = length

    def state_dict(self):
        return {"length": self.length()}

    def load_state_dict(self, state):
        if state["length"] != self.length():
            raise ValueError("another length")


class GlobalGenerator:
    def state_dict(self):
        return {"torch": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"])


def test_an_object_loads_after_one_that_its_loading_code_names(tmp_path):
    class Follower(Box):
        def load_state_dict(self, state):
            self.value = leader.value

    save(tmp_path, {"a": Box(), "b": Box(5)})
    restore(tmp_path, {"a": (follower := Follower()), "b": (leader := Box())})
    assert follower.value == 5


def _entangled(n):
    model, rows, buffer, rng = network(n), [0] * n, Box([0] * n), random.Random(n)
    weight = torch.full((1,), n)
    return {
        "a rng": GlobalGenerator(),
        "b reader": Reader(n, lambda: (model[0].bias.tolist(), len(rows), weight.item())),
        "c drawing": Reader(n, rng.random),
        "d by attribute": Reader(n, buffer.state_dict),
        "e sized": Sized(lambda: len(buffer.value)),
        **{"model": model, "rows": rows, "weight": weight, "rng": rng, "z buffer": buffer},
    }


def test_objects_see_the_entries_that_they_depend_on_restored_in_any_order(tmp_path):
    save(tmp_path, old := _entangled(3))
    expected = [old["b reader"].look(), {"value": [0] * 3}, torch.rand(1), old["rng"].random()]
    for seed in range(8):
        new = _entangled(1)
        restore(tmp_path, dict(random.Random(seed).sample(list(new.items()), len(new))))
        saw = [new["b reader"].saw, new["d by attribute"].saw]
        assert [*saw, torch.rand(1), new["rng"].random()] == expected


def test_a_late_failure_takes_back_data_tensors_groups_and_objects(tmp_path, caplog):
    def state(n):
        made = _entangled(n)
        made["model"][0].requires_grad_(False)
        optimizer = torch.optim.SGD(made["model"][3].parameters(), momentum=0.5)
        return made | {"optimizer": optimizer, "count": n, "zz": Sized(lambda: n), "set": {n}}

    with Checkpointer(tmp_path, old := state(3)) as checkpoints:
        old["model"][0].requires_grad_(True)
        old["optimizer"].add_param_group({"params": old["model"][0].parameters()})
        checkpoints.save(1)
    new = state(1)

    def snapshot():
        flags = [p.requires_grad for p in new["model"].parameters()]
        return bits(contents(new | {"rng": new["rng"].getstate()})), flags

    before = snapshot()
    with pytest.raises(ValueError, match="'zz': another length"):
        restore(tmp_path, new)
    assert snapshot() == before
    assert not caplog.messages


def test_two_entries_that_start_as_one_tensor_give_one_result_in_either_order(tmp_path):
    save(tmp_path, {"a": torch.ones(1), "b": torch.full((1,), 2.0)})
    for names in itertools.permutations("ab"):
        restore(tmp_path, state := dict.fromkeys(names, shared := torch.zeros(1)))
        assert (state["a"].item(), state["b"].item(), shared.item()) == (1, 2, 1)
