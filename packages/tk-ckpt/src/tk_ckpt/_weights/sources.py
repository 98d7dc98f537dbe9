"""Opens what `load_weights` is given: a mapping, a file, a folder, a URL or a checkpoint."""

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tk_ckpt import _torch
from tk_ckpt._base.url import Address, Url
from tk_ckpt._format.stages import JoinedEntry
from tk_ckpt._format.tensor_info import Stored, is_tensor
from tk_ckpt._read.checkpoint import Checkpoint
from tk_ckpt._read.reader import Reader, with_newest
from tk_ckpt._storage import find_checkpoints, is_checkpoint, locate
from tk_ckpt._weights.copying import Unread
from tk_ckpt._weights.download import local_copy
from tk_ckpt._weights.find_entry import find_weights
from tk_ckpt._weights.formats.mapped import MappedFiles, tensor_at
from tk_ckpt._weights.formats.paths import read_path, weight_file

Result = TypeVar("Result")

_IN_MEMORY = 1 << 30  # Bytes of weights up to which a bucket's are read once, and held.


class Weights(NamedTuple):
    """A state dict whose tensors may be mapped or unread."""

    values: Mapping[Any, Any]
    label: str
    mapped: MappedFiles
    path: Path | None  # The file or folder, if another program wrote it.


def with_weights(
    source: Any, key: str | None, model_names: Collection[str], use: Callable[[Weights], Result]
) -> Result:
    """Call `use` on the source's weights; again, if a running job deletes them meanwhile."""
    mapped = MappedFiles()

    def find(contents: Any, label: str, path: Path | None = None) -> Weights:
        values, found = find_weights(contents, key, model_names, label)
        return Weights(values, f"{found!r:.80} of {label}" if found else label, mapped, path)

    def use_checkpoint(reader: Reader) -> Result:
        entries = {name: JoinedEntry(reader.manifest, name) for name in reader.manifest.entries}
        weights = find({k: entry.value for k, entry in entries.items()}, str(reader.folder.path))
        return use(weights._replace(values=_opened(reader, weights.values, mapped)))

    if isinstance(source, Checkpoint):
        return source._read(use_checkpoint)
    if isinstance(source, Mapping):
        return use(find(source, "the mapping"))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`source` must be a path or a mapping, not a {type(source).__name__}.")
    place = url if isinstance(url := locate(source), Url) else Path(source).expanduser()
    if is_checkpoint(place) or _is_run(place):
        return with_newest(place, use_checkpoint)
    with local_copy(place) as path:
        return use(find(read_path(path, mapped), str(place), path))


def _is_run(place: Address) -> bool:
    """Tell whether `place` is a run's folder, which has its checkpoints in a subfolder."""
    try:
        folder = find_checkpoints(place)[0].path.parent
    except FileNotFoundError:
        return False
    with contextlib.suppress(FileNotFoundError), local_copy(place) as path:
        name = weight_file(path).name
        raise ValueError(f"{place} holds both {name} and checkpoints. Pass that file, or {folder}.")
    return True


def _opened(reader: Reader, weights: Mapping[Any, Any], mapped: MappedFiles) -> Mapping[Any, Any]:
    """Verify the checkpoint, and return `weights` with its tensors mapped or ready to read."""
    tensors: dict[str, Stored] = {v.name: v for v in weights.values() if is_tensor(v)}

    @functools.cache
    def map_file(name: str) -> Any:
        with reader.file(name) as file:
            return (descriptor := file.fileno()) is not None and mapped.map(descriptor)

    @functools.cache  # So that tied names share one value.
    def open_tensor(name: str) -> Any:
        stored = tensors[name]
        match stored.record.pieces:
            case [piece] if data := map_file(piece.file):
                return tensor_at(data, piece.offset, piece.nbytes, stored.dtype).view(stored.shape)
        return Unread(stored.shape, stored.dtype, functools.partial(reader.fetch, stored))

    if not reader.folder.connections:
        reader.verify_rest()
    elif sum(stored.record.nbytes for stored in tensors.values()) > _IN_MEMORY:
        # The optimizer's state is not worth a download.
        reader.verify([record for record in reader.unread() if record[0] in tensors], ())
    else:
        return reader.load(weights)  # type: ignore[no-any-return]
    result = OrderedDict(
        (key, open_tensor(v.name) if is_tensor(v) else reader.load(v)) for key, v in weights.items()
    )
    _torch.set_metadata(result, _torch.metadata(weights))
    return result
