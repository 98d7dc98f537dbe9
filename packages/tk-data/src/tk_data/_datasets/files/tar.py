"""WebDataset's tar files: neighbouring members whose names agree up to the first dot are a sample.

A record is those members with their headers. `tarfile` takes longer for one header than a whole
sample may take here, so they are parsed by hand. A member's name is never used as a path.
"""

import functools
import itertools
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._datasets.files.format import Index, check_sample
from tk_data._datasets.files.sequential import Sequential
from tk_data._storage.store import CHUNK, DataError

_UNIT = 512
# The name, the size, the type, and the first byte of the folder.
_unpack_header = struct.Struct("100s24x12s20xB188xB").unpack_from
_FILE, _SPACE, _END_OF_ARCHIVE = ord("0"), ord(" "), -1
_REGULAR, _LINKS, _WITHOUT_BODY = frozenset(b"0\x007"), frozenset(b"12"), frozenset(b"123456")
_LONG_NAME, _SPARSE, _PAX = ord("L"), ord("S"), frozenset(b"xX")
# Headers that describe the next member.
_PREFIXES = frozenset(b"LKxXg")
# WebDataset reserves names such as `__meta__`, and the others describe an archive or its folder.
_is_metadata = re.compile(
    r"__[^/]*__($|/)|(\./)?([^/]*/)?(README|[rR]eadme|LICEN[CS]E)(\.(md|txt|rst|html|pdf))?$"
    r"|(.*/)?(Thumbs\.db$|desktop\.ini$|\.git/|\.ipynb_checkpoints/)"
).match
_STEMS = frozenset(["README", "Readme", "readme", "LICENSE", "LICENCE", "Thumbs", "desktop"])
_NUMBERED = re.compile(r"\d+(?![a-z\d])")
_PAX_OF_INTEREST = re.compile(rb" path=|size=").search
_PAX_FIELD = re.compile(rb"(\d{1,10}) ([^=]+)=")
_MOST_NAMES = 2**17  # That the checks of a file remember.
_MOST_FIELDS = 8  # With dots, in a file's only sample.
_IS_SPARSE = "is sparse; create it without GNU tar's --sparse, or with bsdtar's --no-read-sparse"


class _NeedsMoreError(Exception):
    """The data must reach at least to `args[0]`."""


class Tar(Sequential):
    @functools.cached_property
    def _wanted(self) -> dict[str, str]:
        """Each extension that is wanted, as the user spells it."""
        return {name.lower(): name for name in self._columns or () if name != "__key__"}

    def split(
        self, data: Iterable[bytes], url: str, index: Index | None
    ) -> Iterator[tuple[int, bytes]]:
        chunks, buffer = iter(data), b""
        offset = at = 0  # Of the buffer in the file, and of the next header in the buffer.
        key, start, stop = None, 0, 0  # The sample so far.
        fields: dict[str, None] = {}
        names = index and _Names(url, index, self._wanted, self._columns is not None)

        def is_sample(key: str) -> bool:
            is_wanted = not (self._wanted and self._wanted.keys().isdisjoint(fields))
            if names:
                names.check_sample(key, fields, is_wanted)
            return is_wanted

        while True:
            first = at if key is None else start
            try:
                # A block is checked against its index instead.
                name, kind, _, _, end = _member(buffer, at, verify=index is not None)
            except _NeedsMoreError as short:
                needed = short.args[0] - first
                check_sample(needed, f"The sample at byte {offset + first} of {url}")
                buffer = _extended(buffer[first:], chunks, needed)
                offset, at, start, stop = offset + first, at - first, start - first, stop - first
                if len(buffer) >= needed:
                    continue
                if index is None and at == len(buffer):  # A block has no end marker.
                    break
                raise DataError(
                    f"{url} is truncated: the archive breaks off at byte {offset + len(buffer)}"
                    f"{f', after or in the sample {key!r}' if key else ''}."
                ) from None
            except ValueError as error:
                raise DataError(
                    f"{url} is corrupt or is no tar file: the member at byte {offset + at} {error}."
                ) from None
            if kind == _END_OF_ARCHIVE:
                _check_end(buffer[at:], chunks, url, offset + at)
                break
            if kind in _REGULAR and (parts := _key_and_field(name)):
                if parts[0] != key:
                    if key is not None and is_sample(key):
                        yield offset + start, buffer[start:stop]
                    key, fields, start = parts[0], {}, at
                if parts[1] in fields or parts[1] == "__key__":
                    raise DataError(f"{url} has {name!r} twice in a row, at byte {offset + at}.")
                fields[parts[1]] = None
                if (stop := end) - start > CHUNK:
                    check_sample(stop - start, f"The sample {key!r} of {url}")
            elif names and (kind in _REGULAR or kind in _LINKS):
                names.check_other(name, kind in _LINKS)
            at = end
        if key is not None and is_sample(key):
            yield offset + start, buffer[start:stop]
        if names:
            names.finish()

    def decode(self, record: bytes) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        at, length = 0, len(record)
        while at < length:
            name, kind, start, stop, at = _member(record, at, False)
            if kind in _REGULAR and (parts := _key_and_field(name)):
                sample["__key__"], field = parts
                sample[field] = record[start:stop]
        if self._columns is None:
            return sample
        kept = {name: sample[field] for field, name in self._wanted.items() if field in sample}
        return {"__key__": sample["__key__"]} | kept


class _Names:
    """Checks that grouping by names loses no member of a file, and merges or splits no sample."""

    def __init__(self, url: str, index: Index, wanted: dict[str, str], has_columns: bool) -> None:
        self._url, self._index, self._wanted, self._has_columns = url, index, wanted, has_columns
        self._samples: dict[str, dict[str, None]] = {}  # The fields of each key.
        index.types["__key__"] = ""

    def check_sample(self, key: str, fields: dict[str, None], is_wanted: bool) -> None:
        if not fields.keys() <= (types := self._index.types).keys():
            names = (self._wanted.get(field, field) for field in fields)
            types.update((n, "") for n in names if len(types) < 256 or n.lower() in self._wanted)
        if not is_wanted:
            self._leave_out(f"{key}.{next(iter(fields))}")
        elif (earlier := self._samples.get(key)) is None:
            if len(self._samples) < _MOST_NAMES:
                self._samples[key] = fields
        elif earlier.keys().isdisjoint(fields):
            raise DataError(
                f"{self._url} has members of {key!r} that are not next to each other, so they "
                "would make separate samples. Create the archive with `tar --sort=name`."
            )
        else:
            text = f"{self._url} has several samples with the key {key!r}, and all are read."
            self._index.notices.setdefault("repeated", text)

    def check_other(self, name: str, is_link: bool) -> None:
        parts, base = _key_and_field(name), name.rpartition("/")[2]
        if is_link and parts and (parts[1] in self._wanted or not self._wanted):
            raise DataError(
                f"{self._url} has links, such as {name!r}, which hold no data. Create the archive "
                "with GNU `tar --dereference --hard-dereference`."
            )
        if not ("." in base or base.startswith("_") or _is_metadata(name)):
            self._leave_out(name)

    def finish(self) -> None:
        """`a.left.jpg` and `a.right.jpg` are one sample. `cat.0.jpg` and `cat.1.jpg` may not be."""
        counts = Counter(itertools.chain.from_iterable(self._samples.values()))
        if self._has_columns or not any("." in field for field in counts):
            return
        can_compare = len(self._samples) > 1 or len(counts) > _MOST_FIELDS
        for key, fields in self._samples.items():
            # Fields are the same in many samples, and what is part of a name is not.
            is_unique = can_compare and all(counts[field] == 1 for field in fields)
            if all("." in f for f in fields) and (is_unique or all(map(_NUMBERED.match, fields))):
                raise DataError(
                    f"{self._url} has names with several dots, such as '{key}.{min(fields)}'. "
                    f"WebDataset splits at the first, so all that start with '{key}.' would be one "
                    "sample. If that is meant, list the fields in columns=. If not, create the "
                    "archive with only the extensions' dots in its names."
                )

    def _leave_out(self, name: str) -> None:
        self._index.notices.setdefault(
            "left out",
            f"{self._url} has members without an extension or outside columns=, such as {name!r}, "
            "and no sample includes them.",
        )


def _key_and_field(name: str) -> tuple[str, str] | None:
    """Split a name at the first dot after its folders. Hidden files, as macOS adds, have none."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base or (
        (name[0] == "_" or ".git/" in name or ".ipynb_" in name or name[base:dot] in _STEMS)
        and _is_metadata(name)
    ):
        return None
    return name[:dot], name[dot + 1 :].lower()


def _member(data: bytes, at: int, verify: bool) -> tuple[str, int, int, int, int]:
    """Return a member's name and type, where its body starts and stops, and where the next is."""
    name = pax_size = None
    while True:
        if (start := at + _UNIT) > len(data):
            raise _NeedsMoreError(start)
        if verify and _is_end(data[at:start]):
            return "", _END_OF_ARCHIVE, start, start, start
        short_name, digits, kind, has_folder = _unpack_header(data, at)
        try:
            size = int(digits.rstrip(b"\0"), 8)
        except ValueError:
            is_base_256 = digits[0] & 0x80  # GNU tar's form for large numbers.
            size = int.from_bytes(digits[1:]) if is_base_256 else -len(digits.strip(b"\0 "))
        if kind != _FILE or pax_size is not None or size < 0:
            size = _body_size(kind, size, pax_size)
        if (end := start + (size + _UNIT - 1 & -_UNIT)) > len(data):
            raise _NeedsMoreError(end)
        if kind not in _PREFIXES:
            break
        body, at = data[start : start + size], end
        if kind == _LONG_NAME:
            name = body.partition(b"\0")[0]
        elif kind in _PAX and _PAX_OF_INTEREST(body):
            name, pax_size = _pax(body, name, pax_size)
    if name is None:
        name = short_name.partition(b"\0")[0]
        if has_folder and data[at + 257 : at + 263] == b"ustar\0":
            name = data[at + 345 : at + 500].partition(b"\0")[0] + b"/" + name
    return name.decode("utf-8", "surrogateescape"), kind, start, start + size, end


def _body_size(kind: int, size: int, pax_size: int | None) -> int:
    if kind == _SPARSE or min(size, pax_size or 0) < 0:
        raise ValueError(_IS_SPARSE if kind == _SPARSE else "has no valid size")
    if kind in _WITHOUT_BODY:
        return 0
    return size if pax_size is None or kind in _PREFIXES else pax_size


def _is_end(header: bytes) -> bool:
    """Tell the end marker from a sound header, and raise for anything else."""
    field = header[148:156]
    try:
        # The checksum is the sum of the header's bytes, with spaces in place of its own field.
        expected = int(field.partition(b"\0")[0], 8) + sum(field) - 8 * _SPACE
    except ValueError:
        if header == bytes(_UNIT):
            return True
        raise ValueError("has no valid header") from None
    # Half of an Adler-32 is that sum plus 1, modulo 65521, and takes a tenth of the time.
    if (zlib.adler32(header) & 0xFFFF) != (expected + 1) % 65521:
        raise ValueError("has a header with a wrong checksum")
    return False


def _pax(body: bytes, name: bytes | None, size: int | None) -> tuple[bytes | None, int | None]:
    at = 0
    while at < len(body) and body[at]:
        if not (field := _PAX_FIELD.match(body, at)) or (at := at + int(field[1])) <= field.end():
            raise ValueError("has a broken pax header")
        value = body[field.end() : at - 1]
        if field[2] == b"path":
            name = value
        elif field[2] == b"size":
            size = int(value) if value.isdigit() else -1
        elif field[2].startswith(b"GNU.sparse."):
            raise ValueError(_IS_SPARSE)
    return name, size


def _extended(buffer: bytes, chunks: Iterator[bytes], needed: int) -> bytes:
    pieces, size = [buffer], len(buffer)
    while size < needed and (chunk := next(chunks, None)) is not None:
        pieces.append(chunk)
        size += len(chunk)
    return b"".join(pieces)


def _check_end(rest: bytes, chunks: Iterator[bytes], url: str, offset: int) -> None:
    """Other readers stop at a header of zeros, and silently lose whatever follows."""
    if any(chunk.count(0) < len(chunk) for part in ([rest], chunks) for chunk in part):
        raise DataError(
            f"{url} has an end marker at byte {offset}, but goes on after it. It is corrupt, or "
            "was joined with `cat` instead of `tar --concatenate`."
        )
