"""The shortest script that a newcomer writes is exact under real kills, with nothing added."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import tk_all as tk
from ranks import outcomes, run_ranks
from scripts import same_bits

STEPS = 30


def script(folder, stop_at=None, number=None, **options):
    """Return the step at which it began, and the bytes of its final weights."""
    world = tk.init()
    tk.seed_everything(0, deterministic=True, per_rank=True)
    data = TensorDataset(torch.arange(96.0 * 8).view(96, 8).sin(), torch.arange(96) % 3)
    network = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
    model = tk.parallelize(network.to(world.device))
    optimizer = tk.build_optimizer(model, {"lr": 0.01})
    loader = tk.Loader(data, 24, shuffle=True, seed=0, device=world.device)

    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with tk.Checkpointer(folder, state, **options) as checkpoints:
        first = checkpoints.restore()
        for x, y in loader.steps(STEPS):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            if loader.step == stop_at:
                stop(number, checkpoints)
            optimizer.step()
            checkpoints.maybe_save(loader.step)
    return first, [weight.numpy().tobytes() for weight in network.state_dict().values()]


def stop(number, checkpoints):
    if number == signal.SIGKILL:
        checkpoints.wait()  # So that the test knows which step is the newest.
        if dist.is_initialized():
            with contextlib.suppress(RuntimeError):  # A faster rank may be dead already.
                dist.barrier()
    os.kill(os.getpid(), number)


def periodic(*arguments):
    return script(*arguments, every_steps=4)


@pytest.mark.parametrize("ranks", [1, 3])
def test_script_ends_with_the_same_bits_after_sigterm_and_sigkill(tmp_path, ranks):
    backend = "gloo" if ranks > 1 else None
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    expected = [weights for _, weights in run_ranks(script, ranks, unbroken, backend=backend)]

    def attempt(function, *arguments):
        ended = outcomes(function, ranks, killed, *arguments, backend=backend)
        return {outcome.exit_code for outcome in ended}, tk.read_checkpoint(killed).step

    codes, saved = attempt(script, 6, signal.SIGTERM)
    assert codes == {128 + signal.SIGTERM}
    assert 6 <= saved <= 8
    # With the defaults no save is due yet, so this one loses all of its steps.
    assert attempt(script, 13, signal.SIGKILL) == ({-signal.SIGKILL}, saved)
    assert attempt(periodic, 19, signal.SIGKILL) == ({-signal.SIGKILL}, 16)
    for first in (16, STEPS):  # To the end, and the finished job once more.
        results = run_ranks(script, ranks, killed, backend=backend)
        assert results == [(first, weights) for weights in expected]
    assert same_bits(unbroken, killed)
