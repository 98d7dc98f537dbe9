"""EMA, clipping and AdamW on the CPU. Arguments select parts: ema, clip, shards, host, adamw."""

import sys

import timm.utils
import torch
from harness import describe_machine, measure, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tk_dist
from tk_optim import EMA, build_optimizer, clip_grads

TIMING = {"rounds": 15, "calls": 3}


def resnet50(*, tiny=False):
    """`tiny` cuts each tensor to one element, which leaves only the host's work."""
    model = timm.create_model("resnet50")
    if tiny:
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.flatten()[:1].clone()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def ema(*, tiny=False):
    model = resnet50(tiny=tiny)
    ours, theirs = EMA(model), timm.utils.ModelEmaV3(model)
    sources = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    targets = [tensor.clone() for tensor in sources]
    contenders = {
        "tk": ours.update,
        "timm ModelEmaV3": lambda: theirs.update(model),
        "floor: one _foreach_lerp_ over fixed lists": lambda: torch._foreach_lerp_(
            targets, sources, 1e-4
        ),
    }
    title = "EMA.update" + (", host work only" if tiny else "")
    target = None if tiny else 1
    report(title, measure(contenders, **TIMING), peer="timm ModelEmaV3", target=target)


def clip(*, tiny=False):
    model = resnet50(tiny=tiny)
    grads = [parameter.grad for parameter in model.parameters()]
    one = torch.ones(())

    def floor():
        torch._foreach_norm(grads)
        torch._foreach_mul_(grads, one)

    contenders = {
        "tk": lambda: clip_grads(model),
        "tk, given parameters()": lambda: clip_grads(model.parameters()),
        "clip_grad_norm_": lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 35),
        "bare _foreach_norm and _foreach_mul_": floor,
    }
    title = "clip_grads" + (", host work only" if tiny else "")
    report(title, measure(contenders, **TIMING), peer="clip_grad_norm_", target=None if tiny else 1)


def time_shards():
    layers = [torch.nn.TransformerEncoderLayer(384, 6, 1536) for _ in range(6)]
    model = fully_shard(torch.nn.Sequential(*layers), mesh=init_device_mesh("cpu", (2,)))
    parameters = list(model.parameters())

    def new_gradients():  # So that every call has to scale them.
        for parameter in parameters:
            parameter.grad = 3 * parameter.detach()
        torch.distributed.barrier()

    contenders = {
        "tk": lambda: clip_grads(model, 1.0),
        "clip_grad_norm_": lambda: torch.nn.utils.clip_grad_norm_(parameters, 1.0),
    }
    return measure(contenders, rounds=21, setup=new_gradients)


def shards():
    title = "clip_grads on FSDP2 shards: 10 million gradients on 2 ranks"
    report(title, tk_dist.spawn(time_shards, 2)[0], peer="clip_grad_norm_", target=1.5)


def host():
    ema(tiny=True)
    clip(tiny=True)


def adamw():
    model = resnet50()
    contenders = {
        "tk": build_optimizer(model, {}).step,
        "torch AdamW": torch.optim.AdamW(model.parameters()).step,
        "floor: torch AdamW, fused": torch.optim.AdamW(model.parameters(), fused=True).step,
    }
    report("AdamW step", measure(contenders, rounds=7, calls=TIMING["calls"]), peer="torch AdamW")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ema, clip, shards, host, adamw)}
    describe_machine()
    for name in sys.argv[1:] or parts:
        parts[name]()
