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
from tk_ckpt._format.manifest import DamagedError
from tk_ckpt._format.tensor_info import Stored, is_tensor
from tk_ckpt._reader import Reader
from tk_ckpt._storage import is_checkpoint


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
    return is_checkpoint(path)


def open_weights(
    reader: Reader, weights: Mapping[Any, Any], mapped: MappedFiles
) -> Mapping[Any, Any]:
    """Verify the checkpoint, and return `weights` with its tensors mapped or ready to read."""
    folder = reader.manifest.folder
    opened: dict[str, Any] = {}  # So that tied names share one value.

    @functools.cache
    def map_file(file: str) -> Any:
        try:
            return mapped.map(folder / file)
        except FileNotFoundError as error:  # If it was pruned, `with_newest` starts again.
            raise DamagedError(folder, f"{file} is missing") from error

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
