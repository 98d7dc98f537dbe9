"""Reads byte ranges of token files, and starts on those that are expected."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from tk_data._storage.descriptors import OpenFile
from tk_data._storage.reading import read, store_of
from tk_data._storage.store import File, changed

Range = tuple[int, int, int]  # The file's number, the first byte, and the size.

# Each remote sample is a request of its own, so it takes many at once to hide their latency.
_THREADS = 32
_LOOK_AGAIN_SECONDS = 1.0
_Tasks = queue.SimpleQueue[tuple[Future[bytes], File, int, int] | None]


class _Local(NamedTuple):
    opened: OpenFile
    until: float  # When to look whether the file has changed.


class Ranges:
    """`is_same(number, file)` tells whether a file with a new version has the old contents."""

    def __init__(self, files: list[File], is_same: Callable[[int, File], bool]) -> None:
        self._files, self._is_same = files, is_same
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranges, (self._files, self._is_same)

    def read(self, wanted: Range) -> bytes:
        self._check_fork()
        number, start, size = wanted
        file = self._files[number]
        if file.is_remote:
            future = self._expected.pop(wanted, None)
            return future.result() if future else read(file, start, start + size)
        if len(data := self._open(number).read(start, size)) < size:
            raise changed(file)
        return data

    def expect(self, ranges: Iterable[Range]) -> None:
        self._check_fork()
        for wanted in ranges:
            number, start, size = wanted
            if not self._files[number].is_remote:
                if local := self._local.get(number):
                    local.opened.will_need(start, size)
            elif wanted not in self._expected:
                if self._threads < min(_THREADS, len(self._expected) + 1):
                    self._threads += 1
                    arguments = (self._tasks,)
                    threading.Thread(None, _fetch, "tk-tokens", arguments, daemon=True).start()
                future = self._expected[wanted] = Future()
                self._tasks.put((future, self._files[number], start, start + size))

    def stop(self) -> None:
        self._check_fork()
        for future in self._expected.values():
            future.cancel()
        for _ in range(self._threads):
            self._tasks.put(None)
        self._reset()

    def _check_fork(self) -> None:
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._reset()

    def _reset(self) -> None:
        self._pid, self._threads = os.getpid(), 0
        self._local: dict[int, _Local] = {}
        self._expected: dict[Range, Future[bytes]] = {}
        self._tasks: _Tasks = queue.SimpleQueue()

    def _open(self, number: int) -> OpenFile:
        local, now = self._local.get(number), time.monotonic()
        if local is None or now > local.until:
            file = self._files[number]
            opened = OpenFile(file.url)
            [current] = store_of(file.url).stat([file.url])
            if current != file:  # It may only have been touched, to escape a scratch disk's purge.
                if not (current and current.size == file.size and self._is_same(number, current)):
                    raise changed(file)
                self._files[number] = current
            local = self._local[number] = _Local(opened, now + _LOOK_AGAIN_SECONDS)
        return local.opened


def _fetch(tasks: _Tasks) -> None:
    while task := tasks.get():
        future, file, start, stop = task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(read(file, start, stop))
            except Exception as error:
                future.set_exception(error)
