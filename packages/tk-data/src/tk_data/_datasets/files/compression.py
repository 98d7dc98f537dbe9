"""A file's contents, inflated if its first bytes are those of gzip or Zstandard."""

import gzip
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from tk_data._common.extras import require
from tk_data._datasets.choosing import refuse_other_kinds
from tk_data._datasets.files.format import check_block
from tk_data._storage.reading import Stream
from tk_data._storage.store import CHUNK, DataError, File

FIX = "Decompress it, or split it into smaller files."
_END = b"the end " * 64


def contents(file: File, raw: Iterable[bytes]) -> tuple[Iterable[bytes], bool]:
    """Return a file's inflated bytes, and whether they are its own."""
    head, raw = peek(raw)
    # Not by the name, since downloads get decompressed and keep theirs.
    if head.startswith(b"\x1f\x8b"):
        reader: Any = gzip.GzipFile(fileobj=(source := Stream(raw)), mode="rb")
        pieces, errors = iter(lambda: reader.read(CHUNK), b""), [gzip.BadGzipFile, zlib.error]
    # The second is a skippable frame, with which pzstd starts.
    elif head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":
        zstandard = require("zstandard", "zstd", f"Reading {file.url}")
        source = Stream(itertools.chain(raw, [zstandard.compress(_END)]))
        decompressor = zstandard.ZstdDecompressor(max_window_size=2**31)  # As with `--long=31`.
        reader = decompressor.stream_reader(source, read_across_frames=True, closefd=False)
        pieces, errors = _up_to_end(reader), [zstandard.ZstdError]
    else:
        refuse_other_kinds(file, head)
        return raw, True

    def checked() -> Iterator[bytes]:
        total = 0
        try:
            for piece in pieces:
                check_block(total := total + len(piece), 0, file.url, FIX)
                yield piece
        except (EOFError, *errors) as error:
            place = min(source.position, file.size)
            fault = f"{file.url} is corrupt at or before byte {place}, or truncated: {error}."
            raise DataError(fault) from error

    return checked(), False


def peek(pieces: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return at least the first 512 bytes, if there are so many, and all the pieces again."""
    head, rest = b"", iter(pieces)
    while len(head) < 512 and (piece := next(rest, None)) is not None:
        head += piece
    return head, itertools.chain([head], rest)


def _up_to_end(reader: Any) -> Iterator[bytes]:
    """zstandard takes a truncated frame for the file's end, so a frame of ours must follow."""
    held = b""
    while piece := reader.read(CHUNK):
        held += piece
        yield held[: -len(_END)]
        held = held[-len(_END) :]
    if held != _END:
        raise EOFError("it ends inside a frame")
