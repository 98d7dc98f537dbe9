"""The command's arguments, and which checkpoint and tensors they name."""

import argparse
import functools
import math
import re
import sys
from typing import Any

import numpy as np
import torch

from tk_ckpt._base import records
from tk_ckpt._base.tensors import Box, dtype_name
from tk_ckpt._base.tree import children, label, leaves
from tk_ckpt._cli.export.layout import check_folder, staged, write_layout, write_safetensors
from tk_ckpt._common.text import printable
from tk_ckpt._format import columns
from tk_ckpt._format.manifest import DATA_FILE, DamagedError
from tk_ckpt._format.precision import precise_keys
from tk_ckpt._format.stages import JoinedEntry
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.checkpoint import Checkpoint
from tk_ckpt._read.reader import Reader, with_newest
from tk_ckpt._storage import Folder, find_checkpoints, local_path
from tk_ckpt._weights.copying import Unread, from_numpy

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
_ABBREVIATIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_DEFAULT_SHARD_BYTES = 5 * 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("entry", metavar="ENTRY", help="a name in the script's state")
    parser.add_argument(
        "out", metavar="OUT", help="FILE.safetensors, or FOLDER/ for the Hugging Face layout"
    )
    parser.add_argument(
        "--dtype",
        type=lambda text: _ABBREVIATIONS.get(text.lower(), text.lower().removeprefix("torch.")),
        choices=_DTYPES,
        help="convert floating-point weights",
    )
    parser.add_argument(
        "--max-shard-size", type=_parse_size, metavar="SIZE", help="for a folder; default: 5GB"
    )
    parser.add_argument(
        "--best",
        type=_parse_best,
        metavar="METRIC:max|min",
        help="take the checkpoint with the best such metric, and not the newest",
    )


def _parse_size(text: str) -> int:
    if found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper()):
        scale: int = (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")
        if size := round(float(found[1]) * scale):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB, 5GB or 2GiB")


def _parse_best(text: str) -> tuple[str, str]:
    name, _, mode = text.rpartition(":")
    if not name or mode not in ("max", "min"):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form accuracy:max or loss:min")
    return name, mode


def run(arguments: argparse.Namespace) -> int:
    out, entry, dtype = local_path(arguments.out), arguments.entry, _DTYPES.get(arguments.dtype)
    as_folder = arguments.out.endswith("/") or out.is_dir()
    if as_folder:
        check_folder(out)
    elif out.suffix != ".safetensors" or DATA_FILE.fullmatch(out.name):
        raise ValueError(
            f"{out} must end in .safetensors and not be a checkpoint's own file, or end in / for "
            "a folder in the Hugging Face layout."
        )
    elif arguments.max_shard_size:
        raise ValueError(f"--max-shard-size needs a folder, as in {out.with_suffix('')}/.")

    def export(reader: Reader) -> str:
        joined = JoinedEntry(reader.manifest, entry)
        if joined.complaint:
            raise ValueError(joined.complaint)
        tensors = _tensors(reader, joined.value, entry, dtype)
        with staged(out, as_folder) as staging:
            if as_folder:
                write_layout(staging, tensors, arguments.max_shard_size or _DEFAULT_SHARD_BYTES)
            else:  # Tied names get a copy each, so that the file fits `load_state_dict`.
                write_safetensors(staging / out.name, tensors, {})
            reader.verify_rest()
        text = f"Wrote {entry!r} of step {reader.manifest.step} to {out}."
        if joined.has_stages:
            text += " Its pipeline stages are joined."
        elif reader.manifest.varies(entry):
            text += f" The ranks saved different values for {entry!r}; these are the first rank's."
        if as_folder and not (out / "config.json").exists():
            text += " from_pretrained also needs config.json: see config.save_pretrained."
        return text

    place = _best(arguments.ckpt, *arguments.best) if arguments.best else arguments.ckpt
    print(printable(with_newest(place, export)))
    return 0


def _best(path: str, metric: str, mode: str) -> Folder:
    """Choose as `Checkpointer(best=...)` does: NaN never wins, and the earliest wins a tie."""
    scored: list[tuple[float, Folder]] = []
    for folder in find_checkpoints(path):
        try:
            value = Checkpoint(folder).metrics.get(metric)
        except FileNotFoundError:
            if folder.exists():
                raise
            return _best(path, metric, mode)  # A running job may have saved a better one.
        except DamagedError as error:
            print(printable(f"tk-ckpt: {error} It is passed over."), file=sys.stderr)
            continue
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
            scored.append((-value if mode == "max" else value, folder))
    if not scored:
        raise ValueError(f"No checkpoint in {path} has a number for {metric!r}; see `tk-ckpt ls`.")
    return min(scored, key=lambda pair: pair[0])[1]


def _tensors(reader: Reader, value: object, entry: str, dtype: Any) -> dict[str, Unread]:
    """Return an entry's tensors and arrays under their dotted keys. Tied ones are one object."""
    found: dict[str, Any] = {}
    for at, item in leaves(_unpacked(reader, value)):
        leaf = from_numpy(item) if isinstance(item, np.ndarray) else item
        if isinstance(leaf, Stored | torch.Tensor):
            key = label((".".join(map(str, at or [entry])),))
            if getattr(leaf, "sparse", None):
                raise ValueError(f"Cannot export {key!r}: safetensors has no sparse tensors.")
            if found.setdefault(key, leaf) is not leaf:
                raise ValueError(f"Two tensors of {entry!r} would both be named {key!r}.")
    precise = precise_keys(reader.manifest, found, dtype) if dtype else set()
    tensors, tied = {}, dict[object, Unread]()
    for key, source in found.items():
        new = dtype if dtype and source.dtype in _DTYPES.values() else source.dtype
        new = source.dtype if key in precise and new.itemsize <= source.dtype.itemsize else new
        unread = Unread(source.shape, new, functools.partial(_converted, reader, key, source, new))
        tensors[key] = tied.setdefault(source.name, unread) if type(source) is Stored else unread
    if not tensors:
        raise ValueError(f"The entry {entry!r} holds no tensor. See it with `tk-ckpt show`.")
    return tensors


def _unpacked(reader: Reader, value: Any) -> Any:
    """Read what is stored in another form: long lists, and arrays of a type that torch lacks."""
    if records.kind_of(value) == "columns":
        return columns.unpack(reader.load(value))
    if isinstance(value, Stored) and value.dtype is torch.uint8 and "ndarray" in value.kind:
        return reader.load(value)
    items = children(value)
    return value if items is None else {key: _unpacked(reader, item) for key, item in items}


def _converted(reader: Reader, key: str, source: Any, dtype: Any, box: Box) -> torch.Tensor:
    is_read = isinstance(source, torch.Tensor)
    chunk = source[box.within(Box.whole(source.shape))] if is_read else reader.fetch(source, box)
    result: torch.Tensor = chunk.to(dtype)
    if result is chunk or not chunk.numel() or all(map(torch.isfinite, result.aminmax())):
        return result
    # Attention masks hold the lowest float in place of -inf, and may become that.
    if (lost := result.isinf() & (chunk.abs() < torch.finfo(chunk.dtype).max)).any():
        raise ValueError(
            f"Cannot export {key!r} as {dtype_name(dtype)}: its value {chunk[lost][0]:.6g} would "
            "become infinite. Use a --dtype of a wider range, such as bfloat16, or none."
        )
    return result
