"""The training process's side of the workers."""

import contextlib
import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch

from tk_data._base.ahead import stop_if_abandoned
from tk_data._base.interrupts import handlers_deferred
from tk_data._base.messages import Messages
from tk_data._base.waiting import POLL_SECONDS, Wait
from tk_data._workers import process as processes
from tk_data._workers.handles import OpenFile, prepare_fork
from tk_data._workers.packing import unpack
from tk_data._workers.shipment import Shipment
from tk_data._workers.slots import Slot
from tk_data._workers.worker import work

# Each worker is asked for this many batches ahead, and the caller may hold this many of its slots.
AHEAD = 2
_LENDABLE = 2


class Reads(Protocol):
    """What a worker is given. It calls the method `read(batch, allocate, progress)`."""

    dataset: Any
    collate_fn: Any

    def describe(self, batch: int, progress: int) -> str: ...


@dataclass
class _Worker:
    number: int
    process: BaseProcess
    connection: Connection
    slots: list[Slot]
    filling: deque[int] = field(default_factory=deque)  # The slots of the batches asked for.

    def __str__(self) -> str:
        return f"worker {self.number} (pid {self.process.pid})"

    def request(self, batch: int) -> None:
        free = (n for n, slot in enumerate(self.slots) if not slot.lent and n not in self.filling)
        self.filling.append(next(free))
        with contextlib.suppress(OSError):  # A death is reported when its batch is due.
            self.connection.send((batch, self.filling[-1]))

    def dismiss(self) -> None:
        # Closing alone would not do, since forked workers hold copies of this end.
        with contextlib.suppress(OSError):
            self.connection.send(None)
        self.connection.close()

    def answer(self, reader: Reads, batch: int, timeout: float | None) -> Any:
        """Wait for the worker's next answer, which is that for `batch`."""

        def samples() -> str:
            return reader.describe(batch, self.slots[self.filling[0]].progress())

        wait = Wait(lambda: f"loader {self} to deliver {samples()}")
        while not self.connection.poll(POLL_SECONDS):
            # A process that the dataset started may keep a dead worker's connection open.
            if not self.process.is_alive():
                break
            stop_if_abandoned()
            if wait.tick() and wait.reports == 1:
                processes.print_stack(self.process)
            if timeout is not None and wait.seconds >= timeout:
                processes.print_stack(self.process)
                raise TimeoutError(
                    f"Loader {self} did not deliver {samples()} within timeout={timeout:g} s. It "
                    "was still running, and its stack is on stderr. If reading may take that "
                    "long, raise the timeout."
                )
        else:
            with contextlib.suppress(EOFError, OSError):
                return self.connection.recv()
        ending = processes.describe_ending(self.process)
        raise RuntimeError(f"Loader {self} {ending} before it had delivered {samples()}.")


class Workers:
    """Starts processes for each iteration, so that they see the dataset as it is then.

    The shared memory, which is the costly part, is kept from one iteration to the next.
    """

    def __init__(
        self, count: int, device: torch.device | None, timeout: float | None, messages: Messages
    ) -> None:
        self.count, self._timeout, self._messages = count, timeout, messages
        self._pin_for = device if device and device.type == "cuda" else None
        self._idle: list[list[Slot]] = []
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count, self._pin_for, self._timeout, self._messages)

    @contextlib.contextmanager
    def read(self, reader: Reads, batches: Iterator[int]) -> Iterator[Iterator[Any]]:
        """Start the workers, and give an iterator over what `reader` reads for `batches`."""
        self._check_fork()
        workers: list[_Worker] = []
        due: deque[tuple[_Worker, int]] = deque()

        def request(worker: _Worker, batch: int | None) -> None:
            if batch is not None:
                worker.request(batch)
                due.append((worker, batch))
            elif not worker.filling:
                worker.dismiss()

        def collect() -> Any:
            worker, batch = due.popleft()
            share = self._unpack(worker, worker.answer(reader, batch, self._timeout))
            request(worker, next(batches, None))
            return share

        def shares() -> Iterator[Any]:
            while due:
                yield collect()

        # This also runs at exit, where multiprocessing would wait for a SIGTERM to end them.
        stop_once_more = Finalize(None, _stop, (workers, self._idle, self._pid), exitpriority=10)
        try:
            try:
                if first := list(itertools.islice(batches, self.count)):
                    shipment, files = Shipment(reader), self._files_to_reopen(reader)
                    for batch in first:
                        self._start(shipment, files, workers)
                        request(workers[-1], batch)
                    del shipment
                for worker in workers * (AHEAD - 1):
                    request(worker, next(batches, None))
                yield shares()
            finally:
                _stop(workers, self._idle, self._pid)
        finally:
            stop_once_more()  # Ctrl-C may have come at the start of the first call.

    def _check_fork(self) -> None:
        if self._pid != os.getpid():  # These slots are still the parent's.
            self._idle, self._pid = [], os.getpid()

    def _files_to_reopen(self, reader: Reads) -> list[OpenFile]:
        if not processes.forks():
            return []
        return prepare_fork(reader.dataset, reader.collate_fn, self._messages)

    def _start(self, shipment: Shipment, files: list[OpenFile], workers: list[_Worker]) -> None:
        slots = self._idle.pop() if self._idle else [Slot() for _ in range(AHEAD + _LENDABLE)]
        ours, theirs = multiprocessing.Pipe()
        process = processes.make_process(work, (theirs, shipment, files, slots, os.getpid()))
        # Listed before it starts, so that Ctrl-C cannot leave a process that nobody stops.
        workers.append(_Worker(len(workers), process, ours, slots))
        with theirs:
            processes.start_process(process)

    def _unpack(self, worker: _Worker, answer: Any) -> Any:
        if isinstance(answer, Exception):
            try:
                raise answer
            finally:
                del answer  # A cycle through this frame would keep the caller's batches alive.
        slot = worker.slots[worker.filling.popleft()]
        contents = slot.contents(max(stop for _, stop in answer), self._pin_for)
        # A caller who keeps many batches gets copies, so that the worker never runs out of slots.
        if sum(other.lent for other in worker.slots) >= _LENDABLE:
            return unpack(contents, answer, copy=True)
        slot.lend(contents)
        return unpack(contents, answer)


class Team:
    """Workers that each have a reader of their own, and all work on every batch."""

    def __init__(self, pool: Workers) -> None:
        pool._check_fork()
        self._pool = pool
        self._workers: list[_Worker] = []
        self._readers: Sequence[Reads] = ()
        self._arguments = self._workers, pool._idle, pool._pid
        Finalize(self, _stop, self._arguments, exitpriority=10)

    def request(self, readers: Sequence[Reads], batch: int) -> None:
        """Ask for a batch. The first request starts a worker for each reader."""
        if not self._readers:
            self._readers, files = readers, self._pool._files_to_reopen(readers[0])
            for reader in readers:
                self._pool._start(Shipment(reader), files, self._workers)
        for worker in self._workers:
            worker.request(batch)

    def collect(self, batch: int) -> list[Any]:
        return [
            self._pool._unpack(worker, worker.answer(reader, batch, self._pool._timeout))
            for worker, reader in zip(self._workers, self._readers, strict=True)
        ]

    def stop(self) -> None:
        _stop(*self._arguments)


def _stop(workers: list[_Worker], idle: list[list[Slot]], owner: int) -> None:
    if not workers or os.getpid() != owner:
        return
    with handlers_deferred():
        stopped, workers[:] = workers[:], []
        for worker in stopped:
            worker.dismiss()
        processes.end_processes([worker.process for worker in stopped])
    for worker in reversed(stopped):  # So that each worker gets the same slots next time.
        if processes.has_ended(worker.process):  # Or it might still write to them.
            idle.append(worker.slots)
