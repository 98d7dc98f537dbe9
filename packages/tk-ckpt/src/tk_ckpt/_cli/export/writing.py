"""Streams tensors from a checkpoint into a safetensors file."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tk_ckpt._base.tensors import Box, dtype_name, memory
from tk_ckpt._common.files import fsync
from tk_ckpt._format.safetensors import CODES, header
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.reader import Reader

_CHUNK_BYTES = 8 << 20


class Exported(NamedTuple):
    stored: Stored
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored.shape) * self.dtype.itemsize


def write_safetensors(
    path: Path, reader: Reader, tensors: Mapping[str, Exported], metadata: Mapping[str, str]
) -> None:
    for key, (stored, dtype) in tensors.items():
        if stored.sparse or dtype not in CODES or key == "__metadata__":
            what = "sparse tensors" if stored.sparse else "such name" if dtype in CODES else dtype
            raise ValueError(f"Cannot export '{key}': safetensors has no {what}.")
    # Wider types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    with durable_file(path) as file:
        described = ((key, dtype, stored.shape) for key, (stored, dtype) in ordered)
        file.write(header(described, {**metadata, "format": "pt"}))
        for key, (stored, dtype) in ordered:
            for box in _chunks(stored):
                chunk = reader.request(stored, box)
                reader.read()
                chunk = _convert(key, chunk, dtype)
                file.write(memory(chunk))
                del chunk  # So that the next one can take its memory.


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            fsync(file.fileno())
    except OSError as error:
        if error.filename or not error.errno:  # An error of the reader names its own file.
            raise
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error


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
