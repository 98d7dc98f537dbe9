"""`manifest.json`: sealing it, and reading it as foreign input. See docs/checkpoint-format.md."""

import contextlib
import errno
import json
import math
import os
import re
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from tk_ckpt._base.tensors import DTYPES, Box
from tk_ckpt._base.tree import leaves
from tk_ckpt._format.tensor_info import BLOCK, Piece, Record, Stored, is_grid
from tk_ckpt._format.values import decode

MANIFEST = "manifest.json"
VERSION = 1
MAX_BYTES = 512 << 20
DATA_FILE = re.compile(r"rank-[0-9]{5,9}-([0-9]{1,9})\.safetensors")
ABSENT = object()  # The value of an entry on a rank whose state lacked it.

_SEAL = b'{"checksum": "%s",\n'
_SEAL_BYTES = len(_SEAL % bytes(16))
# What Python raises on JSON of the wrong form. RuntimeError covers RecursionError.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(StopIteration, SyntaxError, struct.error),
)


class DamagedError(ValueError):
    """A checkpoint's files are not what was written."""

    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")


class NewerFormatError(ValueError):
    """A checkpoint that only a later release can read."""


def checksum(data: bytes | memoryview) -> str:
    digest = xxhash.xxh3_64()
    digest.update(data)  # Unlike the one-call form, this releases the interpreter lock.
    return digest.hexdigest()


def seal(fields: dict[str, Any]) -> bytes:
    """Return a manifest's bytes: one field a line, below a checksum of those lines."""
    lines = [
        f'"{name}": {json.dumps(value, separators=(",", ":"), allow_nan=False)}'
        for name, value in {"format": "tk-ckpt", "format_version": VERSION, **fields}.items()
    ]
    body = (",\n".join(lines) + "}\n").encode()
    if _SEAL_BYTES + len(body) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take {len(body)} bytes, over the limit of {MAX_BYTES}. "
            "Keep long lists of numbers in tensors or NumPy arrays."
        )
    return _SEAL % checksum(body).encode() + body


@contextlib.contextmanager
def reading(folder: Path, name: str) -> Iterator[None]:
    """Count a lost or unreadable file as damage, but not a lack of permission or memory."""
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(folder, f"{name} is missing") from error
    except OSError as error:
        if error.errno not in (errno.EIO, errno.ESTALE, errno.ELOOP, errno.EBADMSG):
            raise
        raise DamagedError(folder, f"{name} cannot be read ({error.strerror})") from error


def open_file(folder: Path, name: str) -> tuple[int, int]:
    """Return a descriptor of a checkpoint's file, and its size."""
    with reading(folder, name):
        descriptor = os.open(folder / name, os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block.
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        os.close(descriptor)
        raise DamagedError(folder, f"{name} is not a regular file")
    return descriptor, status.st_size


def read_bytes(folder: Path) -> bytes:
    descriptor, size = open_file(folder, MANIFEST)
    with reading(folder, MANIFEST), os.fdopen(descriptor, "rb") as file:
        if size > MAX_BYTES:
            raise DamagedError(folder, f"{MANIFEST} is over the limit of {MAX_BYTES} bytes")
        return file.read()


def _is_sealed(raw: bytes) -> bool:
    return raw[:_SEAL_BYTES] == _SEAL % checksum(memoryview(raw)[_SEAL_BYTES:]).encode()


def _check_version(folder: Path, raw: bytes) -> None:
    """Refuse a later version before anything else, as it may be sealed in another way."""
    found = re.search(rb'"format_version"\s*:\s*([0-9]{1,30})', raw)
    if found and (version := int(found[1])) > VERSION:
        mended = b"%s%d%s" % (raw[: found.start(1)], VERSION, raw[found.end(1) :])
        one_flipped_bit = (version ^ VERSION).bit_count() == 1 and _is_sealed(mended)
        if not one_flipped_bit:
            raise NewerFormatError(
                f"The checkpoint {folder} has format version {version}, and this release reads "
                f"up to version {VERSION}. Use a newer tk-ckpt."
            )


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _counts(values: Any) -> tuple[int, ...]:
    for value in values:
        if type(value) is not int or not 0 <= value < 2**63:
            raise ValueError(f"{value!r:.40} is not a count")
    return tuple(values)


class Manifest:
    """A checkpoint's description, checked against its own checksum and for sense."""

    def __init__(self, folder: Path, raw: bytes | None = None) -> None:
        self.folder = folder
        self.raw = read_bytes(folder) if raw is None else raw
        _check_version(folder, self.raw)
        if not _is_sealed(self.raw):
            raise DamagedError(folder, f"{MANIFEST} does not match its checksum")
        with self._parsing():
            fields = json.loads(self.raw)
            _require(fields["format"] == "tk-ckpt", "the format is not tk-ckpt")
            _require(fields["format_version"] == VERSION, "the format version is unknown")
            self.step, self.world_size = _counts([fields["step"], fields["world_size"]])
            self.setting = {key: fields[key] for key in ("torch_version", "device", "threads")}
            no_tensors: dict[str, Stored] = {}
            self.metrics = {
                name: decode(node, no_tensors.__getitem__)
                for name, node in fields["metrics"].items()
            }
            self.files: dict[str, Any] = fields["files"]
            _require(0 < self.world_size == len(self.files), "there is not one file per rank")
            for name, file in self.files.items():
                _require(DATA_FILE.fullmatch(name), f"{name!r:.80} is not a data file's name")
                _counts([file["size"], file["header_size"]])
                _require(isinstance(file["header_checksum"], str), "a checksum is not text")
            self.entries: dict[str, Any] = fields["entries"]
            for entry in self.entries.values():
                _require(isinstance(entry["per_rank"], bool), "per_rank is not a boolean")
                self._check_ranks(entry["values"])
            self.tensors = {
                name: [record and _record(record) for record in self._check_ranks(records)]
                for name, records in fields["tensors"].items()
            }
            self._check_files_are_covered()

    def pieces(self, name: str) -> set[Piece]:
        """Return the pieces of a tensor, on whichever rank."""
        return {piece for record in self.tensors[name] if record for piece in record.pieces}

    def value(self, entry: str, rank: int) -> Any:
        """Return a fresh copy of what `rank` saved for an entry, with its tensors unread."""

        def find(name: str) -> Stored:
            record = _of_rank(self.tensors[name], rank)
            _require(record, f"rank {rank} has no tensor {name!r}")
            return Stored(name, rank, record)

        with self._parsing():
            saved = _of_rank(self.entries[entry]["values"], rank)
            return ABSENT if saved is None else decode(saved["data"], find)

    def parameters(self, entry: str, rank: int, place: str) -> list[Record] | None:
        """Describe the parameters of the optimizer at `place`, if one was saved there."""
        with self._parsing():
            saved = _of_rank(self.entries[entry]["values"], rank).get("parameters", {}).get(place)
            return None if saved is None else [_description(item) for item in saved]

    def varies(self, entry: str) -> bool:
        """Tell whether the ranks saved different values for an entry."""
        if len(self.entries[entry]["values"]) > 1:
            return True
        found = (leaf for _, leaf in leaves(self.value(entry, 0)) if isinstance(leaf, Stored))
        return self.world_size > 1 and any(len(self.tensors[leaf.name]) > 1 for leaf in found)

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            reason = f"{MANIFEST} is malformed ({type(error).__name__}: {error!s:.200})"
            raise DamagedError(self.folder, reason) from error

    def _check_ranks(self, items: Any) -> Any:
        fits = isinstance(items, list) and len(items) in (1, self.world_size) and any(items)
        _require(fits, "a list has neither one item nor one per rank")
        return items

    def _check_files_are_covered(self) -> None:
        """Each byte has one checksum, so no tensor can be larger than the files."""
        spans: dict[str, list[tuple[int, int]]] = {name: [] for name in self.files}
        for name in self.tensors:
            for piece in self.pieces(name):
                spans[piece.file].append((piece.offset, piece.nbytes))
        for name, file in self.files.items():
            end = file["header_size"]
            for offset, nbytes in sorted(spans[name]):
                _require(offset == end, f"the pieces in {name} overlap or leave a gap")
                end += nbytes
            _require(end == file["size"], f"the pieces in {name} do not add up to its size")


def _of_rank(items: list[Any], rank: int) -> Any:
    return items[rank if len(items) > 1 else 0]


def _description(item: Any, pieces: tuple[Piece, ...] = ()) -> Record:
    shape, order, sharding = _counts(item["shape"]), item.get("order"), item.get("sharding")
    _require(len(shape) <= 64 and math.prod(filter(None, shape)) < 2**56, "a shape is absurd")
    _require(isinstance(item["device"], str), "a device is not text")
    if order is not None:
        order = _counts(order)
        _require(sorted(order) == list(range(len(shape))), "an order is not a permutation")
    if sharding is not None:
        sharding = tuple(sharding)
        dims = _counts([dim for dim in sharding if dim is not None])
        _require(all(dim < len(shape) for dim in dims), "a sharding names no dimension")
    return Record(DTYPES[item["dtype"]], shape, item["device"], order, sharding, pieces)


def _record(item: Any) -> Record:
    pieces = []
    for piece in item["pieces"]:
        box = Box(_counts(piece["start"]), _counts(piece["shape"]))
        _require(len(box.start) == len(box.shape) == len(item["shape"]) <= 64, "dimensions differ")
        nbytes = math.prod(box.shape) * DTYPES[item["dtype"]].itemsize
        checksums = tuple(piece["checksums"])
        _require(0 < len(checksums) == -(-nbytes // BLOCK), "a piece lacks checksums")
        [offset] = _counts([piece["offset"]])
        pieces.append(Piece(piece["file"], offset, nbytes, box, checksums))
    record = _description(item, tuple(pieces))
    _require(is_grid([piece.box for piece in pieces], record.shape), "pieces leave a tensor open")
    _require(len({piece[:2] for piece in pieces}) == len(pieces), "a piece is used twice")
    return record
