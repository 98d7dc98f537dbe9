"""The restart check after real kills with planted faults, and the save on leaving with a Loader."""

import logging.handlers
import os
import re
import signal

import pytest
import torch
from torch import nn

import tk_all as tk
from ranks import outcomes, run_alone

DATA = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))


def parts():
    tk.seed_everything(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5),
        "generator": torch.Generator().manual_seed(1),
        "loader": tk.Loader(DATA, 8, shuffle=True, seed=0),
        "batch": DATA[:8].clone(),
    }


def update(own, batch):
    own["optimizer"].zero_grad()
    own["model"](batch + torch.rand(8, 4, generator=own["generator"])).square().mean().backward()
    own["optimizer"].step()


def attempt(folder, left_out, killed_at):
    """The loop fetches each batch a step ahead. Return the check's verdicts."""
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("tk").addHandler(handler)
    logging.getLogger("tk").setLevel(logging.INFO)
    own = parts()
    state = {name: part for name, part in own.items() if name != left_out}
    with tk.Checkpointer(folder, state, every_steps=10) as checkpoints:
        start, batches = checkpoints.restore(), own["loader"].steps()
        for step in range(start + 1, 20):
            update(own, own["batch"])
            own["batch"].copy_(next(batches))
            own["scheduler"].step()
            checkpoints.maybe_save(step)
            if step == killed_at:
                checkpoints.wait()
                os.kill(os.getpid(), signal.SIGKILL)
    texts = (record.getMessage() for record in handler.buffer)
    return [text for text in texts if re.search("same bits|differs", text)]


@pytest.mark.parametrize(
    ("left_out", "verdict"),
    [
        (None, "steps 11, 12, 14, 18 have the same bits"),
        ("generator", "Step 11 differs"),
        ("batch", "Step 11 differs"),
        ("loader", "Step 12 differs"),  # Step 11 has the batch that was fetched before the save.
        ("scheduler", "Step 14 differs"),  # The rate should have dropped for step 13.
    ],
)
def test_what_is_left_out_of_state_shows_at_the_first_fingerprint_after_it_matters(
    tmp_path, left_out, verdict
):
    [killed] = outcomes(attempt, 1, tmp_path, left_out, 18, backend=None)
    assert killed.exit_code == -signal.SIGKILL, killed.error
    [text] = run_alone(attempt, tmp_path, left_out, None)
    assert verdict in text


def by_steps(own, checkpoints, length):
    for batch in own["loader"].steps(6 * length):
        update(own, batch)
        checkpoints.maybe_save(own["loader"].step)
    own["model"].eval()(torch.randn(4))


def with_a_break_at_the_top(own, checkpoints, length):
    for batch in own["loader"].steps():
        if own["loader"].step > 4 * length:
            break
        update(own, batch)
        checkpoints.maybe_save(own["loader"].step)
    torch.randn(4)


def by_epochs(own, checkpoints, length):
    for _ in own["loader"].epochs(length):
        own["model"].train()
        for batch in own["loader"]:
            update(own, batch)
            checkpoints.maybe_save(own["loader"].step)
        own["model"].eval()(torch.randn(4))
        own["scheduler"].step()


@pytest.mark.parametrize("loop", [by_steps, with_a_break_at_the_top, by_epochs])
def test_a_finished_job_can_be_rerun_and_extended_exactly(tmp_path, loop):
    def job(name, length):
        with tk.Checkpointer(tmp_path / name, own := parts()) as checkpoints:
            start = checkpoints.restore()
            loop(own, checkpoints, length)
        weights = torch.cat([weight.flatten() for weight in own["model"].parameters()])
        return start, weights.tolist(), own["scheduler"].last_epoch

    _, *first = job("run", 3)
    start, *again = job("run", 3)
    assert (start, again) == (12 if loop is with_a_break_at_the_top else 18, first)
    assert job("run", 5)[1:] == job("unbroken", 5)[1:]
