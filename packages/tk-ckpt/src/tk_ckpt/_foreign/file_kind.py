"""What a file is, judged by its first bytes, since extensions lie."""

import re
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
    with path.open("rb") as file:
        head = file.read(1024)
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if _LEGACY.match(head):
        return "legacy"
    if head[6:9] == b"\0\0{":  # The top of the header's length, then the header.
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
