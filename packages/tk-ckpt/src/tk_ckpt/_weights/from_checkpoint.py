"""Weights in one of our own checkpoints."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tk_ckpt._base.tensors import Box
from tk_ckpt._foreign.mapped import MappedFiles
from tk_ckpt._format.manifest import DATA_FILE, reading
from tk_ckpt._format.tensor_info import Stored, is_tensor
from tk_ckpt._reader import Reader
from tk_ckpt._storage.posix import list_steps, step_of


@dataclass(frozen=True, eq=False)
class Unread:
    """A tensor, or a box of it, that was saved in pieces and so cannot be mapped."""

    reader: Reader
    stored: Stored
    box: Box | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def read(self) -> torch.Tensor:
        tensor = self.reader.request(self.stored, self.box)
        self.reader.read()
        return tensor


def read(value: Any) -> Any:
    return value.read() if isinstance(value, Unread) else value


def is_checkpoint_folder(path: Path) -> bool:
    """Tell whether `path` is a checkpoint, sound or not, or a folder of them."""
    return path.is_dir() and (
        step_of(path.name) is not None
        or bool(list_steps(path))
        or any(DATA_FILE.fullmatch(file.name) for file in path.iterdir())
    )


def open_weights(
    reader: Reader, weights: Mapping[Any, Any], mapped: MappedFiles
) -> Mapping[Any, Any]:
    """Verify the checkpoint, and return `weights` with its tensors mapped or ready to read."""
    folder = reader.manifest.folder
    opened: dict[str, Any] = {}  # So that tied names share one value.

    @functools.cache
    def map_file(file: str) -> Any:
        with reading(folder, file):
            return mapped.map(folder / file)

    def open_value(value: Any) -> Any:
        if not is_tensor(value):
            return reader.load(value)
        if len(value.record.pieces) != 1:
            return opened.setdefault(value.name, Unread(reader, value))
        [piece] = value.record.pieces
        return map_file(piece.file)(piece.offset, piece.nbytes, value.dtype).view(value.shape)

    result = OrderedDict((name, open_value(value)) for name, value in weights.items())
    result._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    reader.verify_rest()
    return result
