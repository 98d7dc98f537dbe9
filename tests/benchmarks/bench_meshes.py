"""`accumulate` under FSDP2 against stock FSDP2, and the clipping of sharded gradients.

Parts: step, clip. With two GPUs the ranks use NCCL.
"""

import functools
import sys

import torch
from bench_dist import device, measure_slowest, report_both, transformer
from harness import describe_machine
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tk_dist
import tk_optim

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


def time_clipping():
    model = sharded_transformer()
    model(torch.randn(1, 8, 384, device=device())).sum().backward()
    stock = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    ours = functools.partial(tk_optim.clip_grads, model, 1.0)
    return measure_slowest({"tk": ours, "clip_grad_norm_": stock}, 4 * ROUNDS)


def step():
    for tokens in 128, 512, 2048:
        title = f"10 million parameters, {RANKS} ranks, {SHARE} micro-batches of {tokens} tokens"
        report_both(title, time_steps, RANKS, tokens, peer="stock FSDP2", target=1.15)


def clip():
    title = f"Clipping 10 million gradients on {RANKS} ranks"
    report_both(title, time_clipping, RANKS, peer="clip_grad_norm_")


if __name__ == "__main__":
    describe_machine()
    for part in sys.argv[1:] or ["step", "clip"]:
        {"step": step, "clip": clip}[part]()
