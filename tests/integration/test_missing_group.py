"""A model that is split over ranks, in scripts that never call `accumulate`."""

import contextlib
import itertools
import logging.handlers
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def checkpointers(grid, folder):
    group, folders = grid["dp"].get_group(), (folder / str(n) for n in itertools.count())

    def train(model, seeded=group, random=group, meters=group, loader=group):
        tk.seed_everything(0, per_rank=True, group=seeded)
        state = {"model": model, "random": tk.RandomState(group=random)}
        state |= {"meters": tk.Meters(group=meters), "loader": tk.Loader(range(8), 4, group=loader)}
        with tk.Checkpointer(next(folders), state) as checkpoints:
            checkpoints.maybe_save(1)
            checkpoints.maybe_save(2)

    for model in split(grid["pp"]), fully_shard(split(grid["pp"]), mesh=grid["dp"]):
        for name, call in {
            "seeded": "seed_everything(per_rank=True)",
            "loader": "Loader()",
        }.items():
            with pytest.raises(ValueError, match=re.escape(f"but there is no group= in {call}.")):
                train(model, **{name: None})
        for name, call in {"random": "RandomState()", "meters": "Meters()"}.items():
            with told("'weight' is split", f"no group= in {call}."):
                train(model, **{name: None})
        with told():
            train(model)
    with told():
        train(fully_shard(layer(), mesh=grid), None, None, None, None)

    # A pipeline stage, or a split made by hand, shows only in the group of another entry.
    grouped = (
        tk.Loader(range(8), 4, group=group),
        tk.Meters(group=group),
        tk.RandomState(group=group),
    )
    for entry in grouped:
        with (
            told(f"The {type(entry).__name__} has a group", "Meters()"),
            tk.Checkpointer(next(folders), {"entry": entry, "meters": tk.Meters()}) as checkpoints,
        ):
            checkpoints.maybe_save(1)
    with told():
        train(layer(), meters=dist.group.WORLD)


def run_all(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    checkpointers(grid, folder)


def test_a_missing_group_is_refused_or_told_once_and_a_sound_script_hears_nothing(tmp_path):
    run_ranks(run_all, 4, tmp_path)
