"""WebDataset's tar files: neighbouring members whose names agree up to the first dot are a sample.

A record is those members with their headers. `tarfile` takes longer for one header than a whole
sample may take here, so they are parsed by hand. A member's name is never used as a path.
"""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._datasets.files import limits
from tk_data._datasets.files.format import Index
from tk_data._datasets.files.sequential import Sequential
from tk_data._storage.store import DataError

_UNIT = 512
_END = bytes(_UNIT)
_REGULAR, _LINKS, _WITHOUT_BODY = frozenset(b"0\x007"), frozenset(b"12"), frozenset(b"123456")
_LONG_NAME, _SPARSE, _PAX = ord("L"), ord("S"), frozenset(b"xX")
# Headers that describe the next member.
_PREFIXES = frozenset(b"LKxXg")
_METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset reserves these names.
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
                member = _member(buffer, at, verify=True)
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
            if member is None:
                _check_end(buffer[at:], chunks, url, offset + at)
                break
            name, kind, _, _, end = member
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
                if self._columns and parts[1] in self._columns:
                    notes.columns.add(parts[1])
                if (stop := end) - start > limits.SAMPLE_BYTES:
                    raise limits.sample_too_large(f"The sample {key!r} of {url}")
            elif kind in _LINKS:
                notes.warnings.setdefault("link", _LINK.format(url=url, name=name))
            at = end
        if key is not None:
            yield offset + start, buffer[start:stop]

    def decode(self, record: bytes) -> dict[str, Any]:
        sample: dict[str, Any] = {}
        at, columns = 0, self._columns
        while at < len(record) and (member := _member(record, at, verify=False)):
            name, kind, start, stop, at = member
            if kind in _REGULAR and (parts := _key_and_field(name)):
                sample["__key__"], field = parts
                if columns is None or field in columns:
                    sample[field] = record[start:stop]
        return sample


_APART = (
    "{url} has members of {key!r} that are not next to each other, so they make separate samples. "
    "Create the archive with `tar --sort=name`."
)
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


def _member(data: bytes, at: int, verify: bool) -> tuple[str, int, int, int, int] | None:
    """Return a member's name and type, where its body starts and stops, and where the next is."""
    name = pax_size = None
    while True:
        header = data[at : (start := at + _UNIT)]
        if verify:
            if len(header) < _UNIT:
                raise _NeedsMoreError(start)
            if header == _END:
                return None
            _verify(header)
        kind = header[156]
        if kind in _WITHOUT_BODY:
            size = 0
        else:
            size = _size(header) if pax_size is None or kind in _PREFIXES else pax_size
        at = start + (size + _UNIT - 1 & -_UNIT)
        if at > len(data):
            raise _NeedsMoreError(at)
        if kind not in _PREFIXES:
            break
        body = data[start : start + size]
        if kind == _LONG_NAME:
            name = body.partition(b"\0")[0]
        elif kind in _PAX and (b" path=" in body or b"size=" in body):
            name, pax_size = _pax(body, name, pax_size)
    if kind == _SPARSE:
        raise ValueError("is sparse; create the archive without --sparse")
    if name is None:
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode("utf-8", "surrogateescape"), kind, start, start + size, at


def _size(header: bytes) -> int:
    if header[124] & 0x80:  # GNU tar's form for large numbers.
        return int.from_bytes(header[125:136], "big")
    digits = header[124:136].strip(b"\0 ")
    if digits.strip(b"01234567"):
        raise ValueError("has no valid size")
    return int(digits or b"0", 8)


def _verify(header: bytes) -> None:
    field = header[148:156]
    try:
        # The checksum is the sum of the header's bytes, with spaces in place of its own field.
        expected = int(field.partition(b"\0")[0], 8) + sum(field) - 8 * ord(" ")
    except ValueError:
        raise ValueError("has no valid header") from None
    # Half of an Adler-32 is that sum plus 1, modulo 65521, and takes a tenth of the time.
    if (zlib.adler32(header) & 0xFFFF) != (expected + 1) % 65521:
        raise ValueError("has a header with a wrong checksum")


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
