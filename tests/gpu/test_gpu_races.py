"""No race between streams, or between a stream and the host, and proof that one would show.

torch's stream sanitizer sees kernels that touch the same GPU memory. It does not see host memory
or the reuse of freed blocks. Those races show as wrong values, since the simulator holds back each
copy until something waits for it.
"""

import contextlib
import os
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import tk_all as tk
from ranks import outcomes, run_alone, run_ranks
from simulated_gpus import ACTIVE

pytestmark = pytest.mark.gpus(1)
always_shows = pytest.mark.skipif(not ACTIVE, reason="a real GPU may win the race")
Stream, Event = torch.cuda.Stream, torch.cuda.Event


def sanitized(body, *arguments):
    from torch.cuda._sanitizer import cuda_sanitizer

    cuda_sanitizer.enable()
    os.register_at_fork(after_in_child=cuda_sanitizer.disable)  # It would use CUDA in a worker.
    return body(*arguments)


def without(package, methods, body, *arguments):
    """Run `body` as if `package` had no call of `methods`. A poll finds its event passed."""

    def remove(owner, name):
        original = getattr(owner, name)

        def method(*args):
            ours = sys._getframe(1).f_globals["__name__"].startswith(package)
            return True if ours else original(*args)

        setattr(owner, name, method)

    for owner, name in methods:
        remove(owner, name)
    return body(*arguments)


HOST_WAIT = [(Event, "synchronize"), (Event, "query")]


def snapshots(folder, own_stream=False):
    """Return the first and last value that each of three checkpoints holds."""
    with torch.cuda.stream(Stream()) if own_stream else contextlib.nullcontext():
        state = {"weight": torch.zeros(100_000, device="cuda")}
        with tk.Checkpointer(folder, state, keep=3) as checkpoints:
            for step in 1, 2, 3:  # They share one pinned buffer.
                state["weight"].add_(1)
                checkpoints.save(step)
            checkpoints.wait()  # No kernel follows, which would bring the last copy about.
    saved = [load_file(file).popitem()[1] for file in sorted(folder.glob("*/*.safetensors"))]
    return [(weight[0].item(), weight[-1].item()) for weight in saved]


@pytest.mark.parametrize("own_stream", [False, True])
def test_snapshots_are_of_their_steps(tmp_path, own_stream):
    assert run_alone(sanitized, snapshots, tmp_path, own_stream) == [(1, 1), (2, 2), (3, 3)]


@always_shows
def test_a_writer_that_does_not_wait_for_the_snapshot_is_caught(tmp_path):
    assert run_alone(without, "tk_ckpt", HOST_WAIT, snapshots, tmp_path)[-1] != (3, 3)


class Numbered:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.full((100_000,), float(index))


SOURCES = {
    "no workers": lambda: tk.Loader(Numbered(), 1, device="cuda"),
    "workers": lambda: tk.Loader(Numbered(), 1, num_workers=1, device="cuda"),
    "prefetch": lambda: tk.prefetch(tk.Loader(Numbered(), 1), device="cuda"),
}
IN_ORDER = [float(index) for index in range(24)]


def batches(source):
    """Return the number in each batch, as a GPU sees it that lags behind by the whole epoch."""
    seen = torch.zeros(24, 1, 100_000, device="cuda")
    for index, batch in enumerate(SOURCES[source]()):
        seen[index].copy_(batch)  # A copy is held back, while a kernel would run at once.
    return seen[:, 0, -1].tolist()


@pytest.mark.parametrize("source", SOURCES)
def test_batches_arrive_whole(source):
    assert run_alone(batches, source) == IN_ORDER


@pytest.mark.parametrize("source", ["no workers", "workers"])
def test_the_sanitizer_passes_the_transfer(source):
    assert run_alone(sanitized, batches, source) == IN_ORDER


@always_shows
@pytest.mark.parametrize(
    ("source", "methods"),
    [
        pytest.param("no workers", [(torch.Tensor, "record_stream")], id="record_stream"),
        pytest.param("workers", HOST_WAIT, id="pinned buffer reused early"),
    ],
)
def test_a_transfer_that_lacks_a_step_is_caught(source, methods):
    assert run_alone(without, "tk_data", methods, batches, source) != IN_ORDER


def first_of_loader():
    return next(iter(tk.Loader([torch.full((1000,), 7.0)], 1, device="cuda"))).sum().item()


@always_shows
def test_a_batch_that_is_used_without_waiting_for_its_event_is_caught():
    assert run_alone(first_of_loader) == 7000
    lacking = ["tk_data", [(Stream, "wait_event"), *HOST_WAIT]]
    assert run_alone(without, *lacking, first_of_loader) != 7000


def train(micro_batches):
    """Return the gradient of the first weight, whose mean over ranks and micro-batches is 2."""
    layers = [nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)]
    for layer in layers:
        nn.init.ones_(layer.weight)
    model = tk.parallelize(nn.Sequential(*layers).cuda(), bucket_cap_mb=1e-6)
    x = torch.full((1, 1), dist.get_rank() + 1.0, device="cuda")
    for _ in range(3):  # DDP builds its buckets anew after the first step.
        model.zero_grad()
        steps = tk.accumulate(model, range(micro_batches)) if micro_batches else [None]
        for _ in steps:
            model(x).sum().backward()
        tk.clip_grads(model, 100)
    return layers[0].weight.grad.item()


@pytest.mark.gpus(3)
@pytest.mark.parametrize("micro_batches", [0, 2], ids=["overlapped sums", "accumulate"])
def test_the_sanitizer_passes_the_sums(micro_batches):
    assert run_ranks(sanitized, 3, train, micro_batches, backend="nccl") == [2, 2, 2]


@pytest.mark.gpus(3)
def test_sums_that_do_not_wait_for_the_backward_pass_are_caught():
    lacking = ["tk_dist", [(Stream, "wait_stream")]]
    ended = outcomes(sanitized, 3, without, *lacking, train, 0, backend="nccl")
    assert all("CUDASanitizerErrors" in outcome.error for outcome in ended)
