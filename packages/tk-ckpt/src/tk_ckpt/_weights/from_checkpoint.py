"""Weights in one of our own checkpoints."""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from tk_ckpt._base.tensors import Box
from tk_ckpt._base.url import Address, Url
from tk_ckpt._format.tensor_info import Stored, is_tensor
from tk_ckpt._read.reader import Reader
from tk_ckpt._storage import find_checkpoints
from tk_ckpt._weights.copying import Unread
from tk_ckpt._weights.formats.mapped import MappedFiles

_IN_MEMORY = 1 << 30  # Bytes of weights up to which a bucket's are read once, and held.


def holds_checkpoints(path: Address) -> bool:
    """Tell whether `path` is a run's folder, which has its checkpoints in a subfolder."""
    try:
        return (isinstance(path, Url) or path.is_dir()) and bool(find_checkpoints(path))
    except ValueError:  # It has several such subfolders.
        return True
    except OSError as error:
        if isinstance(path, Url) and not isinstance(error, FileNotFoundError):
            raise
        return False


def open_weights(
    reader: Reader, weights: Mapping[Any, Any], mapped: MappedFiles
) -> Mapping[Any, Any]:
    """Verify the checkpoint, and return `weights` with its tensors mapped or ready to read."""
    opened: dict[str, Any] = {}  # So that tied names share one value.

    @functools.cache
    def map_file(name: str) -> Any:
        with reader.file(name) as file:
            descriptor = file.fileno()
            return None if descriptor is None else mapped.map_open(descriptor)

    def join(stored: Stored, box: Box) -> torch.Tensor:
        tensor = reader.request(stored, box)
        reader.read()
        return tensor

    def open_value(value: Any) -> Any:
        if not is_tensor(value):
            return reader.load(value)
        match value.record.pieces:
            case [piece] if fetch := map_file(piece.file):
                return fetch(piece.offset, piece.nbytes, value.dtype).view(value.shape)
        unread = Unread(value.shape, value.dtype, functools.partial(join, value))
        return opened.setdefault(value.name, unread)

    tensors = {value.name: value.record.nbytes for value in weights.values() if is_tensor(value)}
    if reader.folder.connections and sum(tensors.values()) <= _IN_MEMORY:
        result = OrderedDict(reader.load(dict(weights)))
    else:
        result = OrderedDict((name, open_value(value)) for name, value in weights.items())
        if reader.folder.connections:  # The optimizer's state is not worth a download.
            reader.verify([record for record in reader.unread() if record[0] in tensors], ())
        else:
            reader.verify_rest()
    result._metadata = getattr(weights, "_metadata", None)  # type: ignore[attr-defined]
    return result
