"""Fused Adam on shards in CPU memory, with bits that do not depend on where a shard ends.

The CPU kernel updates a tensor's last few elements with scalar code, which rounds unlike its vector
code. Another number of ranks makes other elements the last. So those are updated once more, from
their old values, in a padded copy that is all vectors.
"""

from typing import Any, NamedTuple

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


class _Tail(NamedTuple):
    parameter: Tensor
    length: int
    rows: Tensor  # Padded: the weights, the three moments, and room for the gradient.
    step: Tensor


def guard_tails(optimizer: Optimizer) -> None:
    """Do nothing unless this is Adam or AdamW with DTensors on the CPU."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    if not is_adam or not any(map(_is_cpu_shard, parameters_of(optimizer))):
        return
    groups: list[tuple[dict[str, Any], list[_Tail]]] = []

    @torch.no_grad()
    def before(optimizer: Optimizer, *_: object) -> None:
        fused = (group for group in optimizer.param_groups if group.get("fused"))
        groups[:] = [(group, _copy_tails(optimizer, group)) for group in fused]

    @torch.no_grad()
    def after(optimizer: Optimizer, *_: object) -> None:
        while groups:
            _update_tails(optimizer, *groups.pop())

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)


def _is_cpu_shard(parameter: Tensor) -> bool:
    return mesh_of(parameter) is not None and local(parameter).is_cpu


def _ends(optimizer: Optimizer, parameter: Tensor, length: int) -> list[Tensor | None]:
    """Return views of the last elements of a shard's weights and moments."""
    tensors = [parameter, *map(optimizer.state.get(parameter, {}).get, _MOMENTS)]
    return [None if one is None else local(one).view(-1)[-length:] for one in tensors]


def _copy_tails(optimizer: Optimizer, group: dict[str, Any]) -> list[_Tail]:
    tails = []
    for parameter in filter(_is_cpu_shard, group["params"]):
        shard = local(parameter)
        if (length := shard.numel() % _VECTOR) and shard.is_contiguous():
            rows = shard.new_zeros(5, _VECTOR)
            for row, end in zip(rows, _ends(optimizer, parameter, length), strict=False):
                if end is not None:
                    row[:length] = end
            step = optimizer.state.get(parameter, {}).get("step", torch.zeros(()))
            tails.append(_Tail(parameter, length, rows, step.clone()))
    return tails


def _update_tails(optimizer: Optimizer, group: dict[str, Any], tails: list[_Tail]) -> None:
    # A parameter is skipped if it has no gradient, or if a gradient scaler found an infinity.
    tails = [t for t in tails if optimizer.state.get(t.parameter, {}).get("step", 0) > t.step]
    if not tails:
        return
    for tail in tails:
        # The kernel has left the gradient unscaled.
        tail.rows[4, : tail.length] = local(tail.parameter.grad).flatten()[-tail.length :]
    weights, *moments, grads = ([tail.rows[row] for tail in tails] for row in range(5))
    is_decoupled = group.get("decoupled_weight_decay", isinstance(optimizer, torch.optim.AdamW))
    (adamw if is_decoupled else adam)(
        weights,
        grads,
        moments[0],
        moments[1],
        moments[2] if group["amsgrad"] else [],
        [tail.step for tail in tails],
        fused=True,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{key: group[key] for key in ("amsgrad", "lr", "weight_decay", "eps", "maximize")},
    )
    for tail in tails:
        for row, end in zip(tail.rows, _ends(optimizer, tail.parameter, tail.length), strict=False):
            if end is not None:
                end.copy_(row[: tail.length])
