"""Models and comparisons shared by the tests."""

import hashlib
import socket
import time
from pathlib import Path

import torch
from torch import nn

from ranks import CONTEXT, PRELOADED

# The first torch.compile imports these, which would take a second on every rank.
COMPILER = ["torch._dynamo.repro.after_dynamo", "torch.export._trace", "torch._inductor.sizevars"]
CONTEXT.set_forkserver_preload([*PRELOADED, *COMPILER])


class Net(nn.Module):
    """BatchNorm, dropout, tied weights, a branch that few batches take and one that none do."""

    def __init__(self, *, branches=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(6, 37), nn.BatchNorm1d(37), nn.ReLU(), nn.Dropout(0.2))
        self.first, self.second, self.head = nn.Linear(37, 37), nn.Linear(37, 37), nn.Linear(37, 3)
        self.second.weight = self.first.weight
        if branches:
            self.sometimes = nn.Sequential(nn.Linear(37, 37), nn.BatchNorm1d(37))
            self.never = nn.Linear(2, 2)

    def forward(self, x, detour=False):
        x = self.second(self.first(self.body(x)).tanh())
        return self.head(self.sometimes(x) if detour else x)


def batch(*keys, rows=5, width=6):
    """Return the batch that `keys` name. Dropout after this call follows them too."""
    torch.default_generator.manual_seed(hash(keys) % 2**32)
    return torch.randn(rows, width)


def bits(*tensors):
    """Return a digest that tells -0.0 from 0.0, and None from both."""
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor is None:
            digest.update(b"None")
        else:
            digest.update(tensor.detach().to_dense().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def state_bits(model, optimizer=None):
    moments = optimizer.state_dict()["state"] if optimizer else {}
    values = [value for key in sorted(moments) for value in moments[key].values()]
    return bits(*model.state_dict().values(), *values)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def wait_until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited 60 s for {what}"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def bytes_sent():
    """Return what the kernel has seen this process write, which includes gloo's sockets."""
    return int(Path("/proc/self/io").read_text().split()[3])
