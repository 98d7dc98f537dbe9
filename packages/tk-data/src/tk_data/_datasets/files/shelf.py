"""The blocks that a process has open, and how it gets more: from the cache, or from their files."""

import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tk_data._base.messages import Once
from tk_data._datasets.files.catalog import Catalog
from tk_data._datasets.files.records import Memory, Packer, Records, read_table
from tk_data._storage.cache import BusyError, Writer
from tk_data._storage.descriptors import OpenFile
from tk_data._storage.store import DataError

# A block is closed once it has not been used for a whole turn. A turn ends at any of these.
_TURN_READS, _TURN_BLOCKS, _TURN_MEMORY = 2**14, 1024, 2**31
# A block that differs from its index may have been damaged on its way, so it is fetched again.
_FETCHES = 3
# Fetching this many samples for each one that is read means that blocks are not being used up.
_WASTE = 20
# How to open a block. Each is tried if a record from the one before fails its checksum.
_CACHED, _FETCHED, _IN_MEMORY = range(3)


class _Opened(NamedTuple):
    records: Records
    decode: Callable[[bytes], dict[str, Any]]


class Shelf:
    """Other threads may call `open` while one reads; at worst they repeat each other's work."""

    def __init__(self, catalog: Catalog, working_set: int) -> None:
        self._catalog, self._cache = catalog, catalog.caches.blocks
        self._current: dict[int, _Opened] = {}
        self._previous: dict[int, _Opened] = {}
        self._reads = self._turn_end = self._memory = 0
        self._fetched = -4 * working_set  # In samples, less those that a start needs.
        self._waste = Once()
        self.packers: dict[int, Packer] = {}  # Of the blocks that are being fetched.

    def __contains__(self, number: int) -> bool:
        return number in self._current or number in self._previous

    def samples(
        self, numbers: list[int], rows: list[int], wait: Callable[[int], None]
    ) -> list[dict[str, Any]]:
        """Return a row of each block. `wait` returns once no other thread is opening a block."""
        self._reads += len(rows)
        if self._reads >= self._turn_end:
            self._end_turn()
        records, decoders = [], []
        for number, row in zip(numbers, rows, strict=True):
            block, decode = self._current.get(number) or self._bring(number, wait)
            records.append(block.get(row) or self._recover(number, row))
            decoders.append(decode)
        # Apart from the system calls, which would push the decoder out of the processor's caches.
        return list(map(operator.call, decoders, records))

    def _end_turn(self) -> None:
        self._previous, self._current = self._current, {}
        self._turn_end, self._memory = self._reads + _TURN_READS, 0

    def _bring(self, number: int, wait: Callable[[int], None]) -> _Opened:
        if not self._turn_end:  # A large batch may need more blocks than a turn holds.
            self._end_turn()
        wait(number)
        opened = self._current.get(number) or self._previous.get(number)
        self._hold(number, opened := opened or self._insist(number, _CACHED))
        return opened

    def _recover(self, number: int, row: int) -> bytes:
        for way in _FETCHED, _IN_MEMORY:
            self._hold(number, opened := self._insist(number, way))
            if record := opened.records.get(row):
                return record
        raise self._changed(number)

    def open(self, number: int) -> None:
        """Make a block ready, or raise `BusyError` if another process is fetching it."""
        self._hold(number, self._open(number, _CACHED))

    def _hold(self, number: int, opened: _Opened) -> None:
        self._current[number] = opened
        self._memory += opened.records.memory
        if len(self._current) >= _TURN_BLOCKS or self._memory >= _TURN_MEMORY:
            self._turn_end = 0

    def _insist(self, number: int, way: int) -> _Opened:
        pause = 0.001
        while True:
            try:
                return self._open(number, way)
            except BusyError:
                time.sleep(pause := min(1.2 * pause, 0.1))

    def _open(self, number: int, way: int) -> _Opened:
        _, form, _, name = self._catalog.locate(number)
        if way == _CACHED and (records := self._from_cache(number)):
            return _Opened(records, form.decode)
        for attempt in range(_FETCHES):
            if way == _IN_MEMORY:
                records = self._fetch(number, None, attempt > 0)
            else:
                with Writer(self._cache, name) as writer:
                    records = self._from_cache(number) if way == _CACHED else None  # Just come?
                    records = records or self._fetch(number, writer, attempt > 0)
            if records:
                return _Opened(records, form.decode)
        raise self._changed(number)

    def _from_cache(self, number: int) -> Records | None:
        file, _, block, name = self._catalog.locate(number)
        try:
            entry = OpenFile(str(self._cache.folder / name))
            if (table := read_table(entry, block.samples, block.checksum)) is None:
                return None
        except OSError:
            return None
        self._cache.touch(name)
        in_place = block.is_plain and not file.is_remote
        return Records(OpenFile(file.url) if in_place else entry, table)

    def _fetch(self, number: int, entry: Writer | None, afresh: bool) -> Records | None:
        """Unpack a block into `entry` or memory. Return `None` if it is not what was indexed."""
        file, form, block, name = self._catalog.locate(number)
        in_place = bool(entry and block.is_plain and not file.is_remote)
        writer = entry or Writer(self._cache, name)  # Not entered, so it writes to memory.
        self._count_fetch(block.samples)
        packer = self.packers[number] = Packer(writer, in_place)
        try:
            if not form.unpack(file, block, packer, afresh):
                return None
        finally:
            self.packers.pop(number, None)
        is_cached, table = packer.commit(block.checksum), bytes(packer.table)
        if in_place:
            return Records(OpenFile(file.url), table)
        if is_cached:  # It may be gone already.
            return self._from_cache(number) or self._fetch(number, None, afresh)
        return Records(Memory(writer.memory), table, len(writer.memory))

    def _count_fetch(self, samples: int) -> None:
        self._fetched += samples
        if self._fetched > _WASTE * self._reads:
            self._waste.log(
                f"Files is reading whole blocks of {self._catalog.files[0].url} and the others for "
                "a few samples each, which is slow. Its shuffle keeps reads together only if the "
                "Loader gets it directly or in a Mix, without Subset, ConcatDataset, weights or "
                "batches. If it does, the cache is too small: raise TK_DATA_CACHE_GB."
            )

    def _changed(self, number: int) -> DataError:
        file, form, block, _ = self._catalog.locate(number)
        self._catalog.forget_index(file)
        return DataError(
            f"{file.url} has changed or become corrupt since it was indexed, in "
            f"{form.describe(block)}. Put the old file back and run the same command again."
        )
