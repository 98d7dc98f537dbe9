"""A fork takes the source's moments and position, and keeps this script's options and schedule."""

import pytest
import torch
from ckpt_support import Box, bits, contents, network, restore, save, train
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

from tk_ckpt import Checkpointer

SCHEDULERS = {
    "Lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "Multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "Step": lambda o: schedulers.StepLR(o, 2, 0.3),
    "MultiStep": lambda o: schedulers.MultiStepLR(o, [1, 5, 7], 0.3),
    "Linear": lambda o: schedulers.LinearLR(o, 1, 0.1, 9),
    "Polynomial": lambda o: schedulers.PolynomialLR(o, 12, 2),
    "Cosine": lambda o: schedulers.CosineAnnealingLR(o, 11),
    "Restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "Cyclic": lambda o: schedulers.CyclicLR(o, 0.001, 0.02, 3),
    "OneCycle": lambda o: schedulers.OneCycleLR(o, 0.03, total_steps=12),
    "SWA": lambda o: SWALR(o, 0.001, anneal_epochs=8),
    "Sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.7)], [3]
    ),
    "Chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.3, 6), schedulers.ExponentialLR(o, 0.7)]
    ),
}
if "state_dict" not in vars(SWALR):
    del SCHEDULERS["SWA"]  # Older torch puts a function in its state, which tk refuses by name.


def _state(schedule=None, lr=0.5, **options):
    model = network()
    groups = [{"params": model[0].parameters(), "lr": lr / 3}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=lr, **options)
    scheduler = {"scheduler": schedule(optimizer)} if schedule else {}
    return {**scheduler, "model": model, "optimizer": optimizer}


def _run(state, steps, *metric):
    """Return the options of each update."""
    seen = []
    for step in steps:
        groups = state["optimizer"].param_groups
        seen.append([(group["lr"], group["betas"], group["weight_decay"]) for group in groups])
        train(state, [step])
        state["scheduler"].step(*metric)
    return seen


def fork(directory, state, source, **options):
    with Checkpointer(directory, state) as checkpoints:
        return checkpoints.fork(source, **options)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("index", range(len(SCHEDULERS)), ids=list(SCHEDULERS))
@pytest.mark.parametrize("source_kind", [0, -1], ids=["same", "other"])
def test_a_fork_has_the_rates_of_a_run_with_its_schedule(tmp_path, caplog, index, source_kind):
    kinds = list(SCHEDULERS.values())
    _run(source := _state(kinds[index + source_kind]), range(5))
    save(tmp_path / "source", source, 5)

    def new():
        return _state(kinds[index], 0.005, betas=(0.8, 0.9), weight_decay=0.2)

    expected = _run(new(), range(9))[5:]
    forked, again = new(), new()
    assert fork(tmp_path / "fork", forked, tmp_path / "source") == 5
    moments = (state["optimizer"].state_dict()["state"] for state in (forked, source))
    assert bits(next(moments)) == bits(next(moments))
    assert _run(forked, range(5, 9)) == expected
    assert fork(tmp_path / "fork", again, tmp_path / "source") == 5
    assert _run(again, range(5, 9)) == expected
    assert not caplog.messages


def _plateau(**options):
    return lambda o: schedulers.ReduceLROnPlateau(o, **{"patience": 1, "factor": 0.5} | options)


def test_a_plateau_schedule_repeats_the_sources_reductions_or_tells(tmp_path, caplog):
    with Checkpointer(tmp_path / "source", source := _state(_plateau())) as checkpoints:
        _run(source, range(6), 1.0)
        checkpoints.save(6)
    expected = _run(_state(_plateau(factor=0.3), 0.005), range(10), 1.0)[6:]
    fork(tmp_path / "a", forked := _state(_plateau(factor=0.3), 0.005), tmp_path / "source")
    assert _run(forked, range(6, 10), 1.0) == expected
    assert not caplog.messages

    _run(late := _state(_plateau()), range(6), 1.0)
    save(tmp_path / "late", late, 6)  # No Checkpointer has seen its first rates.
    for name, schedule, why in [
        ("source", _plateau(patience=3), "the source had another patience"),
        ("source", _plateau(mode="max"), "starts afresh"),
        ("late", _plateau(), "they are unknown"),
    ]:
        fork(tmp_path / why, _state(schedule), tmp_path / name)
        assert why in caplog.messages[-1]


def test_a_skipped_scheduler_starts_at_its_own_step_0_and_a_new_one_must_be_skipped(tmp_path):
    save(tmp_path / "source", train(_state(), range(5)), 5)
    state = _state(SCHEDULERS["Linear"], 0.005)
    with pytest.raises(ValueError, match=r"no entry 'scheduler'.*skip=\['scheduler'\]"):
        fork(tmp_path / "fork", state, tmp_path / "source")
    fork(tmp_path / "fork", state, tmp_path / "source", skip=["scheduler"])
    assert _run(state, range(5, 8)) == _run(_state(SCHEDULERS["Linear"], 0.005), range(3))


def test_a_schedule_that_ends_before_the_source_raises_and_changes_nothing(tmp_path):
    _run(source := _state(SCHEDULERS["Step"]), range(5))
    save(tmp_path / "source", source, 5)
    state = _state(lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=3))
    before = contents(state)
    with pytest.raises(ValueError, match="'scheduler': Tried to step"):
        fork(tmp_path / "fork", state, tmp_path / "source")
    assert bits(contents(state)) == bits(before)


class Homemade(Box):
    def __init__(self, optimizer):
        self.optimizer, self.value = optimizer, optimizer.param_groups[0]["lr"]

    def step(self):
        pass


def test_schedulers_that_a_fork_cannot_set_right_are_told(tmp_path, caplog):
    def two():
        state = _state(SCHEDULERS["Step"])
        return state | {"second": schedulers.ExponentialLR(state["optimizer"], 0.5)}

    def stepped(state):
        for _ in range(4):
            _run(state, [0])
            state["second"].step()
        return state

    save(tmp_path / "two", source := stepped(two()))
    fork(tmp_path / "a", forked := two(), tmp_path / "two")
    assert _run(forked, [0]) == _run(source, [0])
    assert "'scheduler', 'second' drive one optimizer" in caplog.messages[-1]
    save(tmp_path / "homemade", _state(Homemade))
    fork(tmp_path / "b", _state(Homemade), tmp_path / "homemade")
    assert "'scheduler' is a scheduler of an unknown kind" in caplog.messages[-1]
    with pytest.raises(ValueError, match="the saved one gives no count of steps"):
        fork(tmp_path / "c", _state(SCHEDULERS["Step"]), tmp_path / "homemade")


class Counting(torch.optim.SGD):
    """Keeps an estimate and a count in its groups, as Prodigy does."""

    def __init__(self, params, lr, growth):
        super().__init__(params, lr)
        self.defaults |= {"d": 1.0, "growth": growth}
        self.param_groups[0] |= {"d": 1.0, "growth": growth, "label": lr}

    def step(self):
        group = self.param_groups[0]
        group["d"] *= group["growth"]
        group["k"] = group.get("k", 0) + 1


def test_counters_in_groups_are_the_sources_in_a_fork_and_a_restore(tmp_path):
    def state(lr, growth):
        return {"optimizer": Counting(network().parameters(), lr, growth)}

    def group(state):
        return [state["optimizer"].param_groups[0][k] for k in ("lr", "growth", "label", "d", "k")]

    (source := state(0.5, 2))["optimizer"].step()
    save(tmp_path / "source", source)
    fork(tmp_path / "fork", forked := state(0.005, 3), tmp_path / "source")
    restore(tmp_path / "new", restored := state(0.005, 3), fallback=tmp_path / "source")
    assert (group(forked), group(restored)) == ([0.005, 3, 0.005, 2, 1], [0.005, 3, 0.5, 2, 1])


def test_a_fork_may_regroup_drop_and_add_parameters(tmp_path, caplog):
    model = network()
    source = train({"model": model, "optimizer": torch.optim.Adam(model[:2].parameters())}, [0])
    save(tmp_path / "source", source)
    new = network(1)
    groups = [{"params": [new[1].bias, new[3].bias], "lr": 0.5}, {"params": [new[0].weight]}]
    optimizer = torch.optim.Adam(groups)
    fork(tmp_path / "fork", {"model": new, "optimizer": optimizer}, tmp_path / "source")
    moments = source["optimizer"].state
    expected = {0: moments[model[1].bias], 2: moments[model[0].weight]}
    assert bits(dict(sorted(optimizer.state_dict()["state"].items()))) == bits(expected)
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.001]
    assert caplog.messages == [
        "'optimizer' has no saved state for model/3.bias, which start afresh."
    ]


def test_a_torch_save_file_forks_too(tmp_path):
    _run(source := _state(SCHEDULERS["Cosine"]), range(5))
    torch.save(contents(source) | {"step": 5}, tmp_path / "last.pt")
    fork(tmp_path / "fork", forked := _state(SCHEDULERS["Step"], 0.005), tmp_path / "last.pt")
    assert _run(forked, [5]) == _run(_state(SCHEDULERS["Step"], 0.005), range(6))[5:]
