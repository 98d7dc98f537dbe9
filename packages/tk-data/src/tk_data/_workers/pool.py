"""The training process's side of the workers."""

import contextlib
import functools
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
from tk_data._base.messages import Messages
from tk_data._common.signals import handlers_deferred
from tk_data._common.waiting import POLL, Wait
from tk_data._workers import process as processes
from tk_data._workers.handles import OpenFile, prepare_fork
from tk_data._workers.packing import unpack
from tk_data._workers.payload import Payload
from tk_data._workers.slots import Slot
from tk_data._workers.worker import work

# Each worker is asked for this many batches ahead, and the caller may hold this many of its slots.
AHEAD = 2
_LENDABLE = 2


class BatchReader(Protocol):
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

    def answer(self, reader: BatchReader, batch: int, timeout: float | None) -> Any:
        """Wait for the worker's next answer, which is that for `batch`."""

        def samples() -> str:
            return reader.describe(batch, self.slots[self.filling[0]].progress())

        wait = Wait(lambda: f"loader {self} to deliver {samples()}")
        while not self.connection.poll(POLL):
            # A process that the dataset started may keep a dead worker's connection open.
            if not self.process.is_alive():
                break
            stop_if_abandoned()
            if wait.tick():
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
        self.count, self.timeout, self.messages = count, timeout, messages
        self.pin_for = device if device and device.type == "cuda" else None
        self.idle: dict[int, list[list[Slot]]] = {}  # By process: a fork must not use its parent's.

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count, self.pin_for, self.timeout, self.messages)

    @contextlib.contextmanager
    def read(self, reader: BatchReader, batches: Iterator[int]) -> Iterator[Iterator[Any]]:
        """Start the workers, and give an iterator over what `reader` reads for `batches`."""
        group = WorkerGroup(self, [reader] * self.count)
        due: deque[tuple[int, int]] = deque()

        def request(number: int) -> None:
            if (batch := next(batches, None)) is not None:
                group.request(number, batch)
                due.append((number, batch))

        def collect() -> Any:
            number, batch = due.popleft()
            share = group.collect(number, batch)
            request(number)
            group.dismiss_if_idle(number)
            return share

        def shares() -> Iterator[Any]:
            while due:
                yield collect()

        try:
            for turn in range(AHEAD * self.count):
                request(turn % self.count)
            yield shares()
        finally:
            group.stop()


class WorkerGroup:
    """A worker for each reader. They start in order, each when it is first asked for a batch."""

    def __init__(self, pool: Workers, readers: Sequence[BatchReader]) -> None:
        self._pool, self._readers = pool, readers
        self._payloads = {reader: Payload(reader) for reader in set(readers)}
        self._workers: list[_Worker] = []
        self._idle = pool.idle.setdefault(os.getpid(), [])
        self.stop = functools.partial(_stop, self._workers, self._idle, os.getpid())
        # In case Ctrl-C comes as `stop` begins, and for the exit, where multiprocessing would wait
        # for a SIGTERM to end them.
        Finalize(self, self.stop, exitpriority=10)

    def request(self, number: int, batch: int) -> None:
        if number == len(self._workers):
            self._start(self._payloads[self._readers[number]])
        self._workers[number].request(batch)

    def collect(self, number: int, batch: int) -> Any:
        worker = self._workers[number]
        answer = worker.answer(self._readers[number], batch, self._pool.timeout)
        if isinstance(answer, Exception):
            try:
                raise answer
            finally:
                del answer  # A cycle through this frame would keep the caller's batches alive.
        slot = worker.slots[worker.filling.popleft()]
        contents = slot.contents(max(stop for _, stop in answer), self._pool.pin_for)
        # A caller who keeps many batches gets copies, so that the worker never runs out of slots.
        if sum(other.lent for other in worker.slots) >= _LENDABLE:
            return unpack(contents, answer, copy=True)
        slot.lend(contents)
        return unpack(contents, answer)

    def dismiss_if_idle(self, number: int) -> None:
        if not self._workers[number].filling:
            self._workers[number].dismiss()

    @functools.cached_property
    def _files(self) -> list[OpenFile]:
        reader, messages = self._readers[0], self._pool.messages
        return (
            prepare_fork(reader.dataset, reader.collate_fn, messages) if processes.forks() else []
        )

    def _start(self, payload: Payload) -> None:
        files = self._files
        slots = self._idle.pop() if self._idle else [Slot() for _ in range(AHEAD + _LENDABLE)]
        ours, theirs = multiprocessing.Pipe()
        process = processes.make_process(work, (theirs, payload, files, slots, os.getpid()))
        # Listed before it starts, so that Ctrl-C cannot leave a process that nobody stops.
        self._workers.append(_Worker(len(self._workers), process, ours, slots))
        with theirs:
            processes.start_process(process)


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
