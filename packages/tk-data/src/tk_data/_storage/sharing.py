"""Indexes each file once, whichever ranks and processes ask for it, and caches the result.

This is no collective, since a script may build a dataset on some ranks only. A process takes the
next file that nobody has claimed: ranks claim through the process group's store, and processes
with one cache through its locks.
"""

import contextlib
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

from tk_data._common.groups import attempt_store, distributed
from tk_data._common.waiting import Wait
from tk_data._storage.cache import BusyError, Cache, Writer, entry_name, sealed
from tk_data._storage.store import File

Tick = Callable[[int], None]  # Takes the bytes of the file that have been read.

_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 3.0, 15.0
# A rank with nothing else to do takes over a claimed file after this, plus the time to read it.
_PATIENCE_SECONDS, _SLOW_BYTES_A_SECOND = 30.0, 10**7


def index_once(
    files: list[File], names: list[str], cache: Cache, index: Callable[[File, Tick], bytes]
) -> list[bytes]:
    """Return `index(file, tick)` for each file. `names` are the results' entries in the cache."""
    named, board, start = dict(zip(names, files, strict=True)), _Board(), time.monotonic()
    next_report = start + _FIRST_PROGRESS_SECONDS

    def cached(name: str) -> bytes | None:
        # Without a version, nothing shows whether the file is still the one that was indexed.
        return cache.get(name) if named[name].version else None

    def obtain(name: str, waited: float) -> bytes | None:
        file = named[name]

        def tick(position: int) -> None:
            nonlocal next_report
            cache.touch(f"{name}.partial")  # Or other processes take this one for suspended.
            if board.rank == 0 and (now := time.monotonic()) >= next_report:
                next_report = now + _PROGRESS_SECONDS
                # All ranks go through the files in one order, so those before this are taken.
                count = f"{names.index(name):,} of {len(names):,} files in {now - start:.0f} s"
                place = f"{position / max(file.size, 1):.0%} of {file.url}"
                print(f"Indexed {count}; at {place}", file=sys.stderr)

        posted = board.result(name)  # Empty if a rank has failed; this one then learns why.
        if value := cached(name):
            if not posted:
                board.call("set", name, value)
            return value
        if posted:
            cache.put(name, posted)
            return posted
        is_due = posted == b"" or waited > _PATIENCE_SECONDS + file.size / _SLOW_BYTES_A_SECOND
        with contextlib.suppress(BusyError), Writer(cache, name) as writer:
            if not cached(name) and (board.claim(name) or is_due):
                try:
                    writer.commit(sealed(name, value := index(file, tick)))
                finally:
                    board.call("set", name, value or b"")
        return value

    def is_complete(waited: float) -> bool:
        for name in named:
            if name not in done and (value := obtain(name, waited)):
                done[name] = value
        return len(done) == len(named)

    board.offer(done := {name: value for name in named if (value := cached(name))})
    if not is_complete(0):
        wait = Wait(lambda: f"another process to index {named[min(named.keys() - done)].url}")
        wait.until(lambda: is_complete(wait.seconds))
    return [done[name] for name in names]


class _Board:
    """Claims and results in the process group's store. Without one, every claim succeeds."""

    def __init__(self) -> None:
        self.rank, self._store = 0, None
        # A loader's worker has a copy of its parent's connection, which it must leave alone.
        if (dist := distributed()) and not multiprocessing.current_process().daemon:
            self.rank, self._lost = dist.get_rank(), dist.DistError
            with contextlib.suppress(self._lost):
                self._store = attempt_store("index") if dist.get_world_size() > 1 else None

    def offer(self, cached: dict[str, bytes]) -> None:
        """Post what this rank had in its cache, unless another with the same does."""
        if self._store and cached and self.claim(entry_name(*cached)):
            names = list(cached)
            for some in (names[start : start + 1000] for start in range(0, len(names), 1000)):
                self.call("multi_set", some, [cached[name] for name in some])

    def claim(self, name: str) -> bool:
        return self.call("add", f"claim/{name}", 1) in (None, 1)

    def result(self, name: str) -> bytes | None:
        return self.call("get", name) if self.call("check", [name]) else None

    def call(self, method: str, *arguments: Any) -> Any:
        if self._store is not None:
            with contextlib.suppress(self._lost):
                return getattr(self._store, method)(*arguments)
            self._store = None  # The rank that held it has ended.
        return None
