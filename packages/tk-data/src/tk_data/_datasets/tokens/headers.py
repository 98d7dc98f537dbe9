"""Where a file's tokens start, and their type: from the header of the tool that wrote it."""

import io
import math
import re
import struct
import tokenize
import zlib
from typing import Any, NamedTuple

import numpy as np

from tk_data._datasets.choosing import refuse_other_kinds
from tk_data._storage.reading import read
from tk_data._storage.store import DataError, File, changed

_HEAD_BYTES = 2**15
# llm.c starts a file with 256 int32s: a magic number, a version and the count of tokens.
_LLMC_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
# Megatron's .idx: the magic, a version, the type's code, and the counts of sequences and documents.
_MEGATRON_MAGIC, _MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9xQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# lit-gpt's packed files: the magic, a version, Megatron's type code, and the count of tokens.
_LITGPT_MAGIC, _LITGPT_HEADER = b"LITPKDS", struct.Struct("<7xQBQ")
# A glob such as `data/*` also matches what lies beside the tokens, and any bytes pass for ids.
is_other_file = re.compile(
    r"\.(pkl|pickle|pth?|safetensors|parquet|arrow|h5|hdf5|model|tar|bz2|xz|lz4|idx)$", re.I
).search
_TEXT = re.compile(r"[^\0-\x08\x0e-\x1f\ufffd]{16,}")
# A larger file's checksum covers only pieces, so that a run on terabytes starts at once.
_WHOLE_UP_TO, _PIECES, _PIECE_BYTES = 2**25, 32, 2**15


class Header(NamedTuple):
    start: int  # In bytes.
    tokens: int
    dtype: str
    checksum: int


def read_header(file: File, index: File | None, dtype: str | None) -> Header:
    """Describe and check a file. `index` is the .idx beside it, and `dtype` is the user's."""
    head = read(file, 0, min(file.size, _HEAD_BYTES))
    refuse_other_kinds(file, head)
    stated = _numpy(file, head) or _llmc(file, head) or _litgpt(file, head)
    stated = stated or (index and _megatron(index))
    start, tokens, found = stated or _bare(file, head, dtype)
    item = np.dtype(found)
    if dtype and np.dtype(dtype).name != item.name:
        raise ValueError(
            f"dtype={np.dtype(dtype).name!r} was given, but the header of {file.url} says "
            f"{item.name}. Leave dtype out."
        )
    if (size := start + tokens * item.itemsize) != file.size:
        raise DataError(
            f"{file.url} ends at byte {file.size:,}, but its header gives {tokens:,} tokens of "
            f"{item.name}, which end at byte {size:,}. It is truncated or corrupt; copy it again."
        )
    pieces = _pieces(file, start)
    if not stated:
        _check_width(file, pieces[0], item)
    return Header(start, tokens, item.str, _checksum(file, start, item.str, pieces))


def check_same(file: File, current: File | None, header: Header) -> File:
    """Return `current` if the file was only linked, or touched to escape a scratch disk's purge."""
    if current is None or current.size != file.size:
        raise changed(file)
    pieces = _pieces(current, header.start)
    if _checksum(current, header.start, header.dtype, pieces) != header.checksum:
        raise changed(file)
    was_written = current.version.partition(" ")[0] != file.version.partition(" ")[0]
    if was_written and file.size - header.start > _WHOLE_UP_TO:
        raise DataError(
            f"{file.url} has changed its time since this run first read it, and is too large to "
            "have been checked in full. If it was edited, put the old file back. Then, or if it "
            "was only touched, run the same command again."
        )
    return current


def _pieces(file: File, start: int) -> list[bytes]:
    """Return the pieces of a file that its checksum covers."""
    if (size := file.size - start) <= _WHOLE_UP_TO:
        return [read(file, start, file.size)]
    starts = (start + n * (size - _PIECE_BYTES) // (_PIECES - 1) for n in range(_PIECES))
    return [read(file, first, first + _PIECE_BYTES) for first in starts]


def _checksum(file: File, start: int, dtype: str, pieces: list[bytes]) -> int:
    return zlib.crc32(b"".join(pieces), zlib.crc32(f"{file.size - start} {dtype}".encode()))


def _numpy(file: File, head: bytes) -> tuple[int, int, str] | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    stream = io.BytesIO(head)
    npy: Any = np.lib.format
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        parse = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, _, dtype = parse(stream)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"The .npy header of {file.url} is corrupt: {error}") from error
    if dtype.kind not in "iu" or math.prod(shape) not in shape:
        raise DataError(
            f"{file.url} holds an array of {dtype} with shape {shape}, but Tokens reads integers "
            "in one dimension. For one sample in each row, give the Loader "
            'numpy.load(path, mmap_mode="r").'
        )
    return stream.tell(), math.prod(shape), dtype.str


def _llmc(file: File, head: bytes) -> tuple[int, int, str] | None:
    magic, version, tokens = struct.unpack_from("<3I", head + bytes(12))
    if dtype := _LLMC_TYPES.get((magic, version)):
        return _LLMC_BYTES, tokens, dtype
    if 20240000 < magic < 20300000 and head[32:_LLMC_BYTES] == bytes(_LLMC_BYTES - 32):
        raise DataError(
            f"{file.url} has a header of llm.c with magic number {magic} and version {version}, "
            f"but its token files have one of {list(_LLMC_TYPES)}."
        )
    return None


def _litgpt(file: File, head: bytes) -> tuple[int, int, str] | None:
    if not head.startswith(_LITGPT_MAGIC):
        return None
    version, code, tokens = _LITGPT_HEADER.unpack_from(head + bytes(24))
    return _LITGPT_HEADER.size, tokens, _coded_type(file, version, code)


def _coded_type(file: File, version: int, code: int) -> str:
    if version != 1 or code not in _MEGATRON_TYPES:
        raise DataError(
            f"{file.url} has version {version} and type code {code}, but Tokens reads version 1, "
            "with integer tokens."
        )
    return _MEGATRON_TYPES[code]


def _megatron(index: File) -> tuple[int, int, str] | None:
    head = read(index, 0, min(index.size, _MEGATRON_HEADER.size))
    if not head.startswith(_MEGATRON_MAGIC[: len(head)]):
        return None  # Another tool's index.
    version, code, sequences, documents = _MEGATRON_HEADER.unpack_from(head + bytes(34))
    # Then come an int32 length for each sequence, an int64 offset for each, and the documents.
    offsets = _MEGATRON_HEADER.size + 4 * sequences
    if index.size < offsets + 8 * (sequences + documents):
        raise DataError(f"{index.url} ends early, at byte {index.size:,}; copy it again.")
    dtype = _coded_type(index, version, code)
    if not sequences:
        return 0, 0, dtype
    end = offsets + 8 * sequences
    last_length, last_offset = _integer(index, offsets - 4, offsets), _integer(index, end - 8, end)
    return 0, last_offset // np.dtype(dtype).itemsize + last_length, dtype


def _bare(file: File, head: bytes, dtype: str | None) -> tuple[int, int, str]:
    if other := is_other_file(file.url):
        raise DataError(f"{file.url} is a {other[0]} file, and no flat array of token ids.")
    # Such a chunk starts with a count of items and their offsets, of which the last is its size.
    count, first = struct.unpack_from("<2I", head + bytes(8))
    if count and (end := 4 * count + 8) <= first < file.size == _integer(file, end - 4, end):
        raise DataError(f"{file.url} is a chunk of LitData or MDS; write its ids with numpy.save.")
    # With one byte a token, text is what a model of bytes trains on.
    is_text = _TEXT.fullmatch(head.decode(errors="replace").removesuffix("\ufffd"))
    if is_text and not (dtype and np.dtype(dtype).itemsize == 1):
        raise DataError(
            f"{file.url} is text, and no flat array of token ids. Leave it out, or tokenize it and "
            "write the ids with numpy.save."
        )
    if dtype is None:
        raise ValueError(
            f"{file.url} has no header and no Megatron .idx beside it, so pass the type of its "
            'tokens, such as dtype="uint16" for the files of nanoGPT.'
        )
    tokens, rest = divmod(file.size, np.dtype(dtype).itemsize)
    if rest:
        raise DataError(
            f"{file.url} ends inside a token, at byte {file.size:,}. It is truncated, or its "
            f"tokens are not {np.dtype(dtype).name}."
        )
    return 0, tokens, dtype


def _integer(file: File, start: int, stop: int) -> int:
    return int.from_bytes(read(file, start, stop), "little")


def _check_width(file: File, data: bytes, dtype: np.dtype[Any]) -> None:
    """Nothing in a bare file states its type, but the wrong one leaves a pattern."""
    width, order = dtype.itemsize, dtype.str[0]
    if len(data := data[: len(data) - len(data) % (2 * width)]) < 64 * width:
        return

    def halves(size: int) -> Any:
        """Return the low and the high halves of integers of twice that size."""
        return np.frombuffer(data, f"{order}u{size}").reshape(-1, 2).T[:: -1 if order == ">" else 1]

    low, high = halves(width)
    # Ids beyond the type's range also fill that range. A small action after each state does not.
    is_wrong = high.max() < 16 and (np.mean(high > 0) < 0.1 or low.max() > 0.8 * 256**width)
    ids, fault = low, "every second token is almost 0, so its tokens are wider"
    if width >= 4 and not is_wrong:
        low, ids = halves(width // 2)
        is_wrong = np.mean(ids > 0) > 0.5 and ids.max() > low.max() // 2
        fault = "most tokens are huge, so its tokens are narrower or in the other byte order"
    if is_wrong and len(np.unique(ids[: 2**16])) > 16:
        raise ValueError(
            f"{file.url} does not hold {dtype.name}: read in that way, {fault}. Pass the dtype "
            "that it was written with. If these really are its ids, write them with numpy.save."
        )
