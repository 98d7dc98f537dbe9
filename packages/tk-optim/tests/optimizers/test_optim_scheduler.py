"""The curves, and resuming them."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.scheduler import CosineLRScheduler

from tk_optim import build_lr_scheduler, schedule

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)
WARMUP = {"warmup_steps": 2, "warmup_lr": 0.5}
CURVES = [
    ({"milestone_steps": [5, 3], "gamma": 0.5}, [0.5, 0.75, 1, 0.5, 0.5, 0.25, 0.25, 0.25]),
    ({"policy": "constant", "epochs": 3}, [0.5, 0.75, 1, 1, 1, 1, 1, 1]),
    ({"policy": "Linear", "steps": 6, "lr_min": 0.2}, [0.5, 0.75, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
    ({"policy": "Cosine", "epochs": 2.5, "steps": 5}, [0.5, 0.75, 1, 0.75, 0.25, 0, 0, 0]),
    (
        {"policy": "CosineAnnealingWarm", "epochs": 3},
        [0.5, 0.75, 0.75, 0.5, 0.25, (2 - math.sqrt(3)) / 4, 0, 0],
    ),
    (
        {"policy": "WarmupStableDecay", "epochs": 3, "decay_epochs": 1, "lr_min": 0.2},
        [0.5, 0.75, 1, 1, 1, 0.6, 0.2, 0.2],
    ),
]


def sgd(*rates):
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])


def current(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def run(scheduler, steps):
    """Return the first group's rate at each update."""
    rates = []
    for _ in range(steps):
        assert scheduler.get_last_lr() == current(scheduler.optimizer)
        rates.append(scheduler.get_last_lr()[0])
        scheduler.step()
    return rates


@pytest.mark.parametrize(("config", "expected"), CURVES)
def test_each_policy_follows_its_formula(config, expected):
    assert run(build_lr_scheduler(sgd(1), config | WARMUP, 2), 8) == pytest.approx(expected)
    function = pickle.loads(pickle.dumps(schedule(config | WARMUP, 1, 2)))
    assert [function(step) for step in range(8)] == pytest.approx(expected)


@quick
@given(st.integers(1, 20), st.integers(0, 9), st.floats(0, 0.1), st.floats(0, 0.1), st.booleans())
def test_the_cosines_are_timms_at_every_step(length, warmup, first, last, after_warmup):
    ours, theirs = sgd(0.7, 0.1), sgd(0.7, 0.1)
    config = {"steps": warmup + length, "warmup_steps": warmup, "warmup_lr": first, "lr_min": last}
    config["policy"] = "Cosine" if after_warmup else "CosineAnnealingWarm"
    scheduler = build_lr_scheduler(ours, config)
    reference = CosineLRScheduler(
        theirs,
        length if after_warmup else warmup + length,
        lr_min=last,
        warmup_t=warmup,
        warmup_lr_init=first,
        warmup_prefix=after_warmup,
        t_in_epochs=False,
    )
    for step in range(warmup + length + 2):
        reference.step_update(step)
        assert current(ours) == current(theirs)
        scheduler.step()


@quick
@given(st.lists(st.integers(0, 6), max_size=4), st.floats(0.01, 2), st.integers(1, 3))
def test_multistep_is_torchs_at_every_step(milestones, gamma, steps_per_epoch):
    ours, theirs = sgd(0.7, 0.1), sgd(0.7, 0.1)
    config = {"milestones": milestones, "gamma": gamma}
    scheduler = build_lr_scheduler(ours, config, steps_per_epoch)
    reference = torch.optim.lr_scheduler.MultiStepLR(theirs, **config)
    for _ in range(8):
        for _ in range(steps_per_epoch):
            assert current(ours) == current(theirs)
            scheduler.step()
        theirs.step()
        reference.step()


def test_fractional_epochs_round_to_the_nearest_step():
    drop = schedule({"milestones": 0.29}, 1, 100)  # 0.29 * 100 is 28.999999999999996.
    assert (drop(28), drop(29)) == (1, 0.1)


def resume(old, config, order, steps_per_epoch=2):
    optimizer = sgd(1, 0.75)
    saved = copy.deepcopy([old.optimizer.state_dict(), old.state_dict()])
    if order == "optimizer before building":
        optimizer.load_state_dict(saved[0])
    scheduler = build_lr_scheduler(optimizer, config, steps_per_epoch)
    if order == "optimizer first":
        optimizer.load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])
    if order == "optimizer last":
        optimizer.load_state_dict(saved[0])
    return scheduler


ORDERS = ["optimizer before building", "optimizer first", "optimizer last", "scheduler alone"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("config", "expected"), CURVES)
def test_resuming_from_any_step_gives_the_same_rates_and_state(config, expected, order, caplog):
    unbroken = build_lr_scheduler(sgd(1, 0.75), config | WARMUP, 2)
    for step in range(8):
        resumed = resume(unbroken, config | WARMUP, order)
        assert resumed.state_dict() == unbroken.state_dict() == {"step": step, "steps_per_epoch": 2}
        assert resumed.optimizer.state_dict() == unbroken.optimizer.state_dict()
        assert run(resumed, 8 - step) == pytest.approx(expected[step:])
        unbroken.step()
    assert not caplog.records


def test_a_drop_does_not_come_late_after_a_resume():
    config = {"milestones": [2, 4], "gamma": 0.5}
    first = build_lr_scheduler(sgd(1, 0.75), config, 1)
    rates = run(first, 3) + run(resume(first, config, "optimizer last", 1), 3)
    assert rates == [1, 1, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("order", ORDERS)
def test_a_run_made_longer_follows_the_longer_curve_at_once(order):
    short = build_lr_scheduler(sgd(1, 0.75), {"policy": "Linear", "steps": 2})
    run(short, 2)
    assert run(resume(short, {"policy": "Linear", "steps": 4}, order), 3) == [0.5, 0.25, 0]


def test_a_changed_base_rate_is_reported_and_can_be_set(caplog):
    old, new = (build_lr_scheduler(sgd(rate), {"policy": "Constant"}) for rate in (1, 2))
    new.optimizer.load_state_dict(old.optimizer.state_dict())
    assert "[2.0] with [1.0]" in caplog.text
    new.optimizer.param_groups[0]["initial_lr"] = 2
    assert run(new, 2) == [1, 2]


def test_a_discarded_scheduler_sets_no_more_rates():
    optimizer = sgd(1)
    build_lr_scheduler(optimizer, {"policy": "Constant", "warmup_steps": 5})
    optimizer.load_state_dict(sgd(3).state_dict())
    assert current(optimizer) == [3]


def test_a_slow_group_never_runs_above_its_own_rate():
    optimizer = sgd(1, 0.01, 0)
    scheduler = build_lr_scheduler(
        optimizer, {"policy": "Cosine", "steps": 4, "lr_min": 0.1} | WARMUP
    )
    for _ in range(6):
        assert current(optimizer)[1:] == [0.01, 0]
        scheduler.step()


def test_a_group_added_later_joins_the_curve():
    scheduler = build_lr_scheduler(sgd(1), {"policy": "Linear", "steps": 4})
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)], "lr": 2})
    scheduler.step()
    assert scheduler.get_last_lr() == [0.75, 1.5]


def test_a_tensor_rate_is_set_in_place():
    rate = torch.tensor(1.0)
    build_lr_scheduler(sgd(rate), {"policy": "Linear", "steps": 4}).step()
    assert rate == 0.75


def test_another_schedulers_state_is_refused():
    foreign = torch.optim.lr_scheduler.MultiStepLR(sgd(1), [2]).state_dict()
    with pytest.raises(ValueError, match="another kind of scheduler"):
        build_lr_scheduler(sgd(1), {"policy": "Constant"}).load_state_dict(foreign)


def test_a_state_of_release_0_1_0_counts_steps_of_the_present_size():
    scheduler = build_lr_scheduler(sgd(1), {"policy": "Linear", "epochs": 2}, 4)
    scheduler.load_state_dict({"step": 6})
    assert run(scheduler, 3) == [0.25, 0.125, 0]


@pytest.mark.parametrize("order", ORDERS)
def test_doubling_the_batch_keeps_the_place_in_epochs(order):
    config = {"policy": "Linear", "epochs": 4}
    old = build_lr_scheduler(sgd(1, 0.75), config, 4)
    run(old, 8)
    new = resume(old, config, order, steps_per_epoch=2)
    assert run(new, 1) == [0.5]
    assert run(resume(new, config, order, steps_per_epoch=2), 4) == [0.375, 0.25, 0.125, 0]


def test_a_length_in_steps_counts_updates_at_any_batch_size():
    config = {"policy": "Linear", "steps": 12, "warmup_epochs": 1}
    old = build_lr_scheduler(sgd(1, 0.75), config, 4)
    run(old, 6)
    # At 8 steps an epoch, a fresh run would still be warming up.
    new = resume(old, config, "optimizer first", steps_per_epoch=8)
    assert run(new, 1) == [0.75]
    assert run(resume(new, config, "optimizer first", steps_per_epoch=8), 2) == [0.625, 0.5]


@quick
@given(
    st.sampled_from(
        [
            {"policy": "Cosine", "epochs": 6, "warmup_epochs": 2},
            {"policy": "Cosine", "epochs": 6, "warmup_steps": 8},
            {"policy": "WarmupStableDecay", "epochs": 6, "decay_epochs": 3, "warmup_steps": 4},
            {"policy": "Constant", "warmup_epochs": 3},
            {"milestones": [2, 4], "warmup_steps": 4},
        ]
    ),
    st.lists(st.integers(2, 9), min_size=6, max_size=6),
)
def test_each_epoch_starts_at_the_same_rate_however_the_batch_size_changes(config, lengths):
    unchanged = schedule(config, 1, 4)
    scheduler = build_lr_scheduler(sgd(1, 0.75), config, 4)
    for epoch, length in enumerate(lengths):
        scheduler = resume(scheduler, config, "optimizer last", length)
        assert run(scheduler, length)[0] == pytest.approx(unchanged(4 * epoch))


def test_a_change_within_an_epoch_rounds_down():
    config = {"policy": "Linear", "epochs": 1}
    old = build_lr_scheduler(sgd(1, 0.75), config, 8)
    run(old, 7)
    assert run(resume(old, config, "optimizer first", steps_per_epoch=4), 2) == [0.25, 0]


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_fork_takes_its_first_update_at_the_new_schedules_rate(scheduler_first, caplog):
    old = build_lr_scheduler(sgd(0.5), {"policy": "Constant"})
    run(old, 3)
    new = build_lr_scheduler(sgd(0.02), {"policy": "Linear", "steps": 4})
    options = new.optimizer.state_dict()["param_groups"]
    loads = [(new, old.state_dict()), (new.optimizer, {"state": {}, "param_groups": options})]
    for target, state in loads if scheduler_first else reversed(loads):
        target.load_state_dict(state)
    assert run(new, 1) == pytest.approx([0.005])
    assert not caplog.records


def test_a_group_added_later_takes_its_first_update_on_the_curve():
    scheduler = build_lr_scheduler(sgd(1), {"policy": "Linear", "steps": 4})
    run(scheduler, 2)
    weight = torch.zeros(1)
    scheduler.optimizer.add_param_group({"params": [weight], "lr": 2})
    weight.grad = torch.ones(1)
    scheduler.optimizer.step()
    assert weight.item() == -1
