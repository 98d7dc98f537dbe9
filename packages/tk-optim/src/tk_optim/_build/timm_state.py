"""Exposing the state that timm's optimizers keep outside `state` and `state_dict()`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tk_optim._steps import parameters_of
from tk_optim._warn import warn_on_rank_0


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside timm's Lookahead, which has no hooks or state of its own."""
    return getattr(optimizer, "_base_optimizer", optimizer)


def expose_state(optimizer: Optimizer) -> None:
    inner = unwrap_optimizer(optimizer)
    if inner is not optimizer:
        # Lookahead's own `state` stays empty, so whatever repairs or moves state would miss it.
        optimizer.state = inner.state
        inner.register_load_state_dict_post_hook(
            lambda loaded: setattr(optimizer, "state", loaded.state)
        )
    if type(inner).__name__ == "Adahessian":
        inner.register_state_dict_post_hook(_save_adahessian)
        inner.register_load_state_dict_pre_hook(_load_generator)
        inner.register_load_state_dict_post_hook(_load_hessians)


def _save_adahessian(optimizer: Any, saved: dict[str, Any]) -> None:
    """Add its generator, and the Hessian estimates that it reuses between updates of them."""
    generator = optimizer.generator
    saved["generator"] = {generator.device.type: generator.get_state()}
    if optimizer.update_each > 1:
        for index, parameter in enumerate(parameters_of(optimizer)):
            if isinstance(hessian := getattr(parameter, "hess", None), Tensor):
                saved["state"][index] = saved["state"][index] | {"hessian": hessian}


def _load_generator(optimizer: Any, saved: dict[str, Any]) -> None:
    device = parameters_of(optimizer)[0].device
    optimizer.generator = torch.Generator(device).manual_seed(optimizer.seed)
    if (state := saved.get("generator", {}).get(device.type)) is not None:
        optimizer.generator.set_state(state.to("cpu", copy=True))
    elif any("step" in state for state in saved["state"].values()):
        warn_on_rank_0("Adahessian's state has no generator for %s, so its draws differ.", device)


def _load_hessians(optimizer: Optimizer) -> None:
    for parameter in parameters_of(optimizer):
        hessian = optimizer.state.get(parameter, {}).pop("hessian", None)
        vars(parameter)["hess"] = 0.0 if hessian is None else hessian.clone()
