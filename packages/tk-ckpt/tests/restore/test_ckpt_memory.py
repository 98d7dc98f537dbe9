"""A save or a restore frees its copies at once, as many scripts turn the garbage collector off."""

import contextlib
import gc

import pytest
import torch
from ckpt_support import Box, data_files, flip, folder, rank, save, train, training
from torch import nn

from ranks import run_ranks
from tk_ckpt import Checkpointer, PerRank

WIDTH = 131  # No tensor of torch's own, or of another test, has this size.


class Copying(nn.Linear):
    """Its state dict is a copy, as FSDP1's is, and it has loading code of its own."""

    def state_dict(self, **options):
        return {key: value.clone() for key, value in super().state_dict(**options).items()}

    def load_state_dict(self, state):
        return super().load_state_dict(state)


def _state():
    others = {"a": Box(torch.ones(WIDTH)), "b": Box(), "copying": Copying(2, WIDTH)}
    own = PerRank(torch.full((WIDTH,), rank()))
    return train(training(width=WIDTH), range(1)) | others | {"own": own}


@contextlib.contextmanager
def _tensors_left_in_cycles():
    """Yield a list, which afterwards has the shapes of tensors that only the collector can free."""
    shapes = []
    gc.collect()
    gc.disable()
    try:
        yield shapes
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        shapes += [x.shape for x in gc.garbage if type(x) is torch.Tensor and WIDTH in x.shape]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def _use(root, case):
    state = _state()
    save(root / "source", state, 1, 2)
    if case == "corrupt" and rank() == 0:
        flip(data_files(folder(root / "source", 2))[0])
    directory = root / ("fork" if case == "fork" else "source")
    with Checkpointer(directory, state) as checkpoints, _tensors_left_in_cycles() as shapes:
        step = checkpoints.fork(root / "source") if case == "fork" else checkpoints.restore()
        checkpoints.save(3)
        checkpoints.wait()
    return step, shapes


@pytest.mark.parametrize(("case", "step"), [("resume", 2), ("fork", 2), ("corrupt", 1)])
def test_no_copy_of_a_tensor_waits_for_the_garbage_collector(tmp_path, case, step):
    assert _use(tmp_path, case) == (step, [])


def test_nor_does_one_on_several_ranks(tmp_path):
    assert run_ranks(_use, 3, tmp_path, "corrupt") == [(1, [])] * 3
