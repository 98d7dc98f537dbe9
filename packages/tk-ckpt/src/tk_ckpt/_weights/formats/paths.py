"""From a path to its contents: a file, an index of shards, or a folder that has one of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from tk_ckpt._base.text import some
from tk_ckpt._weights.formats.files import is_json, read_file, refuse_dcp
from tk_ckpt._weights.formats.mapped import MappedFiles

_MAX_INDEX_BYTES = 100_000_000
# In order of preference. The first pattern that matches decides.
_WEIGHT_FILES = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r".*\.safetensors\.index.*\.json",
    r".*\.safetensors",
    r"pytorch_model\.bin",
    r"adapter_model\.bin",
    r".*\.index\.json",
    r".*\.(bin|pt|pth|ckpt|pth\.tar)",
)


def read_path(path: Path, mapped: MappedFiles) -> Any:
    """Return what the file or folder holds, with its tensors mapped and not yet read."""
    file = weight_file(path)
    return _read_shards(file, mapped) if is_json(file) else read_file(file, mapped)


def needed_files(path: Path) -> Iterator[Path]:
    """Yield the files that loading `path` reads. Each must be there before the next one."""
    yield (file := weight_file(path))
    if is_json(file):
        yield from sorted(set(_read_index(file).values()))
    if file.name.startswith("adapter_model"):
        yield file.with_name("adapter_config.json")


def weight_file(folder: Path) -> Path:
    """Return the file or the index of shards that a model's folder stands for, or a file itself."""
    if not folder.is_dir():
        return folder
    branch = folder / "refs" / "main"
    if branch.is_file():  # A model's folder in the Hugging Face cache.
        commit = branch.read_text(encoding="ascii").strip()
        folder = _inside(folder / "snapshots", commit, branch)
    refuse_dcp(folder)
    # A name that starts with a dot is a download in progress, or macOS's metadata.
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    for pattern in _WEIGHT_FILES:
        found = [name for name in names if re.fullmatch(pattern, name)]
        if any(re.search(r"-\d+-of-\d+\.\w+$", name) for name in found):
            raise FileNotFoundError(f"{folder} has {some(found)} but lacks their .index.json file.")
        if len(found) > 1:
            raise ValueError(f"{folder} has several weight files ({some(found)}); pass one.")
        if found:
            return folder / found[0]
    raise FileNotFoundError(f"{folder} has no weights; it holds {some(names) or 'nothing'}.")


def _inside(folder: Path, name: str, named_by: Path) -> Path:
    # Judged by the name alone: the files of a Hugging Face cache are links that leave the folder.
    parsed = PureWindowsPath(name)  # Knows both kinds of slash.
    if parsed.anchor or ".." in parsed.parts or not parsed.parts or "\0" in name:
        raise ValueError(f"{named_by} names {name!r:.200}, a path outside its folder.")
    return folder / name


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"{path} is too large for an index: over {_MAX_INDEX_BYTES:,} bytes.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is cut short or is not valid JSON: {error}.") from error


def _read_index(index: Path) -> dict[str, Path]:
    """Return the shard that has each key."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(f"{index} is JSON, but not an index of shards with a 'weight_map'.")
    paths = {name: _inside(index.parent, name, index) for name in set(weight_map.values())}
    return {key: paths[name] for key, name in weight_map.items()}


def _read_shards(index: Path, mapped: MappedFiles) -> dict[str, Any]:
    places = _read_index(index)
    shards = {path: read_file(path, mapped) for path in sorted(set(places.values()))}
    for key, path in places.items():
        if not isinstance(shards[path], dict) or key not in shards[path]:
            raise ValueError(f"{index} puts {key!r:.200} in {path.name}, which lacks it.")
    weights = {key: shards[path][key] for key, path in places.items()}
    # A shard's metadata may give a tied weight further names, which the index does not list.
    listed = set(map(id, weights.values()))
    tied = {k: v for shard in shards.values() for k, v in shard.items() if id(v) in listed}
    return weights | {key: value for key, value in tied.items() if key not in weights}
