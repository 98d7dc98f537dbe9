"""WebDataset's tar files: neighbouring members whose names agree up to the first dot are a sample.

A record is those members with their headers. `tarfile` takes longer for one header than a whole
sample may take here, so they are parsed by hand. A member's name is never used as a path.
"""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._datasets.files import limits
from tk_data._datasets.files.format import Index
from tk_data._datasets.files.sequential import Sequential
from tk_data._storage.store import DataError

_UNIT = 512
# The name, the size, the type, and the first byte of the folder.
_unpack_header = struct.Struct("100s24x12s20xB188xB").unpack_from
_FILE, _SPACE, _END_OF_ARCHIVE = ord("0"), ord(" "), -1
_REGULAR, _LINKS, _WITHOUT_BODY = frozenset(b"0\x007"), frozenset(b"12"), frozenset(b"123456")
_LONG_NAME, _SPARSE, _PAX = ord("L"), ord("S"), frozenset(b"xX")
# Headers that describe the next member.
_PREFIXES = frozenset(b"LKxXg")
_METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset reserves these names.
_WITHOUT_EXTENSION = re.compile(r"(.*/)?(?!README|LICEN[CS]E|__)[^/.]+").fullmatch
_PAX_OF_INTEREST = re.compile(rb" path=|size=").search
_PAX_FIELD = re.compile(rb"(\d{1,10}) ([^=]+)=")
# This many keys are remembered, to notice a sample whose members lie apart.
_MOST_KEYS = 2**17


class _NeedsMoreError(Exception):
    """The data must reach at least to `args[0]`."""


class Tar(Sequential):
    def split(
        self, data: Iterable[bytes], url: str, index: Index | None
    ) -> Iterator[tuple[int, bytes]]:
        chunks, buffer = iter(data), b""
        offset = at = 0  # Of the buffer in the file, and of the next header in the buffer.
        key, fields, start, stop = None, {"__key__"}, 0, 0  # The sample so far.
        keys: set[str] = set()
        notes = index or Index()
        while True:
            first = at if key is None else start
            try:
                # A block is checked against its index instead.
                name, kind, _, _, end = _member(buffer, at, verify=index is not None)
            except _NeedsMoreError as short:
                if (needed := short.args[0] - first) > limits.SAMPLE_BYTES:
                    place = f"The sample at byte {offset + first} of {url}"
                    raise limits.sample_too_large(place) from None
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
                    if key is not None:
                        yield offset + start, buffer[start:stop]
                    key, fields, start = parts[0], {"__key__"}, at
                    if key in keys:
                        notes.warnings.setdefault("apart", _APART.format(url=url, key=key))
                    elif len(keys) < _MOST_KEYS:
                        keys.add(key)
                if parts[1] in fields:
                    raise DataError(f"{url} has {name!r} twice in a row, at byte {offset + at}.")
                fields.add(parts[1])
                if self._columns and len(notes.columns) < len(self._columns):
                    notes.columns.update(fields.intersection(self._columns))
                if (stop := end) - start > limits.SAMPLE_BYTES:
                    raise limits.sample_too_large(f"The sample {key!r} of {url}")
            elif kind in _LINKS:
                notes.warnings.setdefault("link", _LINK.format(url=url, name=name))
            elif kind in _REGULAR and _WITHOUT_EXTENSION(name):
                notes.warnings.setdefault("bare", _BARE.format(url=url, name=name))
            at = end
        if key is not None:
            yield offset + start, buffer[start:stop]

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
        return {k: v for k, v in sample.items() if k in self._columns or k == "__key__"}


_APART = (
    "{url} has members of {key!r} that are not next to each other, so they make separate samples. "
    "Create the archive with `tar --sort=name`."
)
_BARE = "{url} has members without an extension, such as {name!r}, and no sample includes them."
_LINK = (
    "{url} has links, such as {name!r}, and no sample includes them. Create the archive with "
    "`tar --dereference --hard-dereference`."
)


def _key_and_field(name: str) -> tuple[str, str] | None:
    """Split a name at the first dot after its folders. Hidden files, as macOS adds, have none."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot <= base or (name[0] == "_" and _METADATA.match(name)):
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
            size = _unusual_size(digits)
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


def _unusual_size(digits: bytes) -> int:
    if digits[0] & 0x80:  # GNU tar's form for large numbers.
        return int.from_bytes(digits[1:], "big")
    return -1 if digits.strip(b"\0 ") else 0


def _body_size(kind: int, size: int, pax_size: int | None) -> int:
    if size < 0:
        raise ValueError("has no valid size")
    if kind == _SPARSE:
        raise ValueError("is sparse; create the archive without --sparse")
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
            if not value.isdigit():
                raise ValueError("has no valid size")
            size = int(value)
        elif field[2].startswith(b"GNU.sparse."):
            raise ValueError("is sparse; create the archive without --sparse")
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
