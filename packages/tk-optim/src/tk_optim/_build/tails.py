"""Fused Adam on shards in CPU memory, with bits that do not depend on where a shard ends.

The CPU kernel updates a tensor's last few elements with scalar code, which rounds unlike its vector
code. Another number of ranks makes other elements the last. So those are updated once more, from
their old values, in a padded copy that is all vectors.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from tk_optim._steps import parameters_of
from tk_optim._tensors import mesh_of
from tk_optim._torch import local

_VECTOR = 32  # The most elements in a vector: bfloat16 under AVX-512.
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def guard_tails(optimizer: Optimizer) -> None:
    """Do nothing unless this is Adam or AdamW with such shards."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or not any(map(_has_tail, parameters_of(optimizer))):
        return
    before: list[tuple[dict[str, Any], Tensor, Tensor, Tensor]] = []

    @torch.no_grad()
    def copy_tails(optimizer: Optimizer, *_: object) -> None:
        before.clear()
        for group in optimizer.param_groups:
            for parameter in filter(_has_tail, group["params"] if group.get("fused") else ()):
                rows = local(parameter).new_zeros(5, _VECTOR)  # Weights, moments and gradient.
                for row, tail in zip(rows, _tails(optimizer, parameter), strict=False):
                    row[: len(tail)] = tail
                step = optimizer.state.get(parameter, {}).get("step", torch.zeros(()))
                before.append((group, parameter, rows, step.clone()))

    @torch.no_grad()
    def update_tails(optimizer: Optimizer, *_: object) -> None:
        for group, parameter, rows, step in before:
            if optimizer.state.get(parameter, {}).get("step", 0) <= step:
                continue  # It had no gradient, or a gradient scaler found an infinity.
            tails = _tails(optimizer, parameter)
            length = len(tails[0])
            rows[4, :length] = local(parameter.grad).flatten()[-length:]  # Unscaled by now.
            weights, *moments, grad = ([row] for row in rows)
            options = {k: group[k] for k in ("amsgrad", "lr", "weight_decay", "eps", "maximize")}
            options["beta1"], options["beta2"] = group["betas"]
            is_adamw = group.get("decoupled_weight_decay", type(optimizer) is torch.optim.AdamW)
            kernel: Any = adamw if is_adamw else adam
            maxima = moments[2] if group["amsgrad"] else []
            kernel(weights, grad, *moments[:2], maxima, [step], fused=True, **options)
            for row, tail in zip(rows, tails, strict=False):
                tail.copy_(row[:length])

    optimizer.register_step_pre_hook(copy_tails)
    optimizer.register_step_post_hook(update_tails)


def _has_tail(parameter: Tensor) -> bool:
    shard = local(parameter)
    is_cpu_shard = mesh_of(parameter) is not None and shard.is_cpu
    return is_cpu_shard and shard.numel() % _VECTOR > 0 and shard.is_contiguous()


def _tails(optimizer: Optimizer, parameter: Tensor) -> list[Tensor]:
    """Return views of the last elements of a shard's weights, and of the moments that it has."""
    state, length = optimizer.state.get(parameter, {}), local(parameter).numel() % _VECTOR
    tensors = [parameter, *(state[key] for key in _MOMENTS if key in state)]
    return [local(tensor).view(-1)[-length:] for tensor in tensors]
