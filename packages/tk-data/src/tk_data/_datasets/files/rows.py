"""Reads samples from open blocks, which come from the cache or from their files."""

import bisect
import contextlib
import functools
import operator
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from tk_data._base.arguments import place_of
from tk_data._datasets.files.catalog import Catalog, Decode, Place
from tk_data._datasets.files.records import Packer, Record, Records, cached_table
from tk_data._order.blocks import BUDGET, LEAST_BLOCK_BYTES, typical_size
from tk_data._order.hashing import Indices
from tk_data._storage import local, threads
from tk_data._storage.cache import BusyError, Writer
from tk_data._storage.store import DataError, File, changed

# A round ends at any of these: reads, the bytes of the blocks in use, and those in memory.
_ROUND_READS, _ROUND_BYTES, _ROUND_MEMORY = 2**14, BUDGET * 5 // 4, 2**31
_LARGE_BLOCK_BYTES = 2**24
# A block that differs from its index may have been damaged on its way, so it is fetched again.
_FETCHES = 3


class _Open(NamedTuple):
    records: Records
    decode: Decode
    was_lost: bool


class _Round:
    """One budget for all datasets of a process: a block is closed after a round without a read."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[Rows] = weakref.WeakSet()
        self.used = 0, 0, 0

    def use(self, reads: int = 0, size: int = 0, memory: int = 0) -> None:
        reads, size, memory = self.used = tuple(map(operator.add, self.used, (reads, size, memory)))
        if reads >= _ROUND_READS or size >= _ROUND_BYTES or memory >= _ROUND_MEMORY:
            self.used = 0, 0, 0
            for rows in list(self.members):
                rows.previous, rows.current = rows.current, {}


_round = _Round()


class Rows:
    """Threads open blocks while one reads. At worst, they repeat each other's work."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._cache, blocks = catalog, catalog.cache, catalog.blocks
        self._edges = np.concatenate([[0], blocks.counts.cumsum()])
        self._edges_view: Any = self._edges.data  # Indexing it gives Python's integers.
        self.length, self.types = int(self._edges[-1]), catalog.types
        self.current: dict[int, _Open] = {}
        self.previous: dict[int, _Open] = {}
        self.fetches, self._kind = threads.Fetches(), threads.LOCAL
        if any(file.is_remote for file in catalog.files):
            is_large = typical_size(blocks.sizes) > _LARGE_BLOCK_BYTES
            self._kind = threads.LARGE if is_large else threads.SMALL
        _round.members.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._catalog,)

    def get(self, index: int) -> dict[str, Any]:
        place = place_of(index, self.length)
        number = bisect.bisect_right(self._edges_view, place) - 1
        return self._samples([number], [place - self._edges_view[number]])[0]

    def get_many(self, indices: Indices) -> list[dict[str, Any]]:
        numbers = self._edges.searchsorted(indices, "right") - 1
        return self._samples(numbers.tolist(), (indices - self._edges[numbers]).tolist())

    def read_ahead(self, indices: Indices) -> None:
        for number in dict.fromkeys((self._edges.searchsorted(indices, "right") - 1).tolist()):
            if number not in self.current and number not in self.previous:
                self.fetches.request(number, functools.partial(self._ahead, number), self._kind)

    def _ahead(self, number: int) -> None:
        with contextlib.suppress(BusyError):  # Another process fetches it.
            self._hold(number, self._open(number))
        self.fetches.forget(number)

    def _samples(self, numbers: list[int], rows: list[int]) -> list[dict[str, Any]]:
        _round.use(reads=len(rows))
        records, decoders = [], []
        for number, row in zip(numbers, rows, strict=True):
            block = self.current.get(number) or self._bring(number)
            records.append(block.records.get(row) or self._recover(number, row, block))
            decoders.append(block.decode)
        # Apart from the system calls, which would push the decoder out of the processor's caches.
        return list(map(operator.call, decoders, records))

    def _bring(self, number: int, was_lost: bool = False, in_memory: bool = False) -> _Open:
        self.fetches.wait(number)
        block = None if was_lost else self.current.get(number) or self.previous.get(number)
        while block is None:
            try:
                block = self._open(number, was_lost, in_memory)
            except BusyError:
                time.sleep(0.005)
        return self._hold(number, block)

    def _recover(self, number: int, row: int, lost: _Open) -> Record:
        """Read a record whose entry was evicted or is corrupt, or whose file has changed."""
        place = self._catalog.locate(number)
        local.shared.pop(place.file, None)  # Its handle may be stale, as on NFS.
        self._cache.remove(place.name)
        # A block that is lost twice shows that the cache is too small for those in use.
        for in_memory in lost.was_lost, True:
            if record := self._bring(number, True, in_memory).records.get(row):
                return record
        raise self._changed(place)

    def _hold(self, number: int, block: _Open) -> _Open:
        if self.current.get(number) is not block:
            self.current[number], size = block, int(self._catalog.blocks.sizes[number])
            _round.use(size=max(size, LEAST_BLOCK_BYTES), memory=block.records.memory)
        return block

    def _open(self, number: int, was_lost: bool = False, in_memory: bool = False) -> _Open:
        place = self._catalog.locate(number)
        if not in_memory and (records := self._from_cache(place)):
            return _Open(records, place.decode, was_lost)
        for _ in range(_FETCHES):
            if in_memory:
                records = self._fetch(place, None)
            else:
                with Writer(self._cache, place.name) as entry:  # Another may just have written it.
                    records = self._from_cache(place) or self._fetch(place, entry)
            if records:
                return _Open(records, place.decode, was_lost)
        raise self._changed(place)

    def _from_cache(self, place: Place) -> Records | None:
        if (table := cached_table(self._cache, place.name, place.block.checksum)) is None:
            return None
        if place.block.is_plain and not place.file.is_remote:
            return _in_place(table, place.file)
        read = functools.partial(self._cache.read, place.name)
        return Records(table, read, f"{self._cache.folder}/{place.name}")

    def _fetch(self, place: Place, entry: Writer | None) -> Records | None:
        """Unpack a block into `entry` or memory. Return `None` if it is not what was indexed."""
        in_place = bool(entry and place.block.is_plain and not place.file.is_remote)
        # A writer that is not entered writes to memory.
        packer = Packer(entry or Writer(self._cache, place.name), in_place)
        if not place.format.unpack(place.file, place.block, packer):
            return None
        is_cached = packer.commit(place.block.checksum)
        if in_place:
            return _in_place(packer.table(), place.file)
        if is_cached:  # It may be gone already.
            return self._from_cache(place) or self._fetch(place, None)
        data = memoryview(packer.writer.memory)
        return Records(packer.table(), lambda size, at: bytes(data[at : at + size]), "", len(data))

    def _changed(self, place: Place) -> DataError:
        self._catalog.forget_index(place.file)
        return changed(place.file, "or become corrupt since it was indexed")


def _in_place(table: bytes, file: File) -> Records:
    if (descriptor := local.open_shared(file)).may_stay_open():
        return Records(table, descriptor.read_at, file.url)
    return Records(table, functools.partial(local.read_and_close, file.url), file.url)
