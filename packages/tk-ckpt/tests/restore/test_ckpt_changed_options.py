"""A resume applies the options that the script has changed, and takes all others as saved."""

import pytest
import torch
from ckpt_support import Box, bits, network, train
from torch.optim import lr_scheduler as schedulers

from tk_ckpt import Checkpointer

SCHEDULES = {
    "none": lambda o: None,
    "step": lambda o: schedulers.StepLR(o, 2, 0.3),
    "warmup": lambda o: schedulers.LambdaLR(o, lambda step: step / 9),
    "cyclic": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2, 2),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0),
}


def _run(directory, last, schedule=SCHEDULES["none"], loop=None, lr=0.1, **options):
    """Return the options of each update, and the weights."""
    model, seen = network(), []
    groups = [{"params": model[0].parameters(), "lr": lr / 2}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.AdamW(groups, lr=lr, **options)
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": (scheduler := schedule(optimizer)),
    }
    with Checkpointer(directory, state) as checkpoints:
        for step in range(checkpoints.restore(), last):
            if loop and step == 1:
                optimizer.param_groups[1][loop] *= 0.5
            seen.append([(g["lr"], g["betas"], g["weight_decay"]) for g in optimizer.param_groups])
            train(state, [step])
            if isinstance(scheduler, schedulers.LRScheduler):
                scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
            checkpoints.save(step + 1)
    return seen, bits(model.state_dict())


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("change", [{"lr": 0.001}, {"betas": (0.5, 0.6), "weight_decay": 0.2}])
def test_a_changed_option_is_applied_and_logged_once(tmp_path, caplog, schedule, change):
    _run(tmp_path / "run", 3, schedule)
    seen = [row for last in (5, 7) for row in _run(tmp_path / "run", last, schedule, **change)[0]]
    assert seen == _run(tmp_path / "whole", 7, schedule, **change)[0][3:]
    [message] = caplog.messages
    assert all(f"{key} from" in message for key in change)


def test_a_changed_curve_is_applied(tmp_path, caplog):
    def cosine(steps):
        return lambda o: schedulers.CosineAnnealingLR(o, steps)

    _run(tmp_path / "run", 3, cosine(5))
    assert _run(tmp_path / "run", 6, cosine(9))[0] == _run(tmp_path / "whole", 6, cosine(9))[0][3:]
    assert "T_max from 5 to 9 in 'scheduler'" in caplog.text


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_a_loop_that_sets_an_option_stays_exact(tmp_path, caplog, schedule, key):
    for last in (1, 2, 3):
        _run(tmp_path / "run", last, schedule, key)
    assert (
        _run(tmp_path / "run", 5, schedule, key)[1] == _run(tmp_path / "whole", 5, schedule, key)[1]
    )
    assert not caplog.messages


def test_a_rate_that_cannot_be_worked_out_is_refused(tmp_path):
    def homemade(optimizer):
        schedulers.StepLR(optimizer, 9)
        return Box()

    for name, schedule, loop, why in [
        ("loop", SCHEDULES["none"], "lr", "the run has set lr to 0.05"),
        ("unknown", homemade, None, "its scheduler is no LRScheduler"),
    ]:
        _run(tmp_path / name, 3, schedule, loop)
        with pytest.raises(ValueError, match=f"lr from 0.1 to 0.001.*{why}.*fork"):
            _run(tmp_path / name, 4, schedule, loop, lr=0.001)
    seen, _ = _run(tmp_path / "loop", 4, loop="lr", weight_decay=0.2)
    assert seen == [[(0.05, (0.9, 0.999), 0.2)] * 2]
