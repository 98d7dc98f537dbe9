"""Reads one file of weights, whose first bytes decide its format, and not its extension."""

import mmap
import re
import shlex
from pathlib import Path
from typing import Any

from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.safetensors_file import read_safetensors
from tk_ckpt._weights.formats.torch_file import read_legacy, read_zip

_READERS = {
    rb"PK\x03\x04": read_zip,
    # The pickled number with which torch.save began a file before 1.6.
    rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19": read_legacy,
    rb".{6}\0\0\{": read_safetensors,  # The high bytes of the header's length, then its JSON.
}
_REFUSED = {
    rb"\W*version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"\W*<[!?a-zA-Z]{4}": "is an HTML or XML page; download the file from its direct link",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is a compressed archive; unpack it first",
    rb".{257}ustar": "is a tar archive; unpack it, or if you trust it, use torch.load's result",
    rb"\x80[\x02-\x05]|\(dp\d": (
        "is a plain pickle, such as detectron2's .pkl, or a torch.save file that is cut short; "
        "if you trust it, unpickle it yourself and pass the mapping of weights"
    ),
}


def read_file(path: Path, mapped: MappedFiles | None = None) -> Any:
    """Return the contents of a safetensors or `torch.save` file, mapped or else in memory.

    Plain data, namespaces, NumPy values and the `collections` types come back as they were,
    parameters as CPU tensors, and other dict or list subclasses as dicts and lists. Anything else
    is a `Placeholder`. Raises `ValueError` for a damaged file or one of another kind.
    """
    head = _head(path)
    if not (read := _look_up(_READERS, head)):
        other = f"is cut short, or no torch.save or safetensors file: it starts with {head[:32]!r}"
        raise ValueError(f"{path} {_look_up(_REFUSED, head) or other}.")
    with path.open("rb") as file:
        if mapped:
            data = mapped.map(file.fileno())
        else:
            file.readinto(data := mmap.mmap(-1, path.stat().st_size))
    try:
        return read(path, data)
    except Exception as error:  # A wrong byte can make any step fail in any way.
        reason = str(error) if type(error) is ValueError else repr(error)
        raise ValueError(
            f"Cannot read {path}: {reason:.300}. If it is cut short or damaged, copy it again."
        ) from error


def is_json(path: Path) -> bool:
    head = _head(path)
    # It may have a byte-order mark.
    return bool(re.match(rb"[\xef\xbb\xbf\xff\xfe\0\s]*\{", head)) and not _look_up(_READERS, head)


def _head(path: Path) -> bytes:
    if not path.exists():
        link = f" (a link to {path.readlink()})" if path.is_symlink() else ""
        raise FileNotFoundError(f"{path}{link} does not exist.")
    if not path.is_file():  # Opening a pipe would block.
        raise ValueError(f"{path} is not a regular file.")
    if path.suffix == ".distcp" or path.name == ".metadata":
        refuse_dcp(path.parent)
    with path.open("rb") as file:
        return file.read(1024)


def _look_up(patterns: dict[bytes, Any], head: bytes) -> Any:
    return next((value for key, value in patterns.items() if re.match(key, head, re.DOTALL)), None)


def refuse_dcp(folder: Path) -> None:
    if any(folder.glob("*.distcp")):
        raise ValueError(
            f"{folder} is a torch.distributed.checkpoint (DCP) folder, whose index is a pickle "
            "that can run code. If you trust it, convert it with `python -m "
            f"torch.distributed.checkpoint.format_utils dcp_to_torch {shlex.quote(str(folder))} "
            "converted.pt`, and load converted.pt."
        )
