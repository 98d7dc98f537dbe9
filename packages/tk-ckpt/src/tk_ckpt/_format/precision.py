"""Which of a module's tensors an export must not narrow. A state dict does not show that."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from tk_ckpt._base.tensors import dtype_name
from tk_ckpt._common.wrappers import own_slots, walk


def precision_note(model: nn.Module) -> dict[str, Any]:
    """Return what a save notes: the float buffers, and what transformers keeps in float32."""
    buffers: list[str] = []
    always: set[str] = set()
    in_float16: set[str] = set()
    for prefix, module in walk(model):
        for slot in own_slots(module) if module._buffers else ():
            if slot.is_buffer and slot.is_saved and _is_float(slot.tensor):
                buffers.append(prefix + slot.key)
        always.update(vars(module).get("_keep_in_fp32_modules_strict") or ())
        in_float16.update(vars(module).get("_keep_in_fp32_modules") or ())
    note = {"buffers": buffers, "bfloat16": sorted(always), "float16": sorted(always | in_float16)}
    return {"precision": note} if any(note.values()) else {}


def precise_keys(note: Mapping[str, Any], keys: Iterable[str], dtype: torch.dtype) -> set[str]:
    """Return the keys of a noted module that a conversion to `dtype` leaves as they are."""
    kept = note.get("precision", {})
    # transformers searches for these anywhere in a name.
    parts = [re.escape(glob).replace(r"\*", ".*") for glob in kept.get(dtype_name(dtype), ())]
    matched = (key for key in keys if any(re.search(part, key) for part in parts))
    return {*kept.get("buffers", ()), *matched}


def _is_float(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()
