"""Finds the tensors that a load leaves without values.

torch does not mark the memory that `to_empty` hands out, so this reports only what it can check.
"""

from collections.abc import Collection

import torch

from tk_ckpt._base.tensors import local
from tk_ckpt._base.text import some
from tk_ckpt._weights import pretrained
from tk_ckpt._weights.formats.mapped import is_plain
from tk_ckpt._weights.model import ModelIndex


def describe_uninitialized(model: ModelIndex, settled: Collection[str]) -> list[str]:
    """Describe the tensors without values, but for those that `settled` names."""
    wrong = set(pretrained.wrong_buffers(model))
    meta, garbage = [], []
    for name, slot in model.all_slots.items():
        tensor = getattr(slot.owner, slot.key, None)
        if name in settled or tensor is None or torch.nn.parameter.is_lazy(tensor):
            continue
        if tensor.is_meta:
            meta.append(name)
        elif name in wrong or _is_all_nan(local(tensor)):
            garbage.append(name)
    notes = [f"Still on the meta device: {some(meta)}. Create them on a real device."] * bool(meta)
    if garbage:
        notes.append(
            f"Not loaded, and NaN or not what their class computes, as after to_empty(): "
            f"{some(garbage)}. Initialize them before the load, or list their names in `ignore`."
        )
    return notes


def _is_all_nan(tensor: torch.Tensor) -> bool:
    """to_empty fills with NaN in torch's deterministic mode."""
    if not is_plain(tensor) or tensor.numel() < 2 or tensor.itemsize < 2:
        return False
    return bool(tensor[(0,) * tensor.ndim].isnan() and tensor.isnan().all())
