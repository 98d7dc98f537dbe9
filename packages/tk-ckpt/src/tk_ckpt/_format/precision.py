"""Which of a module's tensors an export must not narrow. A state dict does not show that."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from tk_ckpt._base.tensors import dtype_name
from tk_ckpt._common.wrappers import own_slots, walk
from tk_ckpt._format.manifest import Manifest


def precision_note(model: nn.Module) -> dict[str, Any]:
    """Return what a save notes: the float buffers, and what transformers keeps in float32."""
    buffers: list[str] = []
    always: set[str] = set()
    in_float16: set[str] = set()
    for prefix, module in walk(model):
        for slot in own_slots(module) if module._buffers else ():
            is_float = slot.tensor is not None and slot.tensor.is_floating_point()
            if slot.is_buffer and slot.is_saved and is_float:
                buffers.append(prefix + slot.key)
        always.update(vars(module).get("_keep_in_fp32_modules_strict") or ())
        in_float16.update(vars(module).get("_keep_in_fp32_modules") or ())
    note = {"buffers": buffers, "bfloat16": sorted(always), "float16": sorted(always | in_float16)}
    return {"precision": {kind: names for kind, names in note.items() if names}}


def precise_keys(manifest: Manifest, tensors: Mapping[str, Any], dtype: torch.dtype) -> set[str]:
    """Return the dotted keys of an entry's tensors that must not be narrowed to `dtype`."""
    modules = [
        (place.split("/")[1:], note["precision"])
        for entry in manifest.entries  # An EMA has the keys of a module in another entry.
        for rank in range(manifest.world_size if manifest.varies(entry) else 1)
        for place, note in manifest.notes(entry, rank).items()
        if "precision" in note
    ]
    others = [key for key in tensors if key.rpartition(".")[2] not in ("weight", "bias")]
    if not modules and len(others) < len(tensors):
        # A state dict without its module, or an older format. Any vector may be a buffer.
        return {key for key in others if len(tensors[key].shape) <= 1}
    buffers = [(path, key) for path, kept in modules for key in kept.get("buffers", ())]
    keys = {name for path, key in buffers for name in (key, ".".join([*path, key]))}
    # transformers searches for these anywhere in a name.
    globs = {glob for _, kept in modules for glob in kept.get(dtype_name(dtype), ())}
    return keys | {key for key in tensors for glob in globs if fnmatchcase(key, f"*{glob}*")}
