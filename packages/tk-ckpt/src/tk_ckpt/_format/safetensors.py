"""The header of a safetensors file.

The library's `save_file` needs all of a file's tensors in memory, and orders its header anew at
each call.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tk_ckpt._base.tensors import DTYPES

# torch's name for each of the format's dtypes that has whole bytes.
DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
CODES = {
    DTYPES[name]: code
    for code, name in (DTYPE_NAMES | {"F4": "float4_e2m1fn_x2"}).items()
    if name in DTYPES
}


def header(
    tensors: Iterable[tuple[str, torch.dtype, tuple[int, ...]]],
    metadata: Mapping[str, str] | None = None,
) -> bytes:
    """Return all that precedes the data, given each tensor's key, dtype and shape.

    The data follows in that order without padding, so give the widest dtypes first to align it.
    Each dtype must be among `CODES`.
    """
    fields: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for key, dtype, shape in tensors:
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        # The format counts the two values in a byte separately.
        sizes = (*shape[:-1], 2 * math.prod(shape[-1:])) if CODES[dtype] == "F4" else shape
        fields[key] = {"dtype": CODES[dtype], "shape": sizes, "data_offsets": (begin, end)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    return len(text).to_bytes(8, "little") + text
