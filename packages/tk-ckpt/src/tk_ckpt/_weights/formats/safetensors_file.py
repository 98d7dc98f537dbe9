"""A safetensors file as views of its bytes."""

import json
from mmap import mmap
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from tk_ckpt._format.safetensors import DTYPE_NAMES
from tk_ckpt._weights.formats.mapped import tensor_at
from tk_ckpt._weights.formats.rebuild import Placeholder


def read_safetensors(path: Path, data: mmap) -> dict[str, Any]:
    """Return the file's tensors, also under the tied names that `save_model` left out."""
    with safe_open(path, "numpy"):  # It checks the header. Its tensors' pages cannot be released.
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
    metadata = header.pop("__metadata__", None) or {}
    tensors: dict[str, Any] = {}
    for name, entry in header.items():
        (begin, end), shape = entry["data_offsets"], entry["shape"]
        if dtype := getattr(torch, DTYPE_NAMES.get(entry["dtype"], ""), None):
            tensors[name] = tensor_at(data, start + begin, end - begin, dtype).view(shape)
        else:
            tensors[name] = Placeholder(f"{entry['dtype']} tensor of shape {shape}")
    tied = {name: tensors[kept] for name, kept in sorted(metadata.items()) if kept in tensors}
    return tied | tensors
