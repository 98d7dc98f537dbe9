"""One entry as one ordinary safetensors file."""

import os
from pathlib import Path

import safetensors.torch
import torch

from tk_ckpt._base.tree import label, leaves
from tk_ckpt._format.manifest import DATA_FILE
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._reader import Reader, saved_value, with_newest
from tk_ckpt._storage.posix.store import temporary_name


def export(path: Path, entry: str, out: Path) -> int:
    """Write an entry's tensors and arrays under their dotted keys, and return their number."""
    if out.suffix != ".safetensors" or DATA_FILE.fullmatch(out.name):
        raise ValueError(f"{out} must end in .safetensors, and not be a checkpoint's own file.")
    tensors = with_newest(path, lambda reader: _read(reader, entry))
    for dtype, key in {tensor.dtype: key for key, tensor in tensors.items()}.items():
        try:
            safetensors.torch.save({key: torch.empty(2, dtype=dtype)})
        except (KeyError, ValueError, safetensors.SafetensorError):
            raise ValueError(f"Cannot export '{key}': safetensors has no {dtype}.") from None
    out.parent.mkdir(parents=True, exist_ok=True)
    staging = out.with_name(temporary_name("writing"))
    try:
        staging.touch()
        mode = staging.stat().st_mode  # The library would ignore the umask.
        safetensors.torch.save_file(tensors, staging, metadata={"format": "pt"})
        staging.chmod(mode)
        with staging.open("rb") as file:
            os.fsync(file.fileno())
        staging.replace(out)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {out}: {error}") from error
    finally:
        staging.unlink(missing_ok=True)
    return len(tensors)


def _read(reader: Reader, entry: str) -> dict[str, torch.Tensor]:
    tensors = {}
    for at, leaf in leaves(saved_value(reader.manifest, entry)):
        if isinstance(leaf, Stored):
            key = label((".".join(map(str, at or [entry])),))
            if key in tensors:
                raise ValueError(f"Two tensors of {entry!r} would both be named {key!r}.")
            tensors[key] = reader.request(leaf)  # Tied names get a copy each, as the format asks.
    if not tensors:
        raise ValueError(f"The entry {entry!r} holds no tensor. See it with `tk-ckpt show`.")
    reader.verify_rest()
    return tensors
