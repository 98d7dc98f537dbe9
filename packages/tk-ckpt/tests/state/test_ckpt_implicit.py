"""What a training run saves without listing it: generators, modes, attributes and gradients."""

import contextlib
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ckpt_support import bits, data_files, folder, rank, restore, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from ranks import run_ranks
from tk_ckpt import Checkpointer, load_weights, read_checkpoint
from tk_ckpt._cli import main


class Annealer:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return 1 / self.calls


class Drifting(nn.Module):
    """Each attribute changes in another way, and each affects the output."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.gain, self.calls, self.hidden, self.recent, self.warm = gain, 0, None, [], True
        self.anneal, self.built, self.helper = Annealer(), False, None
        self.start = self.level = torch.ones(6)
        self.counts, self.quiet, self.ticks = np.zeros(2), torch.zeros(6), itertools.count(1)
        self.register_buffer("mean", torch.zeros(6), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0), 0.5)
        self.quiet.data += 0.1
        self.counts[self.calls % 2] += 1
        self.level = self.level * 0.9 / next(self.ticks)
        self.recent = [*self.recent[-2:], x.sum().item()]
        self.lazy = getattr(self, "lazy", 0) + random.random() + np.random.rand()
        if not self.built:
            self.squash, self.built = lambda x: x.tanh(), True
        self.helper = self.helper or SimpleNamespace(scale=lambda x: x / 2)
        if self.calls == 2:
            del self.warm
        x = x + (0 if self.hidden is None else self.hidden.detach())
        self.hidden = self.helper.scale(self.squash(x)) * self.anneal()
        shift = sum(self.recent) / 9 + self.lazy / 9 + self.counts[0] / 9 + hasattr(self, "warm")
        return (x - self.mean + self.quiet + self.start * self.level + shift) * self.gain


def _state(seed=0, gain=1.0):
    for seed_one in (random.seed, np.random.seed, torch.manual_seed):
        seed_one(seed)
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.1), Drifting(gain), nn.Linear(6, 3)
    model = nn.Sequential(*layers)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def _run(directory, last, how=None, to_none=True, sync=True):
    """Step the optimizer at every third batch."""
    model = layers = _state()["model"]
    if how == "fsdp":
        fully_shard(model[0], mesh=(mesh := init_device_mesh("cpu", (dist.get_world_size(),))))
        fully_shard(model, mesh=mesh)
    elif how == "ddp":  # It then keeps its buckets, and so the order of its sums.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank())
    with Checkpointer(directory, {"model": model, "optimizer": optimizer}, every_steps=1) as saver:
        for step in range(saver.restore() + 1, last + 1):
            if step == 3:
                layers[1].eval()
                layers[2].p = 0.3
            syncs = sync or step % 3 == 0
            if how == "fsdp":
                model.set_requires_gradient_sync(syncs)
            with model.no_sync() if how == "ddp" and not syncs else contextlib.nullcontext():
                model(torch.randn(5, 4)).square().mean().backward()
            if step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad(to_none)
            saver.maybe_save(step)
    return bits([p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()])


def _resumes_at_each_batch_of_an_update(directory, *options):
    for last in range(2, 5):
        _run(directory / "stopped", last, *options)
    return _run(directory / "stopped", 6, *options) == _run(directory / "whole", 6, *options)


@pytest.mark.parametrize("to_none", [True, False])
def test_a_script_that_lists_only_its_model_and_optimizer_is_exact(tmp_path, caplog, to_none):
    assert _resumes_at_each_batch_of_an_update(tmp_path, None, to_none)
    assert main(["diff", str(tmp_path / "stopped"), str(tmp_path / "whole")]) == 0
    assert not caplog.messages


def test_so_is_one_in_a_bucket(url):
    assert _resumes_at_each_batch_of_an_update(Path(url))


def _on_ranks(directory):
    cases = [("ddp", True, False), ("fsdp", True, False), ("fsdp", False, True)]
    return [
        _resumes_at_each_batch_of_an_update(directory / str(n), *case)
        for n, case in enumerate(cases)
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU")
def test_so_is_one_under_ddp_and_fsdp2_with_and_without_gradient_sync(tmp_path):
    assert run_ranks(_on_ranks, 3, tmp_path) == [[True] * 3] * 3
    sizes = [
        sum(f.stat().st_size for f in data_files(folder(tmp_path / "2/whole", n))) for n in (5, 6)
    ]
    assert sizes[1] < sizes[0]  # Zeroed gradients take no bytes.
    unsynced, synced = _state(), _state()  # In one process, each has the mean over the ranks.
    restore(tmp_path / "1/whole", unsynced, 4)
    restore(tmp_path / "2/whole", synced, 4)
    torch.testing.assert_close(*(one["model"][4].bias.grad for one in (unsynced, synced)))


def test_a_fork_and_an_evaluation_keep_their_generators_and_modes(tmp_path):
    _run(tmp_path / "run", 4)
    _state(5)
    expected = torch.rand(1), random.random()
    for use in ("fork", "evaluate", "skip"):
        state = _state(5, gain=2.0)
        if use == "fork":
            with Checkpointer(tmp_path / "fork", state) as checkpoints:
                checkpoints.fork(tmp_path / "run")
        elif use == "skip":
            restore(tmp_path / "run", state, skip=["optimizer"])
        else:
            restore(tmp_path / "run", {"model": state["model"]})
        model = state["model"]
        assert (torch.rand(1), random.random()) == expected
        assert (model[1].training, model[3].calls, model[3].gain) == (True, 4, 2.0)
        assert (model[0].weight.grad is None) == (use != "fork")


def test_readers_see_only_the_listed_entries(tmp_path, capsys):
    _run(tmp_path / "run", 4)
    checkpoint, model = read_checkpoint(tmp_path / "run"), _state(1)["model"]
    assert list(checkpoint) == ["model", "optimizer"]
    assert checkpoint["model"].keys() == model.state_dict().keys()
    load_weights(model, tmp_path / "run")
    assert torch.equal(model[0].weight, checkpoint["model"]["0.weight"])
    assert main(["verify", str(tmp_path / "run")]) == main(["show", str(tmp_path / "run")]) == 0
    assert "implicit" not in capsys.readouterr().out


def test_going_back_in_one_process_takes_back_modes_attributes_and_gradients(tmp_path):
    with Checkpointer(tmp_path, state := _state()) as checkpoints:
        checkpoints.save(checkpoints.restore())
        model = state["model"].eval()
        model(torch.ones(2, 4)).sum().backward()
        checkpoints.restore()
    assert (model[2].training, model[3].calls, model[3].hidden) == (True, 0, None)
    assert not hasattr(model[3], "lazy")
    assert not model[0].weight.grad.any()


def test_a_checkpointer_that_is_made_in_mid_run_saves_modes_and_attributes(tmp_path):
    old, new = _state(), _state(gain=2.0)
    old["model"][1].eval()
    old["model"](torch.ones(2, 4)).sum().backward()
    old["optimizer"].step()
    save(tmp_path, old)
    restore(tmp_path, new)
    layer = new["model"][3]
    assert (new["model"][1].training, layer.calls, layer.gain) == (False, 1, 2.0)
    assert bits(layer.mean) == bits(old["model"][3].mean)


def test_a_running_iterator_in_a_module_is_refused_before_any_training(tmp_path):
    (state := _state())["model"][3].ticks = itertools.cycle("ab")
    for call in (lambda saver: saver.restore(), lambda saver: saver.maybe_save(1)):
        with (
            pytest.raises(TypeError, match="'model/3.ticks'"),
            Checkpointer(tmp_path, state) as saver,
        ):
            call(saver)
    save(tmp_path, {"model": state["model"]})


class SetsItselfUp(nn.Sequential):
    def __init__(self, how):
        super().__init__(nn.Linear(2, 2))
        self.how, self.is_new, self.size, self.helper, self.calls = how, True, 0, None, 10

    def forward(self, x):
        if self.is_new and self.how == "hook":
            self[0].register_forward_hook(lambda layer, inputs, output: output * 2)
        elif self.is_new and self.how == "child":
            self.append(nn.Tanh())
        elif not self.size and self.how == "sized child":
            self.size = 3
            self.append(nn.AdaptiveAvgPool1d(self.size))
        elif not self.size and self.how == "child's cache":
            self.size, self[0].mask = 600, torch.ones(600, 600)
        elif not self.helper and self.how == "helper":
            self.helper = type("Unfindable", (), {"scale": lambda _: 3})()
        elif self.is_new:
            x = x * 2
        self.is_new, self.calls = False, self.calls + 1
        x = x * self[0].mask[0, 0] if self.size == 600 else x
        return super().forward(x[None]) * self.calls * (self.helper.scale() if self.helper else 1)


@pytest.mark.parametrize("how", ["hook", "child", "sized child", "child's cache", "helper", None])
def test_a_guard_comes_back_only_if_what_it_stands_for_does(tmp_path, how):
    for step in (0, 1):
        optimizer = torch.optim.SGD((model := SetsItselfUp(how)).parameters())
        with Checkpointer(tmp_path, {"model": model, "optimizer": optimizer}) as checkpoints:
            checkpoints.restore()
            model[0].register_forward_hook(lambda *_: None)  # The script's own, as of a logger.
            if step == 0:
                model(torch.ones(2))
                checkpoints.save(1)
                expected = model(torch.ones(2))
    assert torch.equal(model(torch.ones(2)), expected)


class Stashing(nn.Linear):
    def __init__(self, keep):
        super().__init__(2, 2)
        self.keep, self.calls, self.cache, self.length = keep, 0, None, 0
        self.register_buffer("mask", torch.ones(500, 500), persistent=False)
        self.table, self.rows, self.queue = torch.zeros(500, 500), torch.empty(0, 2), []

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls * (self.keep(self, x) or 1)


def _keyed_cache(layer, x):
    if layer.length < 700:
        layer.cache, layer.length = torch.arange(350_000.0).view(700, -1), 700
    return layer.cache[0, 3].item()


def _oddly_keyed_cache(layer, x):
    if not layer.length:
        layer.cache, layer.length = torch.ones(699, 500), 350
    return layer.cache[0, 3].item()


def _growing(layer, x):
    layer.rows = torch.cat([layer.rows, x.repeat(50_000, 1)])
    return layer.rows.mean().item()


def _queue(layer, x):
    layer.queue = [*layer.queue[-2:], x.repeat(50_000, 1)]
    return sum(layer.queue).mean().item()


def _bank(layer, x):
    layer.cache = torch.zeros(500, 500) if layer.cache is None else layer.cache
    return layer.cache[layer.calls].add_(1).sum().item() + layer.cache.sum().item()


@pytest.mark.parametrize(
    ("keep", "is_state"),
    [
        (lambda layer, x: setattr(layer, "last", layer.weight.repeat(250, 250)), False),
        (lambda layer, x: setattr(layer, "last", {"x": x.repeat(500, 250)}), False),
        (_keyed_cache, False),
        (_oddly_keyed_cache, True),
        (_growing, True),
        (_queue, True),
        (_bank, True),
        (lambda layer, x: layer.table.add_(1)[0, 0].item(), True),
    ],
    ids=[
        "in a graph",
        "detached",
        "with a key",
        "odd key",
        "growing",
        "queue",
        "lazy bank",
        "table",
    ],
)
def test_activations_and_caches_take_no_room_and_large_state_is_kept(tmp_path, keep, is_state):
    def run(directory, last):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((model := Stashing(keep)).parameters())
        with Checkpointer(directory, {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore() + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randn(1, 2)).sum().backward()
                optimizer.step()
                checkpoints.maybe_save(step)
        return bits(model.state_dict())

    for last in (3, 4):
        run(tmp_path / "stopped", last)
    assert (data_files(folder(tmp_path / "stopped", 3))[0].stat().st_size > 100_000) == is_state
    assert run(tmp_path / "stopped", 6) == run(tmp_path / "whole", 6)


def test_gradients_that_a_step_has_used_are_not_saved(tmp_path):
    def size(name, steps, zero):
        optimizer = torch.optim.SGD((model := nn.Linear(500, 500)).parameters())
        with Checkpointer(tmp_path / name, {"model": model, "optimizer": optimizer}) as saver:
            model(torch.ones(500)).sum().backward()
            steps and optimizer.step()
            zero and optimizer.zero_grad(set_to_none=False)
            saver.save(1)
        return data_files(folder(tmp_path / name, 1))[0].stat().st_size // 1_000_000

    assert [
        size("used", True, False),
        size("zeroed", True, True),
        size("unused", False, False),
    ] == [1, 1, 2]


def _draws(directory, peers, saves):
    """Ranks with one seed are peers. Python's generator is seeded alike on all."""
    state = _state()
    torch.manual_seed(100 + rank() // peers)
    np.random.seed(rank())
    with Checkpointer(directory, state) as checkpoints:
        if not checkpoints.restore():
            torch.rand(3), np.random.rand(), random.random()
            state["model"][0].bias.grad = torch.full((6,), float(rank()))
        if saves:
            checkpoints.save(1)
    gradient = state["model"][0].bias.grad[0].item()
    return torch.rand(1).item(), np.random.rand(), random.random(), gradient


def test_peers_share_their_streams_on_another_mesh_and_gradients_are_averaged(tmp_path):
    a, _, b = saved = run_ranks(_draws, 3, tmp_path, 2, True)
    assert [one[0] for one in run_ranks(_draws, 3, tmp_path, 1, False)][:2] == [a[0], b[0]]
    torchs, numpys, pythons, gradients = zip(*run_ranks(_draws, 4, tmp_path, 2, False), strict=True)
    assert torchs == (a[0], a[0], b[0], b[0])
    assert numpys[:3] == tuple(one[1] for one in saved)
    assert len(set(numpys)) == 4
    assert (set(pythons), set(gradients)) == ({a[2]}, {1.0})
    assert _draws(tmp_path, 1, False)[:3] == a[:3]


def test_lazy_modules_resume(tmp_path):
    def run(directory, last):
        torch.manual_seed(0)
        layers = nn.LazyConv1d(2, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(3)
        optimizer = torch.optim.AdamW((model := nn.Sequential(*layers)).parameters())
        with Checkpointer(directory, {"model": model, "optimizer": optimizer}) as checkpoints:
            for step in range(checkpoints.restore() + 1, last + 1):
                optimizer.zero_grad()
                model(torch.randn(4, 3, 2)).square().mean().backward()
                optimizer.step()
                checkpoints.maybe_save(step)
        return bits(model.state_dict())

    for last in (1, 2):
        run(tmp_path / "stopped", last)
    assert run(tmp_path / "stopped", 4) == run(tmp_path / "whole", 4)
