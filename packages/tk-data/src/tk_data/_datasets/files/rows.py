"""Reads samples from open blocks, which come from the cache or from their files."""

import bisect
import contextlib
import functools
import operator
import os
import time
import weakref
from typing import Any, NamedTuple

import numpy as np

from tk_data._base.arguments import place_of
from tk_data._base.messages import Once
from tk_data._datasets.files.catalog import Catalog, Decode, Place
from tk_data._datasets.files.records import Packer, Record, Records, cached_table
from tk_data._order.blocks import BUDGET, LEAST_BLOCK_BYTES, typical_size
from tk_data._order.hashing import Indices
from tk_data._storage import threads
from tk_data._storage.cache import BusyError, Writer
from tk_data._storage.descriptors import forget_shared, open_shared, read_and_close
from tk_data._storage.store import DataError, File

# A round ends at any of these: reads, the bytes of the blocks in use, and those in memory.
_ROUND_READS, _ROUND_BYTES, _ROUND_MEMORY = 2**14, BUDGET * 5 // 4, 2**31
_LARGE_BLOCK_BYTES = 2**24
# A block that differs from its index may have been damaged on its way, so it is fetched again.
_FETCHES = 3
# Fetching this many samples for each one that is read means that blocks are not being used up.
_WASTE = 20
# Where to get a block. Each is tried if a record from the one before fails its checksum.
_CACHED, _FETCHED, _IN_MEMORY = range(3)


class _Open(NamedTuple):
    records: Records
    decode: Decode
    size: int
    was_lost: bool = False


class _Round:
    """One budget for all datasets of a process: a block is closed after a round without a read."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[Rows] = weakref.WeakSet()
        self.reads = self.size = self.memory = 0

    def add(self, block: _Open) -> None:
        self.size += max(block.size, LEAST_BLOCK_BYTES)
        self.memory += block.records.memory
        if self.size >= _ROUND_BYTES or self.memory >= _ROUND_MEMORY:
            self.end()

    def end(self) -> None:
        self.reads = self.size = self.memory = 0
        for rows in list(self.members):
            rows.previous, rows.current = rows.current, {}


_round = _Round()


class Rows:
    """Threads open blocks while one reads. At worst, they repeat each other's work."""

    def __init__(self, catalog: Catalog, samples_in_use: int) -> None:
        self._catalog, self._cache, self._in_use = catalog, catalog.caches.blocks, samples_in_use
        self._edges = np.concatenate([[0], np.cumsum(catalog.counts)])
        self._edges_view: Any = self._edges.data  # Indexing it gives Python's integers.
        self.length, self.types = int(self._edges[-1]), catalog.types
        self.current: dict[int, _Open] = {}
        self.previous: dict[int, _Open] = {}
        self.fetches, self._waste = threads.Fetches(), Once()
        self._reads, self._fetched = 0, -4 * samples_in_use  # Less what a start needs.
        self._kind = threads.LOCAL
        if any(file.is_remote for file in catalog.files):
            is_large = typical_size(catalog.sizes) > _LARGE_BLOCK_BYTES
            self._kind = threads.LARGE if is_large else threads.SMALL
        _round.members.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._catalog, self._in_use)

    def get(self, index: int) -> dict[str, Any]:
        place = place_of(index, self.length)
        number = bisect.bisect_right(self._edges_view, place) - 1
        return self._samples([number], [place - self._edges_view[number]])[0]

    def get_many(self, indices: Indices) -> list[dict[str, Any]]:
        numbers = np.searchsorted(self._edges, indices, "right") - 1
        return self._samples(numbers.tolist(), (indices - self._edges[numbers]).tolist())

    def read_ahead(self, indices: Indices, soon: bool) -> None:
        for number in dict.fromkeys((self._edges.searchsorted(indices, "right") - 1).tolist()):
            if number not in self.current and number not in self.previous:
                task = functools.partial(self._open_ahead, number)
                self.fetches.request(number, task, self._kind, soon)

    def _samples(self, numbers: list[int], rows: list[int]) -> list[dict[str, Any]]:
        self._reads += len(rows)
        _round.reads += len(rows)
        if _round.reads >= _ROUND_READS:
            _round.end()
        records, decoders = [], []
        for number, row in zip(numbers, rows, strict=True):
            block = self.current.get(number) or self._bring(number)
            records.append(block.records.get(row) or self._recover(number, row, block))
            decoders.append(block.decode)
        # Apart from the system calls, which would push the decoder out of the processor's caches.
        return list(map(operator.call, decoders, records))

    def _bring(self, number: int) -> _Open:
        self.fetches.wait(number)
        if block := self.current.get(number):
            return block
        return self._hold(number, self.previous.get(number) or self._open_or_wait(number, _CACHED))

    def _recover(self, number: int, row: int, lost: _Open) -> Record:
        forget_shared(self._catalog.locate(number).file)  # Its handle may be stale, as on NFS.
        # A block that is lost twice shows that the cache is too small for those in use.
        for way in [_IN_MEMORY] if lost.was_lost else [_CACHED, _FETCHED, _IN_MEMORY]:
            block = self._hold(number, self._open_or_wait(number, way)._replace(was_lost=True))
            if record := block.records.get(row):
                return record
        raise self._changed(number)

    def _hold(self, number: int, block: _Open) -> _Open:
        self.current[number] = block
        _round.add(block)
        return block

    def _open_ahead(self, number: int) -> None:
        with contextlib.suppress(BusyError):  # Another process fetches it.
            self._hold(number, self._open(number, _CACHED))
        self.fetches.forget(number)

    def _open_or_wait(self, number: int, way: int) -> _Open:
        pause = 0.001
        while True:
            try:
                return self._open(number, way)
            except BusyError:
                time.sleep(pause := min(1.2 * pause, 0.1))

    def _open(self, number: int, way: int) -> _Open:
        place = self._catalog.locate(number)
        records = self._from_cache(place) if way == _CACHED else None
        for attempt in range(_FETCHES):
            if records is None and way == _IN_MEMORY:
                records = self._fetch(place, None, attempt > 0)
            elif records is None:
                with Writer(self._cache, place.name) as writer:
                    records = self._from_cache(place) if way == _CACHED else None  # Just come?
                    records = records or self._fetch(place, writer, attempt > 0)
            if records:
                return _Open(records, place.decode, place.block.inflated)
        raise self._changed(number)

    def _from_cache(self, place: Place) -> Records | None:
        if (table := cached_table(self._cache, place.name, place.block.checksum)) is None:
            return None
        if place.block.is_plain and not place.file.is_remote:
            return _in_place(table, place.file)
        read = functools.partial(self._cache.read, place.name)
        return Records(table, read, self._cache.path(place.name))

    def _fetch(self, place: Place, entry: Writer | None, afresh: bool) -> Records | None:
        """Unpack a block into `entry` or memory. Return `None` if it is not what was indexed."""
        in_place = bool(entry and place.block.is_plain and not place.file.is_remote)
        writer = entry or Writer(self._cache, place.name)  # Not entered, so it writes to memory.
        self._fetched += place.block.samples
        if self._fetched > _WASTE * self._reads:
            self._waste.log(
                f"Files is reading whole blocks of {place.file.url} and the others for a few "
                "samples each, which is slow. Its shuffle keeps reads together only if the Loader "
                "gets it directly or in a Mix, without Subset, ConcatDataset, weights or batches. "
                "If it does, the cache is too small: raise TK_DATA_CACHE_GB."
            )
        packer = Packer(writer, in_place)
        if not place.format.unpack(place.file, place.block, packer, afresh):
            return None
        is_cached = packer.commit(place.block.checksum)
        if in_place:
            return _in_place(packer.table(), place.file)
        if is_cached:  # It may be gone already.
            return self._from_cache(place) or self._fetch(place, None, afresh)
        data = memoryview(writer.memory)
        return Records(packer.table(), lambda size, at: bytes(data[at : at + size]), "", len(data))

    def _changed(self, number: int) -> DataError:
        place = self._catalog.locate(number)
        self._catalog.forget_index(place.file)
        return DataError(
            f"{place.file.url} has changed or become corrupt since it was indexed, in "
            f"{place.format.describe(place.block)}. Put the old file back and run the same command "
            "again."
        )


def _in_place(table: bytes, file: File) -> Records:
    if not (descriptor := open_shared(file)).may_stay_open():
        return Records(table, functools.partial(read_and_close, file.url), file.url)
    records = Records(table, functools.partial(os.pread, descriptor.fileno()), file.url)
    records.descriptor = descriptor
    return records
