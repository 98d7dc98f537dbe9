"""Which of a module's tensors an export must not narrow. A state dict does not show that."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from tk_ckpt._base.tensors import dtype_name
from tk_ckpt._common.wrappers import own_slots, walk
from tk_ckpt._format.manifest import Manifest
from tk_ckpt._format.tensor_info import Stored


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
    return {"precision": note} if any(note.values()) else {}


def precise_keys(manifest: Manifest, tensors: Mapping[str, Stored], dtype: torch.dtype) -> set[str]:
    """Return the dotted keys of an entry's tensors that must not be narrowed to `dtype`."""
    if manifest.version < 3:  # It has no such notes. Keeping a vector as it is loses nothing.
        others = (key for key in tensors if key.rpartition(".")[2] not in ("weight", "bias"))
        return {key for key in others if len(tensors[key].shape) <= 1}
    keys, globs = set(), set()
    for entry in manifest.entries:  # An EMA has the keys of a module in another entry.
        for rank in range(manifest.world_size if manifest.varies(entry) else 1):
            for place, note in manifest.notes(entry, rank).items():
                kept, path = note.get("precision", {}), place.split("/")[1:]
                for key in kept.get("buffers", ()):
                    keys |= {key, ".".join([*path, key])}
                globs.update(kept.get(dtype_name(dtype), ()))
    # transformers searches for these anywhere in a name.
    return keys | {key for key in tensors for glob in globs if fnmatchcase(key, f"*{glob}*")}
