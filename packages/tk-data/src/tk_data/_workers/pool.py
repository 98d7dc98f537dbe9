"""The training process's side of the workers."""

import contextlib
import functools
import itertools
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch

from tk_data._base.ahead import stop_if_abandoned
from tk_data._base.messages import Messages
from tk_data._common.signals import handlers_deferred
from tk_data._common.waiting import POLL, Wait
from tk_data._workers import process as processes
from tk_data._workers.handles import prepare_fork
from tk_data._workers.packing import Payload, unpack
from tk_data._workers.slots import Slot
from tk_data._workers.worker import work

# Each worker is asked for this many batches ahead, and the caller may hold this many of its slots.
AHEAD = 2
_LENDABLE = 2


@dataclass
class Workers:
    """Starts processes for each iteration, so that they see the dataset as it is then.

    The shared memory, which is the costly part, is kept from one iteration to the next. A reader
    has `dataset`, `collate_fn`, `read(batch, allocate, progress)` and `describe(batch, progress)`.
    """

    count: int
    device: torch.device | None
    timeout: float
    messages: Messages
    # By process, since a fork must not use its parent's.
    idle: dict[int, list[list[Slot]]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self.count, self.device, self.timeout, self.messages)

    @contextlib.contextmanager
    def read(self, reader: Any, batches: Iterator[int]) -> Iterator[Iterator[Any]]:
        """Start the workers, and give an iterator over what `reader` reads for `batches`."""
        group = WorkerGroup(self, [reader] * self.count)
        tasks = zip(itertools.cycle(range(self.count)), batches)

        def request(count: int) -> None:
            for task in itertools.islice(tasks, count):
                group.request(*task)

        def shares() -> Iterator[Any]:
            while group.due:
                held = [group.collect()]
                request(1)
                yield held.pop()  # A variable would keep its slot lent.

        try:
            request(AHEAD * self.count)
            yield shares()
        finally:
            group.stop()


@dataclass
class _Worker:
    process: BaseProcess
    connection: Connection
    slots: list[Slot]


class WorkerGroup:
    """A worker for each reader. They start in order, each when it is first asked for a batch."""

    def __init__(self, pool: Workers, readers: Sequence[Any]) -> None:
        self._pool, self._readers = pool, readers
        self._payloads = {reader: Payload(reader) for reader in set(readers)}
        self._workers: list[_Worker] = []
        self.due: deque[tuple[int, int, Slot]] = deque()  # Each request's worker, batch and slot.
        self._idle = pool.idle.setdefault(os.getpid(), [])
        self._stop = functools.partial(_stop, self._workers, self._idle, os.getpid())
        # In case Ctrl-C comes as `stop` begins, and for the exit, where multiprocessing would wait
        # for a SIGTERM to end them.
        self._finalizer = Finalize(self, self._stop, exitpriority=10)

    def stop(self) -> None:
        if self._workers:  # At exit the finalizer has run, and multiprocessing may be gone.
            self._stop()
            self._finalizer.cancel()  # Python would drop a Ctrl-C that came while it ran.

    def request(self, number: int, batch: int) -> None:
        if number == len(self._workers):
            self._start(self._readers[number])
        worker, filling = self._workers[number], [slot for _, _, slot in self.due]
        slot = next(slot for slot in worker.slots if not (slot.lent or slot in filling))
        self.due.append((number, batch, slot))
        with contextlib.suppress(OSError):  # A death is reported when its batch is due.
            worker.connection.send((batch, worker.slots.index(slot)))

    def collect(self) -> Any:
        """Return what was read for the oldest request."""
        number, batch, slot = self.due.popleft()
        answer = self._answer(number, batch, slot)
        if isinstance(answer, Exception):
            try:
                raise answer
            finally:
                del answer  # A cycle through this frame would keep the caller's batches alive.
        contents = slot.contents(max(stop for _, stop in answer), self._pool.device)
        # A caller who keeps many batches gets copies, so that the worker never runs out of slots.
        if sum(other.lent for other in self._workers[number].slots) >= _LENDABLE:
            return unpack(contents, answer, copy=True)
        slot.lend(contents)
        return unpack(contents, answer)

    def _answer(self, number: int, batch: int, slot: Slot) -> Any:
        worker, timeout = self._workers[number], self._pool.timeout
        name = f"worker {number} (pid {worker.process.pid})"

        def samples() -> Any:
            return self._readers[number].describe(batch, slot.progress())

        wait = Wait(lambda: f"loader {name} to deliver {samples()}")
        # A process that the dataset started may keep a dead worker's connection open.
        while not worker.connection.poll(POLL) and worker.process.is_alive():
            stop_if_abandoned()
            is_late = wait.seconds >= timeout
            if wait.tick() or is_late:
                processes.print_stack(worker.process)
            if is_late:
                raise TimeoutError(
                    f"Loader {name} did not deliver {samples()} within timeout={timeout:g} s. Its "
                    "stack is on stderr. If reading may take that long, raise the timeout."
                )
        with contextlib.suppress(EOFError, OSError):
            if worker.connection.poll():
                return worker.connection.recv()
        ending = processes.describe_ending(worker.process)
        raise RuntimeError(f"Loader {name} {ending} before it had delivered {samples()}.")

    def _start(self, reader: Any) -> None:
        if not self._workers:
            self._files = prepare_fork(reader, self._pool.messages) if processes.forks() else []
        slots = self._idle.pop() if self._idle else [Slot() for _ in range(AHEAD + _LENDABLE)]
        ours, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context("fork" if processes.forks() else "spawn")
        arguments = theirs, self._payloads[reader], self._files, slots, os.getpid()
        process = context.Process(target=work, args=arguments, name="tk-loader", daemon=True)
        # Listed before it starts, so that Ctrl-C cannot leave a process that nobody stops.
        self._workers.append(_Worker(process, ours, slots))
        with theirs:
            processes.start_process(process)


def _stop(workers: list[_Worker], idle: list[list[Slot]], owner: int) -> None:
    if not workers or os.getpid() != owner:
        return
    with handlers_deferred():
        stopped, workers[:] = workers[:], []
        for worker in stopped:
            # Closing alone would not do, since forked workers hold copies of this end.
            with worker.connection, contextlib.suppress(OSError):
                worker.connection.send(None)
        processes.end_processes([worker.process for worker in stopped])
    for worker in reversed(stopped):  # So that each worker gets the same slots next time.
        if processes.has_ended(worker.process):  # Or it might still write to them.
            idle.append(worker.slots)
