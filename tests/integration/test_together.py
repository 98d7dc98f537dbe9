"""Places where packages rely on each other's behaviour, though none imports another."""

import pytest
import torch
from torch import nn

import tk_all as tk
from ranks import run_ranks


def resumed_loader():
    """Five batches an epoch; two into the second epoch."""
    first, second = (tk.Loader(range(10), 2, shuffle=True, seed=0) for _ in range(2))
    list(first.steps(7))
    second.load_state_dict(first.state_dict())
    return second


@pytest.mark.parametrize(
    ("wrap", "items", "shown"),
    [(lambda loader: loader, 3, "epoch 1: 100% 5/5"), (lambda loader: loader.steps(9), 2, "9/9")],
)
def test_progress_counts_from_the_loaders_resumed_position(tmp_path, wrap, items, shown):
    with tk.Run(tmp_path):
        assert len(list(tk.progress(wrap(resumed_loader())))) == items
    assert shown in (tmp_path / "train.log").read_text()


def train_with_everything(folder, steps):
    world = tk.init()
    tk.seed_everything(0, per_rank=True)
    model = tk.parallelize(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    optimizer, ema = tk.build_optimizer(model, {}), tk.EMA(model, 0.5)
    meters, recent = tk.Meters(), tk.AverageMeter(window=4)
    table = tk.Table(folder / "steps.tsv", ["step"], append=False)
    loader = tk.Loader(torch.arange(90.0).view(30, 3), 12, shuffle=True, seed=0)
    state = {"model": model, "optimizer": optimizer, "ema": ema, "loader": loader, "table": table}
    state |= {"rng": tk.RandomState(), "meters": meters, "recent": recent}
    with table, tk.Checkpointer(folder / "checkpoints", state, every_steps=2) as checkpoints:
        checkpoints.restore()
        for x in tk.prefetch(loader.steps(steps)):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            ema.update()
            meters.update(samples=1, n=len(x))
            recent.update(x.mean())
            if world.is_main:
                table.log({"step": loader.step})
            checkpoints.maybe_save(loader.step)
    return meters.flush("sum")


def test_every_stateful_object_goes_on_with_another_number_of_ranks(tmp_path):
    run_ranks(train_with_everything, 3, tmp_path, 3)
    totals = run_ranks(train_with_everything, 2, tmp_path, 5)
    assert totals == [{"samples": 30 + 12 + 12}] * 2
    assert (tmp_path / "steps.tsv").read_text().split() == ["step", "1", "2", "3", "4", "5"]


def count_in_unequal_shares(folder, epochs):
    """Five micro-batches a step, and 27 samples, so each epoch ends in a short step."""
    tk.init()
    model, meters = tk.parallelize(nn.Linear(1, 1)), tk.Meters()
    data = torch.arange(27.0).view(27, 1)
    loader = tk.Loader(data, 10, micro_batch_size=2, shuffle=True, seed=0, pad=False)
    with tk.Checkpointer(folder, {"loader": loader, "meters": meters}) as checkpoints:
        checkpoints.restore()
        for micro_batches in loader.steps(3 * epochs):
            for _, x in tk.accumulate(model, micro_batches):
                model(x).sum().backward()
                meters.update(samples=1, value=x.mean(), n=len(x))
            checkpoints.maybe_save(loader.step)
    return meters.flush("sum")


def test_meters_count_each_sample_once_in_unequal_shares_and_on_the_ranks_that_are_left(tmp_path):
    for epochs, ranks in enumerate([3, 2], 1):
        totals = run_ranks(count_in_unequal_shares, ranks, tmp_path, epochs)
        assert totals == [{"samples": 27 * epochs, "value": 351 * epochs}] * ranks
