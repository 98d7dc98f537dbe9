"""Streams tensors from a checkpoint into a safetensors file.

The library's `save_file` needs all of a file's tensors in memory, and its header has another
order at each call.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tk_ckpt._base.tensors import Box, dtype_name, memory
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.reader import Reader
from tk_ckpt._weights.formats.safetensors_file import DTYPE_NAMES

_CHUNK_BYTES = 8 << 20
_CONVERTED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PACKED = "float4_e2m1fn_x2"  # safetensors counts its two values in a byte separately.
_CODES = {name: code for code, name in DTYPE_NAMES.items()} | {_PACKED: "F4"}


def exported_dtype(stored: Stored, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and stored.dtype in _CONVERTED else stored.dtype


def exported_size(stored: Stored, dtype: torch.dtype | None) -> int:
    return math.prod(stored.shape) * exported_dtype(stored, dtype).itemsize


def write_safetensors(
    path: Path,
    reader: Reader,
    tensors: Mapping[str, Stored],
    dtype: torch.dtype | None,
    metadata: Mapping[str, str],
) -> None:
    # Wider types go first, so that every tensor is aligned.
    keys = sorted(tensors, key=lambda key: -exported_dtype(tensors[key], dtype).itemsize)
    header: dict[str, Any] = {"__metadata__": {**metadata, "format": "pt"}}
    offset = 0
    for key in keys:
        end = offset + exported_size(tensors[key], dtype)
        header[key] = _describe(key, tensors[key], dtype) | {"data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with durable_file(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            for box in _chunks(tensors[key]):
                chunk = reader.request(tensors[key], box)
                reader.read()
                chunk = _convert(key, chunk, exported_dtype(tensors[key], dtype))
                file.write(memory(chunk))
                del chunk  # So that the next one can take its memory.


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.filename or not error.errno:  # An error of the reader names its own file.
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error


def _describe(key: str, stored: Stored, dtype: torch.dtype | None) -> dict[str, Any]:
    name, shape = dtype_name(exported_dtype(stored, dtype)), list(stored.shape)
    if stored.sparse:
        raise ValueError(f"Cannot export '{key}': safetensors has no sparse tensors.")
    if name not in _CODES:
        raise ValueError(f"Cannot export '{key}': safetensors has no torch.{name}.")
    if key == "__metadata__":
        raise ValueError(f"Cannot export '{key}': safetensors reserves that name.")
    if name == _PACKED:
        shape = [*shape[:-1], 2 * math.prod(shape[-1:])]
    return {"dtype": _CODES[name], "shape": shape}


def _chunks(stored: Stored) -> list[Box]:
    """Cut a tensor into parts of a few rows."""
    whole = Box.whole(stored.shape)
    if stored.record.nbytes <= _CHUNK_BYTES:
        return [whole]
    count = stored.shape[0]
    rows = max(1, count * _CHUNK_BYTES // stored.record.nbytes)
    return [
        Box((first, *whole.start[1:]), (min(rows, count - first), *whole.shape[1:]))
        for first in range(0, count, rows)
    ]


def _convert(key: str, chunk: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    converted = chunk.to(dtype)
    if converted is chunk or not chunk.numel() or all(map(torch.isfinite, converted.aminmax())):
        return converted
    # Attention masks hold the lowest float in place of -inf, and may become that.
    lost = converted.isinf() & (chunk.abs() < torch.finfo(chunk.dtype).max)
    if lost.any():
        raise ValueError(
            f"Cannot export '{key}' as {dtype_name(dtype)}: its value {chunk[lost][0]:.6g} would "
            "become infinite. Use a --dtype of a wider range, such as bfloat16, or none."
        )
    return converted
