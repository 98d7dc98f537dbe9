"""Reads `torch.save` files without running their code.

`torch.load(weights_only=True)` fails on a whole file for one unknown class, a dict subclass or
pickle protocol 4, and could be made to corrupt memory before torch 2.10 (CVE-2026-24747).
"""

import io
import mmap
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import torch

from tk_ckpt._weights.formats.file_kind import file_kind
from tk_ckpt._weights.formats.rebuild import STORAGE_DTYPES, Placeholder, Storage
from tk_ckpt._weights.formats.unpickle import unpickle

# Gives the file's bytes at (start, size) as a uint8 tensor.
Fetch = Callable[[int, int], torch.Tensor]

# torch.save never compresses, but a file that was unpacked and zipped again loads in torch.
MAX_INFLATION, MIN_INFLATED_LIMIT = 20, 2**24


def read_torch_file(path: Path, fetch: Fetch | None = None) -> Any:
    """Return the contents of a zip or legacy `torch.save` file, with its tensors on the CPU.

    Plain data, namespaces, NumPy values and the `collections` types come back as they were,
    parameters as tensors, and other dict or list subclasses as dicts and lists. Anything else
    is a `Placeholder`. Tensors are read into memory, unless `fetch` supplies their bytes.

    Raises `ValueError`, naming the cause, for a damaged file or one of another kind.
    """
    kind = file_kind(path)
    if kind not in ("zip", "legacy"):
        raise ValueError(f"{path} is a {kind} file, not one written by torch.save.")
    with path.open("rb") as file:

        def read(start: int, size: int) -> torch.Tensor:
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            file.seek(start)
            if file.readinto(data.numpy().data) != size:
                raise ValueError("it is cut short")
            return data

        try:
            if kind == "zip":
                return _read_zip(file, path.stat().st_size, fetch or read)
            return _read_legacy(file, fetch or read)
        except (OSError, MemoryError):
            raise
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}.") from error
        except Exception as error:  # A wrong byte can make any step fail in any way.
            raise ValueError(f"Cannot read {path}: it is damaged ({error!r:.200}).") from error


def _describe(reference: Any) -> tuple[str, torch.dtype | None, int, int]:
    """Return a storage's key, its dtype unless it is quantized, its item size and item count."""
    match reference:
        case "storage", Placeholder(name), str(key), _, int(count), *_ if count >= 0:
            kind = name.rpartition(".")[2]
            dtype = STORAGE_DTYPES.get(kind)
            item_size = dtype.itemsize if dtype else 4 if kind == "QInt32Storage" else 1
            return key, dtype, item_size, count
    raise ValueError("its pickle has a malformed storage")


def _read_zip(file: BinaryIO, file_size: int, fetch: Fetch) -> Any:
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, OSError) as error:
        raise ValueError("it is cut short or damaged; download or copy it again") from error
    records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in records:
        raise ValueError(
            "it is a TorchScript archive, which holds code; if you trust it, save "
            "torch.jit.load(path).state_dict() and load that"
        )
    if any(name.endswith(".npy") for name in archive.namelist()):
        raise ValueError("it is NumPy's .npz; pass numpy.load(path) to load_weights")
    if "data.pkl" not in records:
        raise ValueError("it is a zip archive that torch.save did not write; unpack it first")
    unpacked = sum(info.file_size for info in records.values())
    if unpacked > max(MAX_INFLATION * file_size, MIN_INFLATED_LIMIT):
        raise ValueError(f"its {file_size:,} bytes claim to unpack to {unpacked:,}")

    def record(name: str) -> torch.Tensor:
        if name not in records:
            raise ValueError(f"it is damaged, and lacks the record {name!r:.80}")
        info = records[name]
        if not 0 <= info.header_offset < file_size:
            raise ValueError("it is cut short or damaged")
        if info.file_size == 0:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        if info.compress_type == zipfile.ZIP_DEFLATED:
            with archive.open(info) as stream:
                return torch.frombuffer(bytearray(stream.read(info.file_size)), dtype=torch.uint8)
        # A 30-byte header ends in the lengths of two fields, which the data follows.
        file.seek(info.header_offset)
        magic, *lengths = struct.unpack("<4s22xHH", file.read(30))
        start = info.header_offset + 30 + sum(lengths)
        if magic != b"PK\x03\x04" or info.compress_type or start + info.file_size > file_size:
            raise ValueError("it is cut short or damaged")
        return fetch(start, info.file_size)

    if "byteorder" in records and record("byteorder").numpy().tobytes() != b"little":
        raise ValueError("it is big-endian; load it with torch.load and save it again")
    blocks: dict[str, torch.Tensor] = {}

    def storage(reference: Any) -> Storage | Placeholder:
        key, dtype, item_size, count = _describe(reference)
        if dtype is None:
            return Placeholder(reference[1].name)
        if key not in blocks:
            blocks[key] = record(f"data/{key}")
        if blocks[key].nbytes != count * item_size:
            raise ValueError(f"it is damaged: storage {key!r:.80} is not of the stated size")
        return Storage(blocks[key], dtype)

    return unpickle(io.BytesIO(record("data.pkl").numpy().tobytes()), storage)


def _read_legacy(file: BinaryIO, fetch: Fetch) -> Any:
    """Read five pickles (magic, version, machine, contents, storage keys), then the storages."""
    sizes: dict[str, tuple[int, int]] = {}
    blocks: dict[str, torch.Tensor] = {}

    def storage(reference: Any) -> Any:
        if type(reference) is tuple and reference[0] == "module":
            return reference[1]  # A module's class; its source code follows.
        key, dtype, item_size, count = _describe(reference)
        sizes.setdefault(key, (item_size, count))
        if dtype is None or key not in blocks:
            return Placeholder(reference[1].name)
        if view := reference[5]:  # Before torch 0.4, a storage could be part of another.
            _, offset, count = view
            return Storage(blocks[key].narrow(0, offset * item_size, count * item_size), dtype)
        return Storage(blocks[key], dtype)

    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        try:
            for _ in range(3):
                unpickle(stream, storage)
            contents = stream.tell()
            # Only the contents tell the storages' sizes, so a first pass goes without tensors.
            unpickle(stream, storage)
            keys = unpickle(stream, storage)
        except ValueError as error:
            if stream.tell() == len(stream):
                raise ValueError("it is cut short; download or copy it again") from error
            raise
        if type(keys) is not list or {*map(type, keys)} - {str} or sorted(keys) != sorted(sizes):
            raise ValueError("its list of storages is damaged")
        position = stream.tell()
        for key in keys:
            item_size, count = sizes[key]
            start, position = position + 8, position + 8 + item_size * count
            if position > len(stream):
                raise ValueError("it is cut short; download or copy it again")
            file.seek(start - 8)
            if file.read(8) != count.to_bytes(8, "little"):
                raise ValueError(f"it is damaged: storage {key!r:.80} is not of the stated size")
            blocks[key] = fetch(start, position - start)
        stream.seek(contents)
        return unpickle(stream, storage)
