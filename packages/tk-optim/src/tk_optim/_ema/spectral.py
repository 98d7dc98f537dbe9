"""Keeping spectral norm's singular vectors in step with the averaged weight.

Spectral norm divides a weight by its largest singular value, which it estimates from two buffers.
In eval mode it does not update them. Neither their average nor the model's own belong to the
averaged weight, so each update runs a step of power iteration, as a training forward pass would.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from tk_optim import _torch
from tk_optim._common.wrappers import walk
from tk_optim._tensors import mesh_of


class Layer(NamedTuple):
    """The state-dict keys of one spectral norm."""

    weight: str
    u: str
    v: str
    dim: int  # The weight's dimension of outputs.
    eps: float


def spectral_layers(model: nn.Module) -> Iterator[Layer]:
    """Yield torch's spectral norms, of both forms, that act directly on a stored weight."""
    for prefix, module in walk(model):
        for hook in _torch.forward_pre_hooks(module):
            if isinstance(hook, SpectralNorm):
                name = prefix + hook.name
                yield Layer(f"{name}_orig", f"{name}_u", f"{name}_v", hook.dim, hook.eps)
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            first = module[0]
            if isinstance(first, _torch.SpectralNorm):
                u, v = (f"{prefix}0.{key}" for key in _torch.SINGULAR_VECTORS)
                yield Layer(f"{prefix}original", u, v, first.dim, first.eps)


def iterate(layer: Layer, weight: Tensor, u: Tensor, v: Tensor, model_v: Tensor) -> None:
    """Update `u` and `v` in place, without waiting for the device.

    It starts from both `v` and the model's, and keeps the better result. So it also follows an
    average whose top singular vector has switched to a direction at right angles to `v`.
    """
    if mesh_of(weight) is not None:
        weight = weight.to(v.device).full_tensor()  # type: ignore[attr-defined]
    matrix = weight.movedim(layer.dim, 0).flatten(1).to(v)
    with torch.autocast(v.device.type, enabled=False):
        us = nn.functional.normalize(torch.stack([v, model_v.to(v)]) @ matrix.T, eps=layer.eps)
        vs = us @ matrix.conj()
        values = torch.linalg.vector_norm(vs, dim=1, keepdim=True)
    vs /= values.clamp_min(layer.eps)
    own_is_better = values[0] > values[1]
    torch.where(own_is_better, *us, out=u)
    torch.where(own_is_better, *vs, out=v)
