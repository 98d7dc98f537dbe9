"""`accumulate` under FSDP2 against stock FSDP2, and the clipping of sharded gradients.

Parts: step, passes, clip. With two GPUs the ranks use NCCL.
"""

import functools
import sys
from unittest import mock

import torch
from bench_dist import device, launch, measure_slowest, report_both, transformer
from harness import describe_machine
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tk_dist
import tk_optim
from tk_dist._accumulate.fsdp import ExactUnit
from tk_dist._sums import exact

RANKS, SHARE, ROUNDS = 2, 2, 5


def sharded_transformer():
    model, mesh = transformer(), init_device_mesh(device().type, (RANKS,))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    return model


def time_steps(tokens):
    model = sharded_transformer()
    micro_batches = list(torch.randn(SHARE, tokens // 128, 128, 384, device=device()))

    def stock():
        model.zero_grad()
        for x in micro_batches:
            (model(x).square().mean() / SHARE).backward()

    def ours():
        model.zero_grad()
        for _, x in tk_dist.accumulate(model, micro_batches):
            model(x).square().mean().backward()

    return measure_slowest({"tk": ours, "stock FSDP2": stock}, ROUNDS)


class Passes(TorchDispatchMode):
    """Counts kernels, and the bytes of their inputs and outputs. Views and allocations are free."""

    kernels = traffic = 0

    def count(self, *tensors):
        self.kernels += 1
        self.traffic += sum(t.nbytes for t in tree_leaves(tensors) if isinstance(t, torch.Tensor))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not (op.is_view or "empty" in op.name()):
            self.count(args, result)
        return result


def count_passes(fused):
    """Return the kernels, and the bytes a parameter, of one unit's part in one micro-batch."""
    layer, collect, passes = sharded_transformer()[0], ExactUnit.collect, Passes()

    def counted(unit):
        with passes:
            collect(unit)

    def kernel(rows, *sums):
        passes.count(rows, sums, sums)  # It reads the rows and the sums, and writes the sums.

    with (
        mock.patch.object(exact, "_fused", return_value=kernel if fused else None),
        mock.patch.object(exact, "_CPU_ELEMENTS", exact._GPU_ELEMENTS),
        mock.patch.object(ExactUnit, "collect", counted),
    ):
        for _, x in tk_dist.accumulate(layer, torch.randn(2, 1, 8, 384, device=device())):
            passes.kernels = passes.traffic = 0  # The first also makes the sums.
            layer(x).sum().backward()
    return passes.kernels, passes.traffic / sum(p.numel() for p in layer.parameters())


def time_clipping():
    model = sharded_transformer()
    model(torch.randn(1, 8, 384, device=device())).sum().backward()
    stock = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    ours = functools.partial(tk_optim.clip_grads, model, 1.0)
    return measure_slowest({"tk": ours, "clip_grad_norm_": stock}, 4 * ROUNDS)


def step():
    for tokens in 128, 512, 2048:
        title = f"10 million parameters, {RANKS} ranks, {SHARE} micro-batches of {tokens} tokens"
        report_both(title, time_steps, RANKS, tokens, peer="stock FSDP2", target=1.1)


def passes():
    print(f"\nA unit's gradients in one micro-batch, on {RANKS} ranks; at most 5 and 30 when fused")
    for name, fused in ("fused", True), ("not fused", False):
        kernels, traffic = launch(count_passes, RANKS, fused)[0]
        print(f"  {name:12}{kernels:4} kernels{traffic:6.0f} bytes a parameter", flush=True)


def clip():
    title = f"Clipping 10 million gradients on {RANKS} ranks"
    report_both(title, time_clipping, RANKS, peer="clip_grad_norm_", target=1.5)


if __name__ == "__main__":
    describe_machine()
    parts = {"step": step, "passes": passes, "clip": clip}
    for part in sys.argv[1:] or parts:
        parts[part]()
