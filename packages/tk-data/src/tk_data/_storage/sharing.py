"""Indexes each file once, whichever ranks and processes ask for it, and caches the result.

This is no collective, since a script may build a dataset on some ranks only. A process takes the
next file that nobody has claimed: ranks claim through the process group's store, and processes
with one cache through its locks.
"""

import contextlib
import functools
import multiprocessing
import sys
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tk_data._common.groups import attempt_store
from tk_data._common.waiting import Wait
from tk_data._storage.cache import BusyError, Cache, Writer, entry_name
from tk_data._storage.store import File

Tick = Callable[[int], None]  # Takes the bytes of the file that have been read.

_FIRST_PROGRESS_SECONDS, _PROGRESS_SECONDS = 3.0, 15.0
# A rank with nothing else to do takes over a claimed file after this, plus the time to read it.
_PATIENCE_SECONDS, _SLOW_BYTES_A_SECOND = 30.0, 10**7


def index_once(
    files: list[File], names: list[str], cache: Cache, index: Callable[[File, Tick], bytes]
) -> list[bytes]:
    """Return `index(file, tick)` for each file. `names` are the results' entries in the cache."""
    work = _Work(dict(zip(names, files, strict=True)), cache, index)
    work.run()
    return [work.done[name] for name in names]


class _Work:
    def __init__(
        self, files: dict[str, File], cache: Cache, index: Callable[[File, Tick], bytes]
    ) -> None:
        self._files, self._cache, self._index = files, cache, index
        self.done = {name: value for name in files if (value := self._cached(name))}
        self._board = _Board(entry_name(*files))
        self._cached_at_start, self._start = len(self.done), time.monotonic()
        self._next_report, self._reported = self._start + _FIRST_PROGRESS_SECONDS, False

    def run(self) -> None:
        self._board.offer(self.done)
        missing = [name for name in self._files if name not in self.done]
        first = self._board.rank * len(missing) // self._board.world_size
        missing = [name for name in missing[first:] + missing[:first] if not self._try(name, 0)]
        wait = Wait(lambda: f"another process to index {self._files[missing[0]].url}")
        while missing:
            time.sleep(min(0.005 + wait.seconds / 20, 1))
            wait.tick()
            missing = [name for name in missing if not self._try(name, wait.seconds)]
            self._report("waiting for other processes")
        if self._reported:
            self._next_report = 0
            self._report("finished")

    def _cached(self, name: str) -> bytes | None:
        # Without a version, nothing shows whether the file is still the one that was indexed.
        return self._cache.get(name) if self._files[name].version else None

    def _try(self, name: str, waited: float) -> bool:
        file = self._files[name]
        posted = self._board.result(name)  # Empty if a rank has failed; this one then learns why.
        patience = _PATIENCE_SECONDS + file.size / _SLOW_BYTES_A_SECOND
        if value := self._cached(name):
            if not posted:
                self._board.post(name, value)
        elif value := posted:
            self._cache.put(name, value)
        else:
            with contextlib.suppress(BusyError), Writer(self._cache, name) as writer:
                value = self._cached(name)
                if not value and (self._board.claim(name) or posted == b"" or waited > patience):
                    value = self._make(name, writer)
        if value:
            self.done[name] = value
        return bool(value)

    def _make(self, name: str, writer: Writer) -> bytes:
        file = self._files[name]
        try:
            value = self._index(file, functools.partial(self._tick, file, writer))
        except Exception:
            self._board.post(name, b"")
            raise
        writer.put(value)
        self._board.post(name, value)
        self._board.count(1)
        return value

    def _tick(self, file: File, writer: Writer, position: int) -> None:
        writer.keep_alive()
        self._report(f"at {position / max(file.size, 1):.0%} of {file.url}")

    def _report(self, doing: str) -> None:
        if self._board.rank == 0 and (now := time.monotonic()) >= self._next_report:
            self._next_report, self._reported = now + _PROGRESS_SECONDS, True
            total = len(self._files)
            done = min(total, max(len(self.done), self._cached_at_start + self._board.count(0)))
            line = f"Indexed {done:,} of {total:,} files in {now - self._start:.0f} s; {doing}"
            print(line, file=sys.stderr, flush=True)


class _Board:
    """Claims and results in the process group's store. Without one, every claim succeeds."""

    def __init__(self, dataset: str) -> None:
        self._dataset, self.rank, self.world_size = dataset, 0, 1
        self._store: Any = None
        # A loader's worker has a copy of its parent's connection, which it must leave alone.
        is_worker = multiprocessing.current_process().daemon
        if dist.is_available() and dist.is_initialized() and not is_worker:
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
            if self.world_size > 1:
                with contextlib.suppress(dist.DistError):
                    self._store = attempt_store("index")

    def offer(self, cached: dict[str, bytes]) -> None:
        """Post what this rank had in its cache, unless another with the same does."""
        if cached and self.claim(entry_name(*cached)):
            names = list(cached)
            for start in range(0, len(names), 1000):
                some = names[start : start + 1000]
                self._call("multi_set", some, [cached[name] for name in some])

    def claim(self, name: str) -> bool:
        return self._call("add", f"claim/{name}", 1) in (None, 1)

    def post(self, name: str, value: bytes) -> None:
        self._call("set", name, value)

    def result(self, name: str) -> bytes | None:
        return self._call("get", name) if self._call("check", [name]) else None

    def count(self, added: int) -> int:
        return self._call("add", f"count/{self._dataset}", added) or 0

    def _call(self, method: str, *arguments: Any) -> Any:
        if self._store is not None:
            try:
                return getattr(self._store, method)(*arguments)
            except dist.DistError:  # The rank that held the store has ended.
                self._store = None
        return None
