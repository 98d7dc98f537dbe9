"""A safetensors file as mapped tensors."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tk_ckpt._format.safetensors import DTYPE_NAMES
from tk_ckpt._weights.formats.rebuild import Placeholder


def read_safetensors(path: Path, fetch: Callable[..., torch.Tensor]) -> dict[str, Any]:
    """Return the file's tensors, also under the tied names that `save_model` left out."""
    try:
        # The library checks the header. Its own tensors' pages could not be released.
        with safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
    except SafetensorError as error:
        raise ValueError(
            f"Cannot read {path}: it is cut short or damaged ({error!s:.200}); "
            "download or copy it again."
        ) from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors: dict[str, Any] = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(kind), "shape": shape, "data_offsets": [begin, end]}:
                dtype = getattr(torch, DTYPE_NAMES.get(kind, ""), None)
            case _:
                raise ValueError(f"Cannot read {path}: its entry {name!r:.80} is damaged.")
        if dtype is None or (begin == end and max(shape) >= 2**31):
            tensors[name] = Placeholder(f"{kind} tensor of shape {shape}")
        else:
            tensors[name] = fetch(start + begin, end - begin, dtype).view(shape)
    tied = {name: tensors[kept] for name, kept in sorted(metadata.items()) if kept in tensors}
    return tied | tensors
