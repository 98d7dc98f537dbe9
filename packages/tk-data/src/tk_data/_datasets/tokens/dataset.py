"""The public dataset over token files."""

import bisect
import contextlib
import functools
import itertools
import json
import os
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from tk_data._base.arguments import integer, place_of
from tk_data._common.s3_credentials import Handover
from tk_data._datasets import choosing
from tk_data._datasets.tokens.headers import Header, check_same, is_other_file, read_header
from tk_data._order.hashing import Indices
from tk_data._reading.stored import FileDataset
from tk_data._storage.cache import entry_name, open_caches
from tk_data._storage.local import Descriptor, version_of
from tk_data._storage.paths import Listing, Paths, expand, look_up
from tk_data._storage.reading import read
from tk_data._storage.sharing import Tick, index_once
from tk_data._storage.store import File
from tk_data._storage.threads import SMALL, Fetches

# Part of each cached header's name. Raise it when `Header` or its checks change.
_CACHE_VERSION = 4
_METADATA = (".json", ".dsc")
# These stores refuse to read any other version of a file than the one that was listed.
_CHECKED_STORES = ("s3://", "hf://")


class Tokens(FileDataset):
    """A map-style dataset over flat files of token ids, for language models.

    A file's sample `i` is the `length + 1` tokens from `i * length` on, as an int64 tensor, so
    `batch[:, :-1]` are the inputs and `batch[:, 1:]` the targets. No sample crosses a file's end.

    Args:
        paths: A file, a folder, a glob or a brace range, in sorted order, or a list of these, in
            its own order. Each is local, `s3://` or another URL that fsspec opens.
        length: The tokens that the model sees at once.
        dtype: The type of the tokens in a bare file, such as `"uint16"` for nanoGPT's. It is not
            needed for a `.npy`, a file of llm.c or lit-gpt, or one with Megatron's `.idx`.

    Raises:
        FileNotFoundError: If one of `paths` matches nothing.
        ValueError: If a file is truncated, or its type is unknown or is not `dtype`.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.arange(8, dtype="uint16").tofile(f"{folder}/train.bin")
        ...     list(Tokens(f"{folder}/train.bin", 3, dtype="uint16"))
        [tensor([0, 1, 2, 3]), tensor([3, 4, 5, 6])]
    """

    def __init__(self, paths: Paths, length: int, *, dtype: DTypeLike | torch.dtype | None = None):
        self._length, given = integer("length", length, 1), _type_name(dtype)
        files, _ = expand(paths, _choose)
        self._files = files = [file for file in files if not file.url.endswith(".idx")] or files
        self._headers = headers = _headers(files, given)
        self._urls = tuple(file.url for file in files)
        self._checksums = "".join(f"{header.checksum:08x}" for header in headers)
        self._arguments = f"length={self._length}"
        self._types = [np.dtype(header.dtype) for header in headers]
        counts = (max(0, header.tokens - 1) // self._length for header in headers)
        self._edges = [0, *itertools.accumulate(counts)]
        if not self._edges[-1]:
            tokens, url = max(zip((header.tokens for header in headers), self._urls, strict=True))
            raise ValueError(
                f"A sample takes length + 1 = {self._length + 1} tokens, but the longest file, "
                f"{url}, has {tokens}."
            )
        choosing.report_empty(files)
        pairs = zip(self._urls, headers, strict=True)
        choosing.report_copies((url, (h.tokens, h.checksum)) for url, h in pairs if h.tokens)
        self._descriptors: dict[int, Descriptor] = {}  # By the file's number.
        self._fetches, self._fetched = Fetches(), dict[int, bytes]()  # By the sample's index.
        self._credentials = Handover()  # For spawned workers.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptors": {}, "_fetches": Fetches(), "_fetched": {}}

    def __len__(self) -> int:
        return self._edges[-1]

    def __getitem__(self, index: int) -> torch.Tensor:
        number, start, size = self._locate(index := place_of(index, self._edges[-1]))
        if (file := self._files[number]).is_remote:
            self._fetches.wait(index)
            data = self._fetched.pop(index, None) or read(file, start, start + size)
        else:
            data = self._read_local(number, start, size)
        return torch.from_numpy(np.frombuffer(data, self._types[number]).astype(np.int64))

    def _locate(self, index: int) -> tuple[int, int, int]:
        """Return the number of a sample's file, its first byte there, and its size."""
        number = bisect.bisect_right(self._edges, index) - 1
        width, first = self._types[number].itemsize, (index - self._edges[number]) * self._length
        return number, self._headers[number].start + first * width, (self._length + 1) * width

    def _read_local(self, number: int, start: int, size: int) -> bytes:
        file = self._files[number]
        descriptor = self._descriptors.get(number) or Descriptor(file.url)
        if number not in self._descriptors and descriptor.may_stay_open():
            self._descriptors[number] = descriptor
        data = descriptor.read_at(size, start)
        # After the read, since a write changes a file's time before its bytes.
        if len(data) == size and version_of(os.fstat(descriptor.fileno())) == file.version:
            return data
        self._descriptors.pop(number, None)
        self._files[number] = check_same(file, look_up([file.url])[file.url], self._headers[number])
        return self._read_local(number, start, size)

    def _needs_seeds(self) -> bool:
        return type(self).__getitem__ is not Tokens.__getitem__

    def _read_ahead(self, indices: Indices) -> None:
        if self._needs_seeds():  # A subclass may read other samples.
            return
        for index in indices.tolist():
            number, start, size = self._locate(index)
            if self._files[number].is_remote:
                self._fetches.request(index, functools.partial(self._fetch, index), SMALL)
            elif descriptor := self._descriptors.get(number):
                descriptor.will_need(start, size)

    def _fetch(self, index: int) -> None:
        number, start, size = self._locate(index)
        self._fetched[index] = read(self._files[number], start, start + size)

    def _stop_reading_ahead(self) -> None:
        self._fetches.stop()
        self._fetched.clear()

    def _check_unchanged(self) -> None:
        """Look at the files whose reads would not have shown a change."""
        urls = {f.url for f in self._files if f.is_remote and not f.url.startswith(_CHECKED_STORES)}
        found = look_up(urls)
        for number, file in enumerate(self._files):
            if (current := found.get(file.url, file)) != file:
                self._files[number] = check_same(file, current, self._headers[number])


def _type_name(dtype: DTypeLike | torch.dtype | None) -> str | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
    with contextlib.suppress(TypeError):
        if (parsed := np.dtype(name)).kind in "iu":
            return parsed.str
    raise TypeError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.')


def _choose(listing: Listing) -> list[File]:
    files, unread = choosing.candidates(listing)
    files = [file for file in files if not file.url.endswith(_METADATA)] or files
    if not listing.is_folder:
        return files
    if not (chosen := [file for file in files if file.url.lower().endswith((".bin", ".npy"))]):
        count = len(listing.files)
        raise FileNotFoundError(f"None of the {count} files in {listing.name} is a .bin or a .npy.")
    choosing.refuse_splits(listing.name, chosen)
    unread += [file for file in sorted({*files} - {*chosen}) if not is_other_file(file.url)]
    choosing.report_unread(listing, unread)
    return chosen


def _headers(files: list[File], dtype: str | None) -> list[Header]:
    indexes = _megatron_indexes(files)

    def describe(file: File, tick: Tick) -> bytes:
        tick(0)
        return json.dumps(read_header(file, indexes.get(file), dtype)).encode()

    names = [entry_name("tokens", _CACHE_VERSION, file, indexes.get(file), dtype) for file in files]
    found = index_once(files, names, open_caches(None)[0], describe)
    return [Header(*json.loads(text)) for text in found]


def _megatron_indexes(files: list[File]) -> dict[File, File | None]:
    indexes: dict[File, File | None] = {}
    binaries = sorted(file for file in files if file.url.endswith(".bin"))
    for _, group in itertools.groupby(binaries, lambda file: file.url.rpartition("/")[0]):
        urls = {file: file.url.removesuffix(".bin") + ".idx" for file in group}
        # That is what a bucket that may not be listed says of a missing key.
        with contextlib.suppress(PermissionError):
            found = look_up(urls.values())
            indexes |= {file: found[url] for file, url in urls.items()}
    return indexes
