"""Keeping spectral norm's singular vectors in step with the averaged weight.

Spectral norm divides a weight by its largest singular value, which it estimates from two buffers.
In eval mode it does not update them. Neither their average nor the model's own belong to the
averaged weight, so each update runs a step of power iteration, as a training forward pass would.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from tk_optim import _torch
from tk_optim._common.wrappers import slots, walk
from tk_optim._tensors import mesh_of


class Layer(NamedTuple):
    """One spectral norm: its averaged weight and vectors, and the model's vectors."""

    weight: Tensor
    u: Tensor
    v: Tensor
    model_u: Tensor
    model_v: Tensor
    dim: int  # The weight's dimension of outputs.
    eps: float

    def follow(self, afresh: bool) -> None:
        """Update `u` and `v` in place, without waiting for the device.

        It starts from both `v` and the model's, and keeps the better result. So it also follows an
        average whose top singular vector has switched to a direction at right angles to `v`.
        """
        weight, u, v, model_u, model_v, dim, eps = self
        if afresh:
            u.copy_(model_u)
            v.copy_(model_v)
            return
        if mesh_of(weight) is not None:
            weight = weight.to(v.device).full_tensor()  # type: ignore[attr-defined]
        matrix = weight.movedim(dim, 0).flatten(1).to(v)
        with torch.autocast(v.device.type, enabled=False):
            us = nn.functional.normalize(torch.stack([v, model_v.to(v)]) @ matrix.T, eps=eps)
            vs = us @ matrix.conj()
            values = torch.linalg.vector_norm(vs, dim=1, keepdim=True)
        vs /= values.clamp_min(eps)
        own_is_better = values[0] > values[1]
        torch.where(own_is_better, *us, out=u)
        torch.where(own_is_better, *vs, out=v)


def layers(model: nn.Module, averages: Mapping[str, Tensor]) -> list[Layer]:
    """Return torch's spectral norms, of both forms, that act directly on a stored weight."""
    found, live = {}, slots(model)
    for prefix, module in walk(model):
        hooks = (one for one in _torch.forward_pre_hooks(module) if isinstance(one, SpectralNorm))
        keys: list[Any] = [(h, f"{h.name}_orig", f"{h.name}_u", f"{h.name}_v") for h in hooks]
        if isinstance(module, ParametrizationList) and isinstance(module[0], _torch.SpectralNorm):
            keys.append((module[0], "original", *(f"0.{key}" for key in _torch.SINGULAR_VECTORS)))
        for norm, *names in keys:
            weight, u, v = (prefix + name for name in names)
            if weight in averages and u in averages and not averages[u].is_meta:  # 1-D has no `u`.
                ours = averages[weight], averages[u], averages[v]
                # By tensor, since a shared layer repeats.
                found[ours[1]] = Layer(*ours, live[u].tensor, live[v].tensor, norm.dim, norm.eps)
    return list(found.values())
