"""From a path to its contents: a file, an index of shards, or a folder that has one of them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from tk_ckpt._base.text import some
from tk_ckpt._weights.formats.file_kind import file_kind, refuse_dcp
from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.safetensors_file import read_safetensors
from tk_ckpt._weights.formats.torch_file import read_torch_file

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
    if path.is_dir():
        path = weight_file(path)
    if not path.exists():
        if path.is_symlink():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing.")
        raise FileNotFoundError(
            f"{path} does not exist; load_weights takes a path or an s3:// URL."
        )
    return _read_shards(path, mapped) if file_kind(path) == "json" else _read_file(path, mapped)


def needed_files(path: Path) -> Iterator[Path]:
    """Yield the files that loading `path` reads. Each must be there before the next one."""
    file = weight_file(path) if path.is_dir() else path
    yield file
    if file_kind(file) == "json":
        for name in sorted(set(_read_index(file).values())):
            yield _inside(file.parent, name, file)
    if file.name.startswith("adapter_model"):
        yield file.with_name("adapter_config.json")


def _read_file(path: Path, mapped: MappedFiles) -> Any:
    read = read_safetensors if file_kind(path) == "safetensors" else read_torch_file
    with path.open("rb") as file:
        return read(path, mapped.map(file.fileno()))


def weight_file(folder: Path) -> Path:
    """Return the file or the index of shards that a model's folder stands for."""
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
            raise FileNotFoundError(
                f"{folder} has shards ({some(found)}) but lacks their .index.json file."
            )
        if len(found) > 1:
            raise ValueError(f"{folder} has several weight files ({some(found)}); pass one.")
        if found:
            return folder / found[0]
    raise FileNotFoundError(
        f"{folder} has no weight file, index or checkpoint; it holds {some(names) or 'nothing'}."
    )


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
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is cut short or is not valid JSON: {error}.") from error


def _read_index(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ValueError(
            f"{index} is JSON, but not an index of shards: it has no 'weight_map' from tensor "
            "names to file names. Pass the weight file or its folder."
        )
    return weight_map


def _read_shards(index: Path, mapped: MappedFiles) -> dict[str, Any]:
    weight_map = _read_index(index)
    paths = {name: _inside(index.parent, name, index) for name in sorted(set(weight_map.values()))}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        raise FileNotFoundError(
            f"{index} names shards that are missing from its folder: {some(missing)}."
        )
    shards = {name: _read_file(path, mapped) for name, path in paths.items()}
    for key, name in weight_map.items():
        if not isinstance(shards[name], dict) or key not in shards[name]:
            raise ValueError(
                f"{index} puts {key!r:.200} in the shard {name}, which lacks it; "
                "they come from different saves."
            )
    weights = {key: shards[name][key] for key, name in weight_map.items()}
    # A shard's metadata may give a tied weight further names, which the index does not list.
    listed = set(map(id, weights.values()))
    return weights | {
        key: value
        for shard in shards.values()
        for key, value in shard.items()
        if key not in weights and id(value) in listed
    }
