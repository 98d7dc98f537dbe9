"""A model that is split over ranks, in scripts that never call `accumulate`."""

import contextlib
import logging.handlers
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import tk_all as tk
from ranks import run_ranks

pytestmark = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU"
)


@contextlib.contextmanager
def told(*texts):
    """Expect one warning with all of `texts`, on rank 0 alone. Without any, expect none."""
    handler = logging.handlers.BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    logging.getLogger("tk").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    logging.getLogger("tk").removeHandler(handler)
    said = [record.getMessage() for record in handler.buffer]
    said += [str(one.message) for one in caught if one.filename == __file__]
    assert len(said) == bool(texts and dist.get_rank() == 0), (texts, said)
    assert all(text in message for message in said for text in texts), said


def layer():
    torch.manual_seed(0)
    return nn.Linear(4, 4)


def split(mesh):
    return parallelize_module(layer(), mesh, ColwiseParallel())


def stage_of(model, stages):
    ends = [torch.zeros(1, 4, requires_grad=True)] * 2
    return PipelineStage(
        model, stages.rank(), stages.size(), torch.device("cpu"), *ends, group=stages
    )


def read(**ranks):
    loader = tk.Loader(range(8), 4, **ranks)
    for _ in loader.epochs(2):
        list(loader)


def loaders(grid):
    dp, other = grid["dp"], grid["pp"]
    models = {
        "tensor parallelism": [lambda: split(other), lambda: fully_shard(split(other), mesh=dp)],
        "stage of a pipeline": [lambda: stage_of(layer(), other.get_group())],
        "only 2 ranks": [
            lambda: fully_shard(layer(), mesh=dp),
            lambda: tk.parallelize(layer(), process_group=dp.get_group()),
        ],
    }
    for text, makers in models.items():
        for make in makers:
            _model = make()
            with told(text, "group=mesh"):
                read()
            with told():
                read(group=dp.get_group())
                read(group=dist.group.WORLD)
                read(world_size=1)
    _model = split(other)
    with told("tensor parallelism", "rank and world_size"):
        list(tk.DistributedSampler(range(8)))

    for make in fully_shard, lambda model: fully_shard(model, mesh=grid), tk.parallelize:
        _model = make(layer())
        with told():
            read()


def checkpointers(grid, folder):
    group = grid["dp"].get_group()

    def train(model, seeded=group, random=group, meters=group):
        tk.seed_everything(0, per_rank=True, group=seeded)
        state = {"model": model, "random": tk.RandomState(group=random)}
        with tk.Checkpointer(folder, state | {"meters": tk.Meters(group=meters)}) as checkpoints:
            checkpoints.maybe_save(1)
            checkpoints.maybe_save(2)

    for model in split(grid["pp"]), fully_shard(split(grid["pp"]), mesh=grid["dp"]):
        calls = {"seeded": "seed_everything(per_rank=True)", "random": "RandomState()"}
        for name, call in (calls | {"meters": "Meters()"}).items():
            with told("'weight' is split", f"no group= in {call}."):
                train(model, **{name: None})
        with told():
            train(model)
    with told():
        train(fully_shard(layer(), mesh=grid), None, None, None)

    # A pipeline stage, or a split made by hand, shows only in the group of another entry.
    grouped = (
        tk.Loader(range(8), 4, group=group),
        tk.Meters(group=group),
        tk.RandomState(group=group),
    )
    for entry in grouped:
        with (
            told(f"The {type(entry).__name__} has a group", "Meters()"),
            tk.Checkpointer(folder, {"entry": entry, "meters": tk.Meters()}) as checkpoints,
        ):
            checkpoints.maybe_save(1)
    with told():
        train(layer(), meters=dist.group.WORLD)


def clipping(grid):
    def clip(model, max_norm):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        for _ in range(2):
            tk.clip_grads(model.parameters(), max_norm)

    stage = stage_of(layer(), grid["pp"].get_group())
    for part in stage.submod, fully_shard(layer(), mesh=grid["dp"]):
        with told():
            clip(part, torch.inf)
        with told("one stage of a pipeline", "group=stages"):
            clip(part, 1)
    with told():
        clip(layer(), 1)
        clip(fully_shard(layer(), mesh=grid), 1)


def run_all(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    loaders(grid)
    checkpointers(grid, folder)
    clipping(grid)


def test_a_missing_group_is_told_once_and_a_sound_script_hears_nothing(tmp_path):
    run_ranks(run_all, 4, tmp_path)
