"""What the Checkpointer's tests share."""

import contextlib
import copy
import logging
import struct
import time
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from tk_ckpt import Checkpointer


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def save(directory, state, *steps, metrics=None, **options):
    with Checkpointer(directory, state, **options) as checkpoints:
        for step in steps or [1]:
            checkpoints.save(step, metrics)


def restore(directory, state, *args, **options):
    with Checkpointer(directory, state) as checkpoints:
        return checkpoints.restore(*args, **options)


def loaded(directory, name, *args, **options):
    """Return an entry as `None` accepts it."""
    state = {name: None}
    restore(directory, state, *args, **options)
    return state[name]


def save_counts(directory, *steps, **options):
    """Save a tensor that holds the step."""
    state = {}
    with Checkpointer(directory, state, **options) as checkpoints:
        for step in steps:
            state["x"] = torch.full((100,), step)
            checkpoints.save(step)


def restored_count(directory, *args, **options):
    """Return the restored step, having checked that the tensor of `save_counts` agrees."""
    state = {"x": torch.zeros(100, dtype=torch.int64)}
    step = restore(directory, state, *args, **options)
    assert state["x"].tolist() == [step] * 100
    return step


@contextlib.contextmanager
def messages(level=logging.WARNING):
    """Collect what the package logs, from any thread. Unlike `caplog`, this works in a rank."""
    logger, handler, found = logging.getLogger("tk.ckpt"), logging.Handler(level), []
    handler.emit = lambda record: found.append(record.getMessage())
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def folder(directory, step):
    return directory / f"step-{step:09d}"


def steps_in(directory):
    return sorted(int(path.name[5:]) for path in directory.glob("step-*"))


def leftovers(directory):
    return [p.name for p in directory.iterdir() if p.name[0] == "." and p.name != ".lock"]


def data_files(checkpoint):
    return sorted(checkpoint.glob("*.safetensors"))


def flip(path, position=-1, bit=0):
    data = bytearray(path.read_bytes())
    data[position] ^= 1 << bit
    path.write_bytes(data)


def network(seed=0, width=7):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2))


def training(seed=0, width=7, wrap=lambda model: model):
    model = wrap(network(seed, width))
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def train(state, steps):
    """Take the numbered steps, each on a batch that depends on its number and on the rank."""
    for step in steps:
        batch = torch.randn(8, 5, generator=torch.Generator().manual_seed(100 * step + rank()))
        state["optimizer"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
    return state


def contents(state):
    """Copy the state of each entry."""
    return {
        name: copy.deepcopy(value.state_dict() if hasattr(value, "state_dict") else value)
        for name, value in state.items()
    }


def bits(value):
    """Return something whose == compares types and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        dense = (
            value.detach()
            .resolve_conj()
            .resolve_neg()
            .reshape(-1)
            .clone(memory_format=torch.contiguous_format)
        )
        return "tensor", value.dtype, tuple(value.shape), dense.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return kind is np.ndarray, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, [(bits(key), bits(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return kind, [bits(item) for item in value]
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(bits(item)) for item in value)
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    return kind, value


class Box:
    """A stateful object that adopts what it is given."""

    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Tally(Box):
    """Per-rank state: on a new world size, rank 0 takes the sum."""

    def reshard_state(self, states, rank, world_size):
        return {"value": sum(state["value"] for state in states) * (rank == 0)}


def every_kind_of_data():
    """The checkpoint in `format-1` holds this, so it may not change."""
    return {
        "atoms": [None, True, 0, -1, 1.0, -0.0, 5e-324, "", 'é "\n\U0001f600', "\ud83d\ude00"],
        "not finite": [float("nan"), -float("nan"), float("inf"), -float("inf")],
        "big": [2**53, -(2**200)],
        "complex": complex(1, float("inf")),
        "bytes": [b"\x00\xff", bytearray(b"ab"), bytes(range(256)) * 17],
        "tuple": (1, (2, [3]), ()),
        "sets": [{1, "a", (2, 3)}, frozenset({1.5})],
        "keys": {1: "int", "1": "text", (1, 2): "tuple", None: "none", 2.5: "float", b"": "bytes"},
        "looks like a tag": {"tensor": "x"},
        "OrderedDict": OrderedDict(b=1, a=2),
        "Counter": Counter({30: 2, 60: 1}),
        "defaultdict": defaultdict(list, a=[1]),
        "deque": deque([1, 2], maxlen=3),
        "range": range(1, 10, 3),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1")],
        "scalars": [np.float32(0.1), np.uint64(2**64 - 1), np.bool_(True), np.datetime64("2020")],
        "array": np.arange(6, dtype=np.uint32).reshape(2, 3),
        "arrays": [
            np.array(["a", "bc"]),
            np.arange(3, dtype=">i2"),
            np.zeros((0, 2)),
            np.array(1.5),
        ],
        "record": np.array([(1, 2.5)], dtype=[("n", "<i4"), ("x", "<f8")]),
        "tensors": [torch.tensor([1 + 2j]), torch.arange(6.0).view(2, 3).T, torch.zeros(0)],
    }
