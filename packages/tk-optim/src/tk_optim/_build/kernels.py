"""Choosing torch's fused kernels, and keeping to what they assume."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim._tensors import local, mesh_of

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


def kernel_options(
    kind: type, known: Collection[str], chosen: dict[str, Any], parameters: list[Tensor]
) -> dict[str, bool]:
    """Return the options that select the fastest sound kernel, unless the user has `chosen`."""
    if chosen.get("fused") or "foreach" in chosen:
        return {}
    if len({mesh_of(parameter) for parameter in parameters}) > 1:
        # One multi-tensor call cannot span meshes, or mix DTensors with plain tensors.
        return {"foreach": False} if "foreach" in known else {}
    # Fused SGD starts its momentum from uninitialized memory if a scaler skips the first step.
    is_adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    is_free = "fused" not in chosen and not chosen.get("differentiable")
    return {"fused": True} if is_adam and is_free and all(map(_can_fuse, parameters)) else {}


@torch.no_grad()
def _can_fuse(parameter: Tensor) -> bool:
    part = local(parameter)
    return (
        type(part) in (Tensor, nn.Parameter)
        and part.is_floating_point()
        and part.device.type in _FUSED_DEVICES
        and part.layout == torch.strided
        # A slice with gaps in its memory gets other strides when copied.
        and torch.empty_like(part, device="meta").stride() == part.stride()
    )


def guard_layouts(optimizer: Optimizer) -> None:
    """Keep gradients and moments in their parameter's memory order.

    Fused kernels walk all of them as flat memory. Given another order, the GPU's refuse, and the
    CPU's silently pair the wrong elements. A channels-last model meets this when its moments come
    back from a file that stores them contiguously.
    """
    optimizer.register_load_state_dict_post_hook(_align_state)
    optimizer.register_step_pre_hook(_align_gradients)


def _align_state(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    state[key] = _aligned(value, parameter)


def _align_gradients(optimizer: Optimizer, *_: object) -> None:
    # backward() keeps the order, but a gradient assigned from autograd.grad() need not.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            grad = parameter.grad
            if grad is not None and not (grad.is_contiguous() and parameter.is_contiguous()):
                parameter.grad = _aligned(grad, parameter)


def _aligned(tensor: Tensor, parameter: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
