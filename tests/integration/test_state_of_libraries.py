"""The state of tk's other packages, torchmetrics, timm and transformers: resumed, and forked."""

import logging
import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler

import tk_all as tk
from ranks import outcomes, run_alone, run_ranks


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))


def weights(model):
    whole = (p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters())
    return [parameter.tolist() for parameter in whole]


def self_training(directory, last, order):
    """Each epoch adds samples to the list that is the loader's dataset."""
    tk.seed_everything(0)
    model, samples = network(), [torch.randn(4) for _ in range(4)]
    optimizer = tk.build_optimizer(model, {"lr": 0.05})
    entries = {
        "model": model,
        "samples": samples,
        "optimizer": optimizer,
        "scheduler": tk.build_lr_scheduler(optimizer, {"policy": "Cosine", "steps": 12}),
        "ema": tk.EMA(model, 0.5),
        "loader": tk.Loader(samples, 2, shuffle=True, seed=0),
        "rng": tk.RandomState(),
        "scaler": torch.amp.GradScaler("cpu", growth_interval=2),
    }
    state = dict(random.Random(order).sample(list(entries.items()), len(entries)))
    loader, scaler = state["loader"], state["scaler"]
    with tk.Checkpointer(directory, state) as checkpoints:
        checkpoints.restore()
        for _ in loader.epochs(3):
            for batch in loader:
                optimizer.zero_grad()
                scaler.scale(model(batch + torch.randn(4)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                state["scheduler"].step()
                state["ema"].update()
                if loader.step == last:
                    checkpoints.save(last)
                    return None
            samples += [torch.randn(4), torch.randn(4)]
    return weights(model), weights(state["ema"].module), scaler.get_scale(), len(samples)


@pytest.mark.parametrize("order", range(8))
def test_a_restore_gives_the_same_bits_in_any_order_of_entries(tmp_path, caplog, order):
    self_training(tmp_path / "stopped", order + 1, order)
    expected = self_training(tmp_path / "whole", None, 0)
    assert self_training(tmp_path / "stopped", None, order + 100) == expected
    assert not caplog.messages


def environment(kind):
    import gymnasium as gym

    def single():
        env = gym.wrappers.NormalizeObservation(gym.make("CartPole-v1", max_episode_steps=17))
        return gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeReward(env), 2)

    if kind == "vector":
        return gym.vector.SyncVectorEnv([single] * 3)
    if kind == "single":
        return gym.wrappers.Autoreset(gym.wrappers.RecordEpisodeStatistics(single()))
    return gym.wrappers.Autoreset(gym.make(kind))


def play(directory, kind, last):
    """The seeds are set at the first step, so a rerun's spaces have made no generator yet."""
    state = {"env": (env := environment(kind)), "seen": []}
    with tk.Checkpointer(directory, state) as checkpoints:
        for step in range(checkpoints.restore(), last):
            if step == 0:
                env.reset(seed=0)
                env.action_space.seed(0)
            observation, reward, ended, *_ = env.step(env.action_space.sample())
            state["seen"].append([np.asarray(x).tolist() for x in (observation, reward, ended)])
            checkpoints.maybe_save(step + 1)
    return state["seen"]


@pytest.mark.parametrize("kind", ["single", "vector", "Pendulum-v1", "FrozenLake-v1", "Taxi-v4"])
def test_gymnasiums_environments_resume_exactly(tmp_path, caplog, kind):
    for last in (5, 17, 30):
        play(tmp_path / "stopped", kind, last)
    assert play(tmp_path / "stopped", kind, 60) == play(tmp_path / "whole", kind, 60)
    assert not caplog.messages


def distill(directory, last):
    """The first call for hidden states installs hooks, and sets a flag that says so."""
    from transformers import GPT2Config, GPT2Model

    tk.seed_everything(0)
    model = GPT2Model(GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=9))
    optimizer = torch.optim.AdamW(model.parameters())
    with tk.Checkpointer(directory, {"model": model, "optimizer": optimizer}) as checkpoints:
        for step in range(checkpoints.restore(), last):
            optimizer.zero_grad()
            output = model(torch.randint(9, (2, 5)), output_hidden_states=True)
            output.hidden_states[1].square().mean().backward()
            optimizer.step()
            checkpoints.maybe_save(step + 1)
    return weights(model)


def test_a_model_of_transformers_resumes_exactly_with_no_generator_listed(tmp_path):
    distill(tmp_path / "stopped", 2)
    assert distill(tmp_path / "stopped", 4) == distill(tmp_path / "whole", 4)


def metrics():
    import torchmetrics
    from torchmetrics import classification

    scores = torchmetrics.MetricCollection(
        [
            classification.BinaryPrecision(),
            classification.BinaryRecall(),
            classification.BinaryAUROC(),
        ]
    )
    model = nn.ModuleDict({"layer": nn.Linear(1, 1), "most": torchmetrics.MaxMetric()})
    window = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), window=3)
    return {"mean": torchmetrics.MeanMetric(), "scores": scores, "model": model, "window": window}


def measure(state, values):
    for value in values:
        state["mean"].update(value)
        state["model"]["most"].update(10 - value)
        state["scores"].update(torch.tensor([value / 10, 0.7]), torch.tensor([value % 2, 1]))
        if "window" in state:
            state["window"].update(value)
    return state


def results(state):
    found = {"most": state["model"]["most"].compute(), **state["scores"].compute()}
    found |= {name: state[name].compute() for name in ("mean", "window") if name in state}
    return {name: value.item() for name, value in found.items()}


def measure_and_save(directory, values, state):
    with tk.Checkpointer(directory, state) as checkpoints:
        step = checkpoints.restore()
        measure(state, values)
        checkpoints.save(step + 1)
    return state


def test_torchmetrics_resume_exactly(tmp_path, caplog):
    caplog.set_level(logging.ERROR, "matplotlib")  # An old one warns when it is imported.
    caplog.set_level(logging.WARNING)
    measure_and_save(tmp_path, [0, 1], metrics())
    assert results(measure_and_save(tmp_path, [2, 3], metrics()))["mean"] == 1.5
    expected = results(measure(metrics(), range(9)))
    assert results(measure_and_save(tmp_path, range(4, 9), metrics())) == expected
    assert results(measure_and_save(tmp_path, [], metrics())) == expected
    assert not caplog.messages


def without_window():
    return {name: metric for name, metric in metrics().items() if name != "window"}


def measure_on_ranks(directory):
    return results(measure_and_save(directory, [2 + dist.get_rank()], without_window()))


def test_torchmetrics_count_each_value_once_on_another_world_size(tmp_path, caplog):
    measure_and_save(tmp_path, [0, 1], without_window())
    expected = results(measure(without_window(), range(4)))
    assert run_ranks(measure_on_ranks, 2, tmp_path) == [expected] * 2
    expected = results(measure(without_window(), range(9)))
    assert results(measure_and_save(tmp_path, range(4, 9), without_window())) == expected
    assert not caplog.messages


def timm_optimizer(name, model, lr):
    import timm.optim

    if name == "lookahead_adahessian":
        return timm.optim.Lookahead(
            timm.optim.Adahessian(model.parameters(), lr, update_each=2), k=3
        )
    return timm.optim.create_optimizer_v2(model, name, lr=lr, weight_decay=0.01)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize(
    "name",
    [
        "adahessian",
        "lookahead_adahessian",
        "lookahead_adamw",
        "adan",
        "madgrad",
        "lamb",
        "novograd",
    ],
)
def test_optimizers_that_timm_builds_resume_and_fork_exactly(tmp_path, caplog, name):
    def run(directory, last, source=None):
        model = network()
        optimizer = timm_optimizer(name, model, 0.01)
        with tk.Checkpointer(directory, {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.fork(source) if source else checkpoints.restore(), last):
                optimizer.zero_grad()
                model(torch.full((2, 4), step / 5)).sin().sum().backward(
                    create_graph="hess" in name
                )
                optimizer.step()
            checkpoints.save(last)
        return weights(model)

    run(tmp_path / "stopped", 5)
    expected = run(tmp_path / "whole", 9)
    assert run(tmp_path / "fork", 9, tmp_path / "stopped") == expected
    assert run(tmp_path / "stopped", 9) == expected
    assert not caplog.messages


@pytest.mark.parametrize("name", ["linear", "cosine", "polynomial", "inverse_sqrt"])
def test_a_fork_follows_a_schedule_of_transformers(tmp_path, caplog, name):
    from transformers.optimization import get_scheduler

    def state(name, lr, steps):
        optimizer = torch.optim.SGD(network().parameters(), lr)
        scheduler = get_scheduler(name, optimizer, num_warmup_steps=2, num_training_steps=10)
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return {"optimizer": optimizer, "scheduler": scheduler}

    with tk.Checkpointer(tmp_path / "source", state("constant_with_warmup", 0.5, 6)) as checkpoints:
        checkpoints.save(6)
    with tk.Checkpointer(tmp_path / "fork", forked := state(name, 0.005, 0)) as checkpoints:
        checkpoints.fork(tmp_path / "source")
    expected = state(name, 0.005, 6)["scheduler"].get_last_lr()
    assert [group["lr"] for group in forked["optimizer"].param_groups] == expected
    assert not caplog.messages


@pytest.mark.parametrize("old", ["tk", "torch"])
@pytest.mark.parametrize("new", ["tk", "torch"])
def test_a_fork_moves_between_schedulers_of_tk_and_torch(tmp_path, old, new):
    def state(kind, lr, steps):
        optimizer = torch.optim.SGD(network().parameters(), lr)
        if kind == "tk":
            scheduler = tk.build_lr_scheduler(optimizer, {"policy": "Linear", "steps": 10})
        else:
            scheduler = lr_scheduler.LinearLR(optimizer, 1, 0, 10)
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
        return {"optimizer": optimizer, "scheduler": scheduler}

    with tk.Checkpointer(tmp_path / "source", state(old, 0.5, 6)) as checkpoints:
        checkpoints.save(6)
    with tk.Checkpointer(tmp_path / "fork", forked := state(new, 0.005, 0)) as checkpoints:
        checkpoints.fork(tmp_path / "source")
    assert forked["optimizer"].param_groups[0]["lr"] == pytest.approx(0.002)


def test_a_fork_keeps_a_schedule_of_timm_and_says_how_to_set_its_rate(tmp_path, caplog):
    from timm.scheduler import CosineLRScheduler

    def state(lr):
        optimizer = torch.optim.SGD(network().parameters(), lr)
        return {"optimizer": optimizer, "scheduler": CosineLRScheduler(optimizer, t_initial=10)}

    with tk.Checkpointer(tmp_path / "source", state(0.5)) as checkpoints:
        checkpoints.save(5)
    with tk.Checkpointer(tmp_path / "fork", forked := state(0.005)) as checkpoints:
        forked["scheduler"].step(checkpoints.fork(tmp_path / "source"))
    assert forked["optimizer"].param_groups[0]["lr"] == pytest.approx(0.0025)
    assert "Call its step(epoch) or step_update(step) after fork()" in caplog.text


FORK, LAST = 4, 10
CONSTANT = {"policy": "Constant", "warmup_steps": 2}
COOLDOWN = {"policy": "WarmupStableDecay", "warmup_steps": 2, "steps": LAST, "decay_steps": 6}


def torch_schedule(optimizer, cooling):
    warmup = lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2)
    if not cooling:
        return warmup
    decay = lr_scheduler.CosineAnnealingLR(optimizer, LAST - FORK)
    return lr_scheduler.SequentialLR(optimizer, [warmup, decay], [FORK])


def trainer(kind, cooling, sharded):
    model = network()
    if sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    with_muon = kind == "tk" and hasattr(torch.optim, "Muon")
    groups = [{"match": "0.*", "name": "Muon", "lr": 0.02}] if with_muon else []
    optimizer = tk.build_optimizer(model, {"lr": 0.05, "groups": groups})
    if kind == "tk":
        scheduler = tk.build_lr_scheduler(optimizer, COOLDOWN if cooling else CONSTANT)
    else:
        scheduler = torch_schedule(optimizer, cooling)
    return scheduler, model, optimizer


def cooldown(directory, cooling, last, sharded, source=None, kill_at=None):
    """Train two models side by side: one with tk's scheduler and Muon, one with torch's."""
    trainers = {kind: trainer(kind, cooling, sharded) for kind in ("tk", "torch")}
    tk.seed_everything(0)
    state = trainers | {"rng": tk.RandomState()}
    with tk.Checkpointer(directory, state, every_steps=2) as checkpoints:
        first = checkpoints.fork(source) if source else checkpoints.restore()
        for step in range(first + 1, last + 1):
            for scheduler, model, optimizer in trainers.values():
                optimizer.zero_grad()
                model(torch.randn(3, 4)).square().mean().backward()
                if not sharded:
                    tk.average_gradients(model)
                optimizer.step()
                scheduler.step()
            checkpoints.maybe_save(step)
            if step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return [weights(model) for _, model, _ in trainers.values()]


def source_and_first_kill(directory, sharded):
    cooldown(directory / "source", False, FORK, sharded)
    cooldown(directory / "fork", True, LAST, sharded, directory / "source", FORK + 1)


def second_kill(directory, sharded):
    cooldown(directory / "fork", True, LAST, sharded, directory / "source", FORK + 4)


def finish(directory, sharded):
    forked = cooldown(directory / "fork", True, LAST, sharded, directory / "source")
    whole = cooldown(directory / "whole", True, LAST, sharded)
    return forked, whole, cooldown(directory / "source", False, LAST, sharded)


def reshard(directory):
    cooldown(directory / "alone", True, LAST, False, directory / "fork")
    return [tk.read_checkpoint(directory / run)["tk"][2]["state"] for run in ("fork", "alone")]


@pytest.mark.parametrize(("size", "sharded"), [(1, False), (3, False), (3, True)])
def test_a_cooldown_killed_twice_has_the_bits_of_one_run(tmp_path, size, sharded):
    if sharded and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("torch 2.6 cannot run FSDP2 on the CPU")
    for attempt in (source_and_first_kill, second_kill):
        ended = outcomes(attempt, size, tmp_path, sharded)
        assert -signal.SIGKILL in [one.exit_code for one in ended], ended
    for forked, whole, constant in run_ranks(finish, size, tmp_path, sharded):
        assert forked == whole
        assert all(a != b for a, b in zip(whole, constant, strict=True))
    if sharded:  # The moments of Muon and AdamW move to one unsharded process.
        saved, moved = run_alone(reshard, tmp_path)
        assert len(saved) == 4
        torch.testing.assert_close(moved, saved, rtol=0, atol=0)
