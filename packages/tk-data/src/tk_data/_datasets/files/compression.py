"""Inflates gzip and Zstandard files of any number of members, a bounded piece at a time."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tk_data._base.extras import require
from tk_data._datasets.files import limits
from tk_data._storage.reading import chunks
from tk_data._storage.store import CHUNK, DataError, File

FIX = "Decompress it, or split it into smaller files."
# Once a file has inflated this far, its ratio tells whether it is worth measuring before going on.
_PROBE_BYTES = 2**24
_SUSPECT_RATIO = 100


class Codec(NamedTuple):
    start: Callable[[], Any]  # Returns the decompressor for one member.
    error: type[Exception]
    step: int  # At the format's highest ratio, this many bytes inflate to about 64 MiB.


def codec_of(file: File, head: bytes) -> Codec | None:
    """Go by the first bytes, since downloads get decompressed and keep their names."""
    if head.startswith(b"\x1f\x8b"):
        return Codec(lambda: zlib.decompressobj(31), zlib.error, 2**16)
    # The second is a skippable frame, with which pzstd starts.
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        zstandard = require("zstandard", "zstd", f"Reading {file.url}")
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # As with `--long=31`.
        return Codec(decompressor.decompressobj, zstandard.ZstdError, 2**11)
    return None


def inflated(file: File, codec: Codec, raw: Iterable[bytes], measure: bool) -> Iterator[bytes]:
    """Yield the file's contents. With `measure`, find out early if they are past the limit."""
    total, pieces, size = 0, [], 0
    for piece, consumed in _pieces(file, codec, raw):
        total += len(piece)
        if total > limits.BLOCK_BYTES:
            raise limits.block_too_large(file.url, FIX)
        if measure and total > _PROBE_BYTES:
            ratio = total / consumed
            if ratio > _SUSPECT_RATIO or ratio * file.size > limits.BLOCK_BYTES:
                measure = False  # Inflating alone is much faster than parsing.
                again = codec_of(file, next(chunks(file, 0, 4))) or codec
                for _ in inflated(file, again, chunks(file, 0, file.size), measure=False):
                    pass
        pieces.append(piece)
        if (size := size + len(piece)) >= CHUNK:
            yield b"".join(pieces)
            pieces, size = [], 0
    yield b"".join(pieces)


def _pieces(file: File, codec: Codec, raw: Iterable[bytes]) -> Iterator[tuple[bytes, int]]:
    member, consumed = None, 0
    for chunk in raw:
        for start in range(0, len(chunk), codec.step):
            data = chunk[start : start + codec.step]
            consumed += len(data)
            # gzip allows zeros after a member, which tar pads its output with.
            while data := data if member else data.lstrip(b"\0"):
                member = member or codec.start()
                try:
                    piece = member.decompress(data)
                except codec.error as error:
                    raise DataError(
                        f"{file.url} is corrupt at or before byte {consumed}: {error}."
                    ) from error
                yield piece, consumed
                data, member = (member.unused_data, None) if member.eof else (b"", member)
    if member:
        raise DataError(
            f"{file.url} is truncated: its compressed data breaks off at byte {consumed}."
        )
