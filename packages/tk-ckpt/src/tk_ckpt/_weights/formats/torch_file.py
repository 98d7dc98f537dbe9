"""Reads `torch.save` files without running their code.

`torch.load(weights_only=True)` fails on a whole file for one unknown class, a dict subclass or
pickle protocol 4, and could be made to corrupt memory before torch 2.10 (CVE-2026-24747).
"""

import functools
import io
import struct
import zipfile
from mmap import mmap
from pathlib import Path
from typing import Any

import torch

from tk_ckpt._weights.formats.mapped import tensor_at
from tk_ckpt._weights.formats.rebuild import Placeholder, Storage
from tk_ckpt._weights.formats.unpickle import Unpickler

# torch.save never compresses, but a file that was unpacked and zipped again loads in torch.
_MAX_INFLATION, _MIN_INFLATED_LIMIT = 20, 2**24
# Other storages have their dtype's name: HalfStorage is torch.half, ComplexFloat torch.cfloat.
_DTYPE_NAMES = {"untyped": "uint8", "byte": "uint8", "char": "int8"}


def _describe(reference: Any) -> tuple[str, torch.dtype, int]:
    """Return a storage's key, dtype and number of items."""
    match reference:
        case "storage", Placeholder(name), str(key), _, int(count), *_ if count >= 0:
            kind = name.rpartition(".")[2].removesuffix("Storage").lower().replace("complex", "c")
            if isinstance(dtype := vars(torch).get(_DTYPE_NAMES.get(kind, kind)), torch.dtype):
                return key, dtype, count
    raise ValueError("its pickle has a malformed storage")


def read_zip(path: Path, data: mmap) -> Any:
    @functools.cache
    def record(name: str) -> torch.Tensor:
        info = records[name]
        if info.compress_type == zipfile.ZIP_DEFLATED:
            with archive.open(info) as stream:
                return tensor_at(bytearray(stream.read(info.file_size)), 0, info.file_size)
        # A 30-byte header ends in the lengths of two fields, which the data follows.
        magic, *lengths = struct.unpack_from("<4s22xHH", data, info.header_offset)
        if magic != b"PK\x03\x04" or info.compress_type:
            raise ValueError(f"its record {name!r:.80} is malformed")
        return tensor_at(data, info.header_offset + 30 + sum(lengths), info.file_size)

    def storage(reference: Any) -> Storage:
        key, dtype, count = _describe(reference)
        if (block := record(f"data/{key}")).nbytes != count * dtype.itemsize:
            raise ValueError(f"storage {key!r:.80} is not of the stated size")
        return Storage(block, dtype)

    with zipfile.ZipFile(path) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise ValueError("it is TorchScript; if you trust it, use torch.jit.load's state dict")
        if "data.pkl" not in records:
            raise ValueError("it is another zip archive; unpack it, or pass numpy.load of an .npz")
        unpacked = sum(info.file_size for info in records.values())
        if unpacked > max(_MAX_INFLATION * len(data), _MIN_INFLATED_LIMIT):
            raise ValueError(f"its {len(data):,} bytes claim to unpack to {unpacked:,}")
        if "byteorder" in records and record("byteorder").numpy().tobytes() != b"little":
            raise ValueError("it is big-endian; load it with torch.load and save it again")
        return Unpickler(io.BytesIO(record("data.pkl").numpy().tobytes()), storage).load()


def read_legacy(path: Path, data: mmap) -> Any:
    """Read five pickles (magic, version, machine, contents, storage keys), then the storages."""
    sizes: dict[str, tuple[int, int]] = {}
    blocks: dict[str, torch.Tensor] = {}

    def storage(reference: Any) -> Any:
        if type(reference) is tuple and reference[0] == "module":
            return reference[1]  # A module's class; its source code follows.
        key, dtype, count = _describe(reference)
        sizes.setdefault(key, (count, dtype.itemsize))
        if not blocks:
            return Placeholder(reference[1].name)
        # Before torch 0.4, a storage could be part of another.
        start, size = (n * dtype.itemsize for n in (reference[5] or (key, 0, count))[1:])
        return Storage(blocks[key].narrow(0, start, size), dtype)

    for _ in range(3):
        Unpickler(data, storage).load()
    contents = data.tell()
    Unpickler(data, storage).load()  # A first pass, without tensors, finds the storages' sizes.
    keys = Unpickler(data, storage).load()
    if type(keys) is not list or {*map(type, keys)} - {str} or sorted(keys) != sorted(sizes):
        raise ValueError("its list of storages is malformed")
    for key in keys:
        count, item_size = sizes[key]
        if data.read(8) != count.to_bytes(8, "little"):
            raise ValueError(f"storage {key!r:.80} is not of the stated size")
        blocks[key] = tensor_at(data, data.tell(), count * item_size)
        data.seek(count * item_size, io.SEEK_CUR)
    data.seek(contents)
    return Unpickler(data, storage).load()
