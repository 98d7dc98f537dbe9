"""State that a state dict lacks: attributes, wrapped optimizers, and ZeRO's shards."""

import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ckpt_support import bits, contents, loaded, network, rank, restore, save, train, training
from torch import nn

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank
from tk_ckpt._cli import main


class Noisy(torch.optim.Optimizer):
    """Keeps its state everywhere but in `self.state`."""

    def __init__(self, params, lr=0.01, noise=0.1):
        super().__init__(params, {"lr": lr})
        self.everything = [p for group in self.param_groups for p in group["params"]]
        self.scale, self.count, self.world_size = noise / 10, 0, 1
        self.generators = [torch.Generator().manual_seed(0), random.Random(0)]
        self.numpy, self.norm = np.random.default_rng(0), torch.zeros(())
        self.velocity, self.by_id, self.lazy = {}, {}, None

    @torch.no_grad()
    def step(self):
        self.count += 1
        self.lazy = self.lazy or torch.Generator().manual_seed(5)
        for p in self.everything:
            self.norm += p.grad.norm()
            self.velocity[p] = self.velocity.get(p, 0) * 0.9 + p.grad
            self.by_id[id(p)] = self.by_id.get(id(p), 0) + self.numpy.random()
            p.hess = getattr(p, "hess", 0) * 0.5 + p.grad.abs()
            noise = sum(torch.randn(p.shape, generator=g) for g in (self.generators[0], self.lazy))
            noise *= self.scale * self.generators[1].random() * self.by_id[id(p)]
            p -= (self.velocity[p] + noise + p.hess) / self.count / (1 + self.norm) * 0.01


class Wrapping(torch.optim.Optimizer):
    """Like SAM: the moments are the inner optimizer's, and the two share their groups."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base = torch.optim.Adam(self.param_groups, lr=0.01)
        self.param_groups = self.base.param_groups

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.base.step()


class NoiseLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng, self.more = np.random.default_rng(0), [random.Random(0)]

    def forward(self, x):
        return x + self.rng.normal() * self.more[0].random()


def _state(make, **options):
    model = nn.Sequential(network(), nn.DataParallel(NoiseLayer()))
    return {"model": model, "optimizer": make(model.parameters(), **options)}


def _resume(directory, state, last):
    with Checkpointer(directory, state, keep=None) as checkpoints:
        for step in range(checkpoints.restore() + 1, last + 1):
            train(state, [step])
            checkpoints.save(step)
    return bits(state["model"].state_dict())


@pytest.mark.parametrize("make", [Noisy, Wrapping])
def test_an_optimizer_with_state_on_the_side_resumes_exactly(tmp_path, make, caplog):
    expected = bits(train(_state(make), range(1, 7))["model"].state_dict())
    for last in (2, 4):
        _resume(tmp_path / "killed", _state(make), last)
    assert _resume(tmp_path / "killed", _state(make), 6) == expected
    # A Checkpointer that is made after some steps cannot see what they changed.
    save(tmp_path / "late", train(_state(make), range(1, 4)), 3)
    assert _resume(tmp_path / "late", _state(make), 6) == expected
    assert not caplog.messages


def test_attributes_that_the_script_sets_stay_its_own_and_going_back_resets_the_rest(tmp_path):
    with Checkpointer(tmp_path, state := _state(Noisy)) as checkpoints:
        checkpoints.save(checkpoints.restore())
        train(state, [1])
        checkpoints.save(1)
        checkpoints.restore(0)
    assert (state["optimizer"].count, state["optimizer"].lazy) == (0, None)
    restore(tmp_path, changed := _state(Noisy, noise=5))
    assert (changed["optimizer"].count, changed["optimizer"].scale) == (1, 0.5)


class Mean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.count, self.seen = 0, []

    def update(self, value):
        self.total += value
        self.count += 1
        self.seen.append(torch.tensor(value))


def test_a_module_with_an_empty_state_dict_is_saved_by_its_attributes(tmp_path):
    for values in ([0, 1], [2, 3]):
        with Checkpointer(tmp_path, {"mean": (mean := Mean())}) as checkpoints:
            checkpoints.restore()
            for value in values:
                mean.update(value)
                checkpoints.save(value)
    assert (mean.total / mean.count, mean.seen) == (1.5, [0, 1, 2, 3])


def test_hidden_state_of_a_part_that_was_added_in_mid_run_is_told(tmp_path, caplog):
    save(tmp_path, {"means": nn.ModuleList([Mean(), Mean()])})
    restore(tmp_path, {"means": nn.ModuleList([Mean()])})
    assert "'means' lacks the parts '1', whose saved state is lost" in caplog.text


class Stateless:
    def __init__(self):
        self.name, self.calls = "quiet", 0

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_an_object_with_an_empty_state_dict_and_an_optimizers_helper_come_back(tmp_path, caplog):
    def state():
        made = _state(Noisy) | {"moving": Stateless(), "still": Stateless(), "loss": nn.MSELoss()}
        made["optimizer"].helper = type("Helper", (), {})()
        made["optimizer"].helper.average = torch.zeros(1)
        return made | {"scaler": torch.amp.GradScaler("cpu", enabled=False)}

    with Checkpointer(tmp_path, old := state()) as checkpoints:
        for step in range(checkpoints.restore(), 3):
            old["moving"].calls += 1
            old["optimizer"].helper.average += 2
            checkpoints.save(step)
    (new := state())["still"].name = "edited"
    restore(tmp_path, new)
    assert (new["moving"].calls, new["optimizer"].helper.average, new["still"].name) == (
        3,
        6,
        "edited",
    )
    assert not caplog.messages


def _zero(seed=0):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = network(seed)
    groups = [
        {"params": [*model[0].parameters()], "lr": 0.1},
        {"params": [*model[1:].parameters()]},
    ]
    if dist.is_initialized():
        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def _run_zero(directory, last):
    """All ranks take the same batch, so one plain AdamW gives the expected bits."""
    with Checkpointer(directory, state := _zero()) as checkpoints:
        for step in range(checkpoints.restore() + 1, last + 1):
            state["optimizer"].zero_grad()
            batch = torch.randn(8, 5, generator=torch.Generator().manual_seed(step))
            state["model"](batch).square().mean().backward()
            state["optimizer"].step()
            state["scheduler"].step()
            checkpoints.save(step)
    return bits(contents({"model": state["model"]}))


def _zero_twice(directory, first, second):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    zero = ZeroRedundancyOptimizer(network().parameters(), torch.optim.SGD, overlap_with_ddp=True)
    with pytest.raises(TypeError, match="'zero'.*overlap_with_ddp=True.*without that option"):
        save(directory / "refused", {"zero": zero})
    _run_zero(directory, first)
    return _run_zero(directory, second)


def test_zero_resumes_exactly_on_any_world_size_and_as_a_plain_optimizer(tmp_path):
    plain, sharded = tmp_path / "plain", tmp_path / "sharded"
    assert run_ranks(_zero_twice, 3, sharded, 2, 4) == [_run_zero(plain, 4)] * 3
    assert main(["diff", str(plain), str(sharded), "--only", "model"]) == 0
    assert bits(loaded(sharded, "optimizer")["state"]) == bits(loaded(plain, "optimizer")["state"])
    assert _run_zero(sharded, 5) == _run_zero(plain, 5)
    assert run_ranks(_zero_twice, 2, sharded, 7, 8) == [_run_zero(plain, 8)] * 2


def _save_by_rank(directory):
    state = training() | {"noise": NoiseLayer()}
    state["noise"].rng = np.random.default_rng(rank())
    save(directory, state)
    restore(directory, {"noise": (noise := NoiseLayer())})
    return noise.rng.random()


def test_attributes_that_differ_by_rank_come_back_and_a_new_world_size_is_told(tmp_path, caplog):
    expected = [np.random.default_rng(seed).random() for seed in range(3)]
    assert run_ranks(_save_by_rank, 3, tmp_path) == expected
    restore(tmp_path, training() | {"noise": (noise := NoiseLayer())})
    assert noise.rng.random() == expected[0]
    assert "rng of 'noise' differed by rank, and the world size has changed from 3" in caplog.text
    marked = PerRank(noise := NoiseLayer(), reshard=lambda states, rank, size: states[0])
    noise.rng.random()
    restore(tmp_path, training() | {"noise": marked})
    assert noise.rng.random() == expected[0]
