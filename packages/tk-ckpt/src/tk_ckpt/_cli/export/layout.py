"""Writes safetensors files and the Hugging Face layout, so that a kill leaves no mixture."""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tk_ckpt._base.tensors import Box, memory
from tk_ckpt._base.text import some
from tk_ckpt._common.files import fsync, make_folder, replace_file, sync_folder
from tk_ckpt._format.safetensors import CODES, header
from tk_ckpt._weights.copying import Unread
from tk_ckpt._weights.formats.paths import read_json

_CHUNK_BYTES = 4 << 20  # As written. They may be read as twice that, and then narrowed.
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# What `save_pretrained` of a config, a tokenizer or a processor writes, and hidden files of tools.
_COMPANIONS = re.compile(
    r"(\w+_)?config\.json|(tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|chat_template\.(jinja|json)|\.git|\.gitattributes|\.cache|\.DS_Store|\._.*|\.nfs\w+"
)
_STAGING = re.compile(r"\.(.*)\.exporting-[0-9a-f]{16}")
_MARK = "exported_by", "tk-ckpt"  # In the metadata of each file, so a later export may replace it.


def check_folder(out: Path) -> None:
    """Refuse a folder that holds anything but an earlier export and its config and tokenizer."""
    if out.is_file():
        raise NotADirectoryError(f"{out} is a file, and not a folder.")
    if others := sorted(path.name for path in out.glob("*") if not _may_be_there(path)):
        raise FileExistsError(f"{out} holds other files ({some(others)}). Give a new folder.")


def _may_be_there(path: Path) -> bool:
    if not (_WEIGHTS.fullmatch(path.name) and path.is_file()):
        return bool(_COMPANIONS.fullmatch(path.name) or _STAGING.fullmatch(path.name))
    try:
        if path.name == _INDEX:
            return _MARK in read_json(path)["metadata"].items()
        with safe_open(path, "numpy") as opened:
            return _MARK in opened.metadata().items()
    except (SafetensorError, ValueError, LookupError, TypeError, AttributeError):
        return False


@contextlib.contextmanager
def staged(out: Path, as_folder: bool) -> Iterator[Path]:
    """Yield a hidden folder, whose files then move into place. An error changes no file."""
    parent, name = (out, "model") if as_folder else (out.parent, out.name[:50])
    staging = parent / f".{name}.exporting-{secrets.token_hex(8)}"
    make_folder(parent)
    for path in parent.iterdir():
        if (found := _STAGING.fullmatch(path.name)) and found[1] == name:  # A killed export's.
            shutil.rmtree(path, ignore_errors=True)
    try:
        staging.mkdir()
        yield staging
        _publish(staging, as_folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_safetensors(path: Path, tensors: Mapping[str, Unread], metadata: dict[str, str]) -> None:
    """Write the tensors a few rows at a time."""
    for key, tensor in tensors.items():
        if tensor.dtype not in CODES or key == "__metadata__":
            raise ValueError(f"safetensors cannot hold a {tensor.dtype} tensor named {key!r}.")
    # Wider types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    described = [(key, tensor.dtype, tuple(tensor.shape)) for key, tensor in ordered]
    with path.open("wb") as file:
        file.write(header(described, metadata | {"format": "pt"}))
        for _, tensor in ordered:
            for chunk in map(tensor.fetch, _chunks(tensor)):
                file.write(memory(chunk))
        file.flush()
        fsync(file.fileno())


def _chunks(tensor: Unread) -> list[Box]:
    start, shape = whole = Box.whole(tuple(tensor.shape))
    if tensor.nbytes <= _CHUNK_BYTES:
        return [whole]
    rows = max(1, shape[0] * _CHUNK_BYTES // tensor.nbytes)
    firsts = range(0, shape[0], rows)
    return [Box((at, *start[1:]), (min(rows, shape[0] - at), *shape[1:])) for at in firsts]


def write_layout(folder: Path, tensors: Mapping[str, Unread], limit: int) -> None:
    """Write shards of at most `limit` bytes of tensors."""
    # A tied weight keeps its first name, and transformers ties the others by the model's config.
    # They are noted as `safetensors.torch.save_model` does, for loading into an untied model.
    kept: dict[Unread, str] = {}
    aliases = {k: first for k, v in tensors.items() if (first := kept.setdefault(v, k)) != k}
    shards: list[dict[str, Unread]] = [{}]
    filled = 0
    for tensor, key in kept.items():
        if shards[-1] and filled + tensor.nbytes > limit:  # A larger one gets a shard of its own.
            shards.append({})
            filled = 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else _SINGLE
        metadata = {alias: key for alias, key in aliases.items() if key in shard}
        write_safetensors(folder / name, shard, metadata | dict([_MARK]))
        weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in kept)
        index = {"metadata": dict([("total_size", total), _MARK]), "weight_map": weight_map}
        replace_file(folder / _INDEX, json.dumps(index, indent=2).encode() + b"\n")


def _publish(staging: Path, replace_layout: bool) -> None:
    """Move the staged files up into their folder.

    A loader starts from the index, or from the only file. That goes first and comes back last,
    so at any instant the folder opens as the old export, as the new one or not at all.
    """
    folder = staging.parent
    new = sorted(path.name for path in staging.iterdir())
    if replace_layout:
        check_folder(folder)  # The export may have taken minutes.
        old = [path.name for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)]
        if not old == new == [_SINGLE]:
            for name in sorted(old, key=lambda name: name not in (_SINGLE, _INDEX)):
                (folder / name).unlink()
                sync_folder(folder)
    for name in sorted(new, key=lambda name: name == _INDEX):
        (staging / name).replace(folder / name)
        sync_folder(folder)
