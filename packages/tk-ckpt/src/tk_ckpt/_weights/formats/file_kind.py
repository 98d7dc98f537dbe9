"""What a file is, judged by its first bytes and not by its extension."""

import re
import shlex
from pathlib import Path
from typing import Literal

Kind = Literal["zip", "legacy", "safetensors", "json"]

# The pickled number with which torch.save began a file before 1.6.
_LEGACY = re.compile(rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19", re.DOTALL)
_REFUSED = {
    rb"\Z": "is empty; download or copy it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"(?i)<(!doctype|html|head|body|\?xml|!--|meta|script)": (
        "is an HTML or XML page, not the weights; download the file from its direct link"
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd": "is a compressed archive; unpack it first",
    rb"(?s).{257}ustar": (
        "is a tar archive; unpack it, or if it is in torch's earliest format and you trust it, "
        "load it with torch.load and save it again"
    ),
    rb"\x80[\x02-\x05]|\(dp\d": (
        "is a plain pickle, such as detectron2's .pkl, and not a torch.save file (or is one cut "
        "short); if you trust it, unpickle it yourself and pass the mapping of weights"
    ),
    rb"GGUF": "is a GGUF file; use the model's safetensors or PyTorch weights",
    rb"\x89HDF": "is an HDF5 file; use the model's safetensors or PyTorch weights",
}


def file_kind(path: Path) -> Kind:
    """Return the format of `path`, or raise a `ValueError` that says what it is instead."""
    if path.exists() and not path.is_file():  # Opening a pipe would block.
        raise ValueError(f"{path} is not a regular file.")
    refuse_dcp(path)
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if _LEGACY.match(head):
        return "legacy"
    if head[6:9] == b"\0\0{":  # The high bytes of the header's length, then its JSON.
        return "safetensors"
    if re.match(rb"[\xef\xbb\xbf\xff\xfe\0\s]*\{", head):  # After any byte-order mark.
        return "json"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, reason in _REFUSED.items():
        if re.match(pattern, text):
            raise ValueError(f"{path} {reason}.")
    raise ValueError(
        f"{path} is neither a torch.save nor a safetensors file, or is cut short or damaged: "
        f"it starts with {head[:32]!r}."
    )


def refuse_dcp(path: Path) -> None:
    """Raise if `path` is a folder of `torch.distributed.checkpoint`, or a file of one."""
    if path.is_dir():
        if not any(path.glob("*.distcp")):
            return
    elif path.suffix == ".distcp" or path.name == ".metadata":
        path = path.parent
    else:
        return
    raise ValueError(
        f"{path} is a torch.distributed.checkpoint (DCP) folder, whose index is a pickle that can "
        "run code. If you trust it, convert it with `python -m "
        f"torch.distributed.checkpoint.format_utils dcp_to_torch {shlex.quote(str(path))} "
        "converted.pt`, and load converted.pt."
    )
