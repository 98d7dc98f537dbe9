"""Threads that open blocks before they are needed."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Iterable

from tk_data._base.ahead import join
from tk_data._common.waiting import POLL
from tk_data._datasets.files.shelf import Shelf
from tk_data._storage.cache import BusyError

_STOP_SECONDS = 1.0


class Fetcher:
    """A thread ends when there is nothing to fetch. A forked process needs a new `Fetcher`."""

    def __init__(self, shelf: Shelf, most_threads: int) -> None:
        self._shelf, self._most_threads = shelf, most_threads
        # Only the background threads take the lock, so Ctrl-C cannot leave it held.
        self._lock = threading.Lock()
        self._soon: deque[int] = deque()
        self._later: deque[int] = deque()
        self._queued: dict[int, bool] = {}  # Whether it is needed soon.
        self._active: dict[int, threading.Lock] = {}  # Each is held while its block is opened.
        self._errors: dict[int, Exception] = {}
        self._threads: list[threading.Thread] = []

    def request(self, numbers: Iterable[int], soon: bool) -> None:
        for number in numbers:
            if number not in self._shelf and self._queued.get(number, -1) < soon:
                self._queued[number] = soon
                (self._soon if soon else self._later).append(number)
        if waiting := len(self._soon) + len(self._later):
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if not self._threads:
                # A thread that is inside pyarrow when Python exits would abort the process.
                atexit.unregister(self.stop)
                atexit.register(self.stop)
            for _ in range(min(waiting, self._most_threads - len(self._threads))):
                thread = threading.Thread(target=self._work, name="tk-files-fetch", daemon=True)
                self._threads.append(thread)
                thread.start()

    def wait(self, number: int) -> None:
        """Return once no thread is opening the block, or raise what stopped the one that was."""
        self._queued.pop(number, None)
        self._errors.pop(number, None)  # An old error may have passed.
        if held := self._active.get(number):
            while self._active.get(number) is held and not held.acquire(timeout=POLL):
                pass
            if error := self._errors.pop(number, None):
                raise error

    def stop(self) -> None:
        self._queued.clear()
        self._soon.clear()
        self._later.clear()
        for packer in list(self._shelf.packers.values()):
            packer.cancelled = True
        deadline = time.monotonic() + _STOP_SECONDS
        for thread in self._threads:
            join(thread, max(0, deadline - time.monotonic()))
        self._errors.clear()
        atexit.unregister(self.stop)

    def _work(self) -> None:
        while True:
            with self._lock:
                try:
                    number = (self._soon or self._later).popleft()
                except IndexError:
                    return
                if number in self._active or number in self._errors or number not in self._queued:
                    continue
                (held := threading.Lock()).acquire()
                self._active[number] = held
            try:
                if number not in self._shelf:
                    self._shelf.open(number)
            except (BusyError, InterruptedError):
                pass
            except Exception as error:
                self._errors[number] = error
            finally:
                self._queued.pop(number, None)
                del self._active[number]
                held.release()
