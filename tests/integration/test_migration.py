"""Each row of docs/migration.md: its "New" cell is run as written, and does what the row says."""

import argparse
import contextlib
import json
import random
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from pages import snippets
from strictness import warnings_are_errors
from torch import nn
from torch.utils.data import DataLoader

import tk_all as tk
from ranks import run_alone
from scripts import REPOSITORY, same_checkpoint

PAGE = REPOSITORY / "docs/migration.md"
ROWS = {
    re.search(r"`(\w+)", old)[1]: re.findall(r"`(.+?)`", new)
    for old, new in re.findall(r"^\| (.*?`.*?) \| (.*?) \|", PAGE.read_text("utf-8"), re.MULTILINE)
}
CHECKS = {}
WARNINGS = {"partially_load": ["head.weight"], "load_pretrain": ["fc6"]}


def row(check):
    """Register the check of the row whose first old name is the function's."""
    CHECKS[check.__name__] = check
    return check


class New:
    """Evaluates the code spans of a row's "New" cell, with the given variables."""

    def __init__(self, spans):
        self._spans = spans

    def __call__(self, span=0, **variables):
        code = self._spans[span].removeprefix("world = ")
        return eval(code, {**vars(tk), "DataLoader": DataLoader, **variables})


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


@row
def set_seed(new):
    new(seed=5)
    assert random.random() == random.Random(5).random()
    assert torch.rand(()) == torch.rand((), generator=torch.Generator().manual_seed(5))


@row
def initialize_seed_cudnn(new):
    assert new(seed=-1, deterministic=False) >= 0
    assert torch.backends.cudnn.benchmark
    new(seed=1, deterministic=True)
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.backends.cudnn.benchmark


class Draws:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return random.random()


@row
def customized_worker_init_fn(new):
    assert len({draw.item() for draw in new(dataset=Draws())}) == 4


@row
def init_distributed_mode(new):
    world = new(args=argparse.Namespace(dist_url="env://"))
    assert (world.rank, world.size, world.local_rank, world.device.type) == (0, 1, 0, "cpu")


@row
def get_rank(new):
    assert (new(0), new(1)) == (0, 1)


@row
def get_gpu_architecture(new):
    assert new() == 0


@row
def average_gradients(new):
    model = nn.Linear(1, 1)
    model(torch.tensor([3.0])).backward()
    new(model=model)
    assert model.weight.grad.item() == 3


@row
def build_optimizer(new):
    assert new(model=network(), config={"name": "sgd", "lr": 0.1}).defaults["momentum"] == 0
    with pytest.raises((TypeError, ValueError), match="momentun"):
        new(model=network(), config={"name": "sgd", "momentun": 0.9})


@row
def build_lr_scheduler(new):
    optimizer = torch.optim.SGD(network().parameters(), lr=1.0)
    scheduler = new(optimizer=optimizer, config={"milestones": [1]}, steps_per_epoch=2)
    rates = []
    for _ in range(3):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx([1, 1, 0.1])


@row
def clip_grads(new):
    model = nn.Linear(1, 1)
    model.weight.grad, model.bias.grad = torch.tensor([[3.0]]), torch.tensor([4.0])
    assert new(model=model.parameters(), max_norm=1) == 5
    assert model.bias.grad.item() == pytest.approx(0.8, abs=1e-5)


@row
def frozen_bn_stats(new):
    model = network()
    new(model=model, freeze_affine=True)
    model.train()(torch.randn(3, 4))
    assert not model[1].running_mean.any()
    assert not model[1].weight.requires_grad


@row
def restart_from_checkpoint(new):
    old = network()
    torch.save({"state_dict": old.state_dict(), "epoch": 7}, "old.pth")
    state = {"state_dict": network(), "epoch": 0, "count": 0}
    arguments = {"folder": "run", "state": state, "path": "old.pth", "new_entries": ["count"]}
    assert new(**arguments) == 0
    assert state["epoch"] == 7
    assert torch.equal(state["state_dict"][0].weight, old[0].weight)
    with tk.Checkpointer("run", later := dict(state)) as checkpoints:
        checkpoints.fork("old.pth", skip=["count"])
        later["count"] = 3
        checkpoints.save(1)
    assert new(**arguments) == 1
    assert state["count"] == 3  # It was skipped only the first time.


@row
def partially_load(new):
    model = nn.ModuleDict({"se_module": nn.Linear(1, 1), "head": nn.Linear(1, 2, bias=False)})
    source = {f"module.{name}": torch.ones_like(t) for name, t in model.state_dict().items()}
    source["module.head.weight"] = torch.ones(5, 1)
    assert list(new(model=model, source=source).mismatched) == ["head.weight"]
    assert model["se_module"].bias.item() == 1


@row
def load_pretrain(new):
    model = nn.Linear(1, 1, bias=False)
    weights = {f"module.{name}.weight": torch.ones(1, 1) for name in ("backbone", "fc6", "fc7")}
    torch.save({"teacher": weights}, "old.pth")
    arguments = {"model": model, "path": "old.pth", "state_dict_key": "teacher"}
    arguments |= {"replace_prefix": "backbone.", "replace_to": ""}
    assert not new(**arguments, delete_prefix=["fc6", "fc7"]).unexpected
    assert model.weight.item() == 1
    assert len(new(**arguments, delete_prefix="fc").unexpected) == 2


@row
def initialize_exp(new):
    new(folder="runs/new", args=argparse.Namespace(lr=0.1)).close()
    assert json.loads(Path("runs/new/config.json").read_text()) == {"lr": 0.1}


@row
def create_logger(new):
    for _ in range(2):
        new(0, log_file="my.log")
    new(1).info("once only")
    assert Path("my.log").read_text().count("once only") == 1


@row
def Logger(new):
    with new(path="epochs.tsv", header=["epoch"]) as table:
        table.log({"epoch": 0})
        saved = table.state_dict()
        table.log({"epoch": 1})
    with new(path="epochs.tsv", header=["epoch"]) as table:
        table.load_state_dict(saved)
        table.log({"epoch": 1})
    assert Path("epochs.tsv").read_text().split() == ["epoch", "0", "1"]


@row
def AverageMeter(new):
    meter = new(0, length=2)
    for value, count in [(100, 1), (1, 3), (5, 1)]:
        new(1, update=meter.update, val=value, num=count)
    assert (meter.val, meter.avg) == (5, 2)


@row
def Statistics(new):
    meters = new()
    for loss in (1, 2):
        meters.update(loss=loss)
    assert meters.flush("sum") == {"loss": 3}


@row
def parameters_string(new):
    assert "0.weight" in new(model=network())


@row
def bool_flag(new):
    assert [new()(word) for word in ("on", "off", "yes", "no")] == [True, False, True, False]


@row
def DistributedSampler(new):
    sampler = new(dataset=range(50), round_down=False)
    first = list(sampler)
    sampler.set_epoch(1)
    assert sorted(sampler) == sorted(first) == list(range(50))
    assert list(sampler) != first


@row
def move_to_device(new):
    pair = namedtuple("pair", ["name", "x"])("text", torch.ones(1))
    moved = new(data=pair, device="meta")
    assert (moved.name, moved.x.is_meta, pair.x.is_meta) == ("text", True, False)


@row
def asynchronous_load(new):
    items = new(iterable=(1 // number for number in (1, 0)), device="cpu")
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)


def check_row(name, folder):
    with contextlib.chdir(folder), warnings_are_errors(WARNINGS.get(name, ())):
        CHECKS[name](New(ROWS[name]))


@pytest.mark.parametrize("name", ROWS)
def test_row_works_as_written(name, tmp_path):
    run_alone(check_row, name, tmp_path)


def carry_an_old_run_on(folder, stop_at):
    """Run the page's example, and return the epochs that it trained in."""
    [(_, example)] = snippets(PAGE)
    namespace, epochs, maybe_save = {}, [], tk.Checkpointer.maybe_save

    def watch(self, step):
        epochs.append(namespace["epoch"])
        maybe_save(self, step)
        if step == stop_at:
            self.save(step)
            raise SystemExit

    tk.Checkpointer.maybe_save = watch
    tk.seed_everything(0)
    with contextlib.chdir(folder), warnings_are_errors(), contextlib.suppress(SystemExit):
        exec(example, namespace)
    return epochs


def test_old_run_goes_on_at_its_epoch_and_then_resumes_exactly(tmp_path):
    unbroken, stopped = tmp_path / "unbroken", tmp_path / "stopped"
    unbroken.mkdir()
    stopped.mkdir()
    assert run_alone(carry_an_old_run_on, unbroken, None) == [7, 7, 7, 8, 8, 8]
    attempts = [run_alone(carry_an_old_run_on, stopped, step) for step in (2, 4, None)]
    assert attempts == [[7, 7], [7, 8], [8, 8]]
    assert same_checkpoint(unbroken, stopped)
