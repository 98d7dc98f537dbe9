"""`manifest.json`: sealing it, and reading it as foreign input. See docs/formats.md."""

import contextlib
import functools
import json
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from tk_ckpt._base.tree import leaves
from tk_ckpt._base.url import Address
from tk_ckpt._format.checks import counts, require
from tk_ckpt._format.shards import Shards, ShardTable
from tk_ckpt._format.tensor_info import Record, Stored, parse_facts, parse_record
from tk_ckpt._format.values import Join, decode

MANIFEST = "manifest.json"
VERSION = 3
MAX_BYTES = 512 << 20
DATA_FILE = re.compile(r"rank-[0-9]{5,9}-([0-9]{1,9})\.safetensors")
IMPLICIT = "__implicit__"  # The entry for what is saved without being listed.
ABSENT = object()  # The value of an entry on a rank whose state lacked it.

_SEAL = b'{"checksum": "%s",\n'
_SEAL_BYTES = len(_SEAL % bytes(16))
_HEAD_SEAL = b'"head_checksum": "%s",\n'
_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_VERSIONS = range(1, VERSION + 1)
_NOTE_TYPES = {
    **{"class": str, "attributes": dict, "in_place": bool, "first_rates": list},
    **{"names": list, "added_groups": int, "requires_grad": dict},
    **{"late": bool, "options": list, "settings": dict},
}
# What Python raises on JSON of the wrong form. RuntimeError covers RecursionError.
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(StopIteration, SyntaxError, struct.error),
)


class DamagedError(ValueError):
    """A checkpoint's files are not what was written."""

    def __init__(self, folder: Address, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")


class NewerFormatError(ValueError):
    """A checkpoint that only a later release can read."""


def checksum(data: bytes | memoryview) -> str:
    if len(data) < 65536:
        return xxhash.xxh3_64_hexdigest(data)
    digest = xxhash.xxh3_64()
    digest.update(data)  # Unlike the one-call form, this releases the interpreter lock.
    return digest.hexdigest()


def seal(fields: dict[str, Any]) -> bytes:
    """Return a manifest's bytes: one field a line, below a checksum of those lines.

    The fields before `files` are the head, which has a checksum of its own.
    """
    body = b""
    for name, value in {"format": "tk-ckpt", "format_version": VERSION, **fields}.items():
        if name == "files":
            body += _HEAD_SEAL % checksum(body).encode()
        body += f'"{name}": {_to_json(value)},\n'.encode()
    body = body.removesuffix(b",\n") + b"}\n"
    if _SEAL_BYTES + len(body) > MAX_BYTES:
        raise ValueError(
            f"The manifest would take {len(body)} bytes, over the limit of {MAX_BYTES}. "
            "Keep long lists of numbers in tensors or NumPy arrays."
        )
    return _SEAL % checksum(body).encode() + body


def is_sealed(raw: bytes) -> bool:
    return raw[:_SEAL_BYTES] == _SEAL % checksum(memoryview(raw)[_SEAL_BYTES:]).encode()


def _check_version(folder: Address, raw: bytes) -> None:
    """Refuse a later version before anything else, as it may be sealed in another way."""
    found = re.search(rb'"format_version"\s*:\s*([0-9]{1,30})', raw)
    if not found or (version := int(found[1])) <= VERSION:
        return
    for known in _VERSIONS:
        mended = b"%s%d%s" % (raw[: found.start(1)], known, raw[found.end(1) :])
        if (version ^ known).bit_count() == 1 and is_sealed(mended):
            return  # A flipped bit, which the checksum reports as damage.
    raise NewerFormatError(
        f"The checkpoint {folder} has format version {version}, and this release reads up to "
        f"version {VERSION}. Use a newer tk-ckpt."
    )


class Head(NamedTuple):
    """What the first lines of a manifest say."""

    step: int
    metrics: dict[str, Any]
    forked_from: dict[str, Any] | None


def read_head(start: bytes) -> Head | None:
    """Read a manifest's first bytes. Return None unless they hold a whole, sound head.

    Then read the whole manifest, which says what is wrong, if anything. Version 1 has no head.
    """
    end = start.find(b'\n"head_checksum"') + 1
    lines = start[_SEAL_BYTES:end]
    if not end or not start.startswith(_HEAD_SEAL % checksum(lines).encode(), end):
        return None
    try:
        return _head(json.loads(b"{%s}" % lines.removesuffix(b",\n")))
    except _MALFORMED:
        return None


def _head(fields: dict[str, Any]) -> Head:
    require(fields["format"] == "tk-ckpt", "the format is not tk-ckpt")
    require(fields["format_version"] in _VERSIONS, "the format version is unknown")
    metrics = {name: decode(value) for name, value in fields["metrics"].items()}
    if (origin := fields.get("forked_from")) is not None:
        counts([origin["step"]])
        require(type(origin["path"]) is type(origin["source"]) is str, "a path is not text")
    return Head(counts([fields["step"]])[0], metrics, origin)


class Manifest:
    """A checkpoint's description, checked against its own checksum and for sense.

    With `lazy`, each record of a tensor is parsed and checked only when it is first needed.
    """

    def __init__(self, folder: Address, raw: bytes, *, lazy: bool = False) -> None:
        self.folder, self.raw = folder, raw
        self._parsing = functools.partial(_parsing, folder)
        _check_version(folder, raw)
        if not is_sealed(raw):
            raise DamagedError(folder, f"{MANIFEST} does not match its checksum")
        with self._parsing():
            fields = json.loads(raw)
            self.step, self.metrics, self.forked_from = _head(fields)
            self.version: int = fields["format_version"]
            [self.world_size] = counts([fields["world_size"]])
            self.setting = {key: fields[key] for key in ("torch_version", "device", "threads")}
            self.setting["nccl"] = fields.get("nccl")
            require(isinstance(self.setting["nccl"], dict | None), "nccl is not an object")
            self.files: dict[str, Any] = fields["files"]
            require(0 < self.world_size == len(self.files), "there is not one file per rank")
            for name, file in self.files.items():
                require(DATA_FILE.fullmatch(name), f"{name!r:.80} is not a data file's name")
                counts([file["size"], file["header_size"]])
                require(isinstance(file["header_checksum"], str), "a checksum is not text")
            self._entries: dict[str, Any] = fields["entries"]
            for entry in self._entries.values():
                require(isinstance(entry["per_rank"], bool), "per_rank is not a boolean")
                self._check_ranks(entry["values"])
            self.entries = {name: one for name, one in self._entries.items() if name != IMPLICIT}
            # Each record is JSON until it is first needed.
            self._records = {k: self._check_ranks(v) for k, v in fields["tensors"].items()}
            self._grids = ShardTable(fields.get("grids"), self.files, self._records, self._parsing)
            # Both are None before version 3.
            self.non_finite: list[str] | None = fields.get("non_finite")
            require(all(type(name) is str for name in self.non_finite or ()), "a name is not text")
            self.kept: dict[str, list[int]] | None = fields.get("kept")
            counts([step for steps in (self.kept or {}).values() for step in steps])
        if not lazy:
            self.tensors  # noqa: B018 (It checks them.)

    @functools.cached_property
    def tensors(self) -> dict[str, list[Any]]:
        """Each tensor's records: one for all ranks, or one or None for each."""
        with self._parsing():
            for name, records in self._records.items():
                for rank in range(len(records)):
                    self._parsed(name, rank)
            self._check_files_are_covered()
        return self._records

    def record(self, name: str, rank: int) -> Any:
        """Return one rank's record of a tensor, or None, and parse no other."""
        with self._parsing():
            return self._parsed(name, rank)

    def tensor_varies(self, name: str) -> bool:
        """Tell whether a tensor that `value` has returned differs by rank."""
        return len(self._records[name]) > 1

    def has(self, entry: str, rank: int) -> bool:
        return self._saved(entry, rank) is not None

    def value(self, entry: str, rank: int) -> Any:
        """Return a fresh copy of what `rank` saved for an entry, with its tensors unread."""
        values = self._entries[entry]["values"]

        def join(number: int, ranks: list[int] | None) -> dict[Any, Any]:
            whole = {}
            for other in set(counts(ranks or range(self.world_size))):
                if (saved := _of_rank(values, other)) is not None:
                    whole.update(self._decode(saved["shares"][number], other))
            return dict(sorted(whole.items(), key=lambda item: _sorting_key(item[0])))

        with self._parsing():
            saved = _of_rank(values, rank)
            return ABSENT if saved is None else self._decode(saved["data"], rank, join)

    def notes(self, entry: str, rank: int) -> dict[str, dict[str, Any]]:
        """Return what `rank` saved beside the state dicts in an entry, by the objects' places."""
        with self._parsing():
            notes = (self._saved(entry, rank) or {}).get("notes", {}).items()
            return {place: _checked_note(self._decode(note, rank)) for place, note in notes}

    def parameters(self, entry: str, rank: int, place: str) -> list[Record] | None:
        """Describe the parameters of the optimizer at `place`, if one was saved there."""
        with self._parsing():
            saved = self._saved(entry, rank).get("parameters", {}).get(place)
            return None if saved is None else [parse_facts(item) for item in saved]

    def varies(self, entry: str) -> bool:
        """Tell whether `value` differs by rank. The notes do not count."""
        if self.world_size == 1:
            return False
        values = self._entries[entry]["values"]
        with self._parsing():
            if len(values) > 1 and len({v and json.dumps(v["data"]) for v in values}) > 1:
                return True
            unshared = self._decode(values[0]["data"], 0, lambda number, ranks: {})
        found = (leaf for _, leaf in leaves(unshared) if isinstance(leaf, Stored))
        return any(self.tensor_varies(leaf.name) for leaf in found)

    def _saved(self, entry: str, rank: int) -> Any:
        return _of_rank(self._entries[entry]["values"], rank) if entry in self._entries else None

    def _decode(self, node: Any, rank: int, join: Join | None = None) -> Any:
        def find(name: str) -> Stored:
            if not (record := self._parsed(name, rank)):
                raise ValueError(f"rank {rank} has no tensor {name!r}")
            return Stored(name, rank, record)

        return decode(node, find, join)

    def _parsed(self, name: str, rank: int) -> Any:
        records = self._records[name]
        index = rank if len(records) > 1 else 0
        if not (item := records[index]) or type(item) is Record:
            return item
        if name in self._grids.shards:
            records[index] = parse_facts(item, self._grids.shards[name])
            return records[index]
        record = parse_record(item)
        for piece in record.pieces:
            if piece.offset + piece.nbytes > self.files[piece.file]["size"]:
                raise ValueError(f"a piece ends beyond {piece.file}")
        records[index] = record
        return record

    def _check_ranks(self, items: Any) -> Any:
        fits = isinstance(items, list) and len(items) in (1, self.world_size) and any(items)
        require(fits, "a list has neither one item nor one per rank")
        return items

    def _check_files_are_covered(self) -> None:
        """Check that each byte of each file is under exactly one checksum."""
        spans: dict[str, list[tuple[int, int]]] = {name: [] for name in self.files}
        for records in self._records.values():
            listed = (r.pieces for r in records if r and type(r.pieces) is not Shards)
            for piece in set().union(*listed):
                spans[piece.file].append((piece.offset, piece.nbytes))
        for rank, (name, file) in enumerate(self.files.items()):
            end = file["header_size"]
            for offset, nbytes in sorted(spans[name] + self._grids.index(rank).spans):
                if offset != end:
                    raise ValueError(f"the pieces in {name} overlap or leave a gap")
                end += nbytes
            require(end == file["size"], f"the pieces in {name} do not add up to its size")


@contextlib.contextmanager
def _parsing(folder: Address) -> Iterator[None]:
    try:
        yield
    except DamagedError:
        raise
    except _MALFORMED as error:
        reason = f"{MANIFEST} is malformed ({type(error).__name__}: {error!s:.200})"
        raise DamagedError(folder, reason) from error


def _of_rank(items: list[Any], rank: int) -> Any:
    return items[rank if len(items) > 1 else 0]


def _sorting_key(key: Any) -> tuple[bool, Any]:
    return (False, key) if type(key) is int else (True, repr(key))


def _checked_note(note: dict[str, Any]) -> dict[str, Any]:
    for key, value in note.items():
        require(isinstance(value, _NOTE_TYPES.get(key, object)), f"the note {key} is malformed")
    return note
