"""Choosing torch's fused kernels, and giving kernels the memory layout that they need."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tk_optim._build.names import Recipe
from tk_optim._steps import parameters_of
from tk_optim._tensors import is_misaligned, mesh_of
from tk_optim._torch import local

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def kernel_options(recipe: Recipe, chosen: dict[str, Any], tensors: list[Tensor]) -> dict[str, Any]:
    """Return the options that select the fastest correct kernel, unless `chosen` selects one."""
    if chosen.get("fused") or "foreach" in chosen:
        return {}
    if len({mesh_of(parameter) for parameter in tensors}) > 1:
        # One multi-tensor call cannot span meshes, or mix DTensors with plain tensors.
        return {"foreach": False} if "foreach" in recipe.defaults else {}
    # Fused SGD starts its momentum from uninitialized memory if a scaler skips the first step.
    is_adam = recipe.kind in (torch.optim.Adam, torch.optim.AdamW)
    may_fuse = "fused" not in chosen and not chosen.get("differentiable")
    return {"fused": True} if is_adam and may_fuse and all(map(_can_fuse, tensors)) else {}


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


def guard_layouts(optimizer: Optimizer, parts: Iterable[Optimizer]) -> None:
    """Make updates independent of how gradients and moments lie in memory.

    `parts` are the optimizers that compute the updates of `optimizer`, or that one itself.
    """
    if any(group.get("fused") for group in optimizer.param_groups):
        # Fused kernels read parameter, gradient and moments as flat memory. If their strides
        # differ, the GPU's raise and the CPU's silently pair the wrong elements. A channels-last
        # model meets this when its moments come from a file that stores them contiguously.
        optimizer.register_load_state_dict_post_hook(_reorder_state)
        optimizer.register_step_pre_hook(_reorder_gradients)
    if not all(type(part) in _ELEMENTWISE for part in parts):
        optimizer.register_step_pre_hook(_copy_misaligned_gradients)


def _copy_misaligned_gradients(optimizer: Optimizer, *_: object) -> None:
    """LARS, LAMB and others take norms of gradients, whose bits depend on their alignment."""
    if torch.compiler.is_compiling():  # Addresses cannot be traced.
        return
    for parameter in parameters_of(optimizer):
        grad = parameter.grad
        if type(grad) is Tensor and grad.layout is torch.strided and is_misaligned(grad):
            parameter.grad = grad.clone()


def _reorder_state(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                state[key] = _in_order_of(value, parameter)


def _reorder_gradients(optimizer: Optimizer, *_: object) -> None:
    # backward() keeps the order, but a gradient assigned from autograd.grad() need not.
    for parameter in parameters_of(optimizer):
        grad = parameter.grad
        if grad is not None and not (grad.is_contiguous() and parameter.is_contiguous()):
            parameter.grad = _in_order_of(grad, parameter)


def _in_order_of(tensor: Tensor, parameter: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.stride() == parameter.stride():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)
