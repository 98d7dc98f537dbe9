"""The training process's side of the workers."""

import contextlib
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from tk_data._order.plan import Plan
from tk_data._reading.reader import name_samples
from tk_data._workers.packing import unpack
from tk_data._workers.process import describe_ending, make_process, start_process, stop_processes
from tk_data._workers.shipment import Shipment
from tk_data._workers.slots import Slot
from tk_data._workers.worker import work

# Each worker has this many batches on order, and slots for as many more that the caller holds.
_ON_ORDER = 2
_LENDABLE = 2


@dataclass
class _Worker:
    process: BaseProcess
    connection: Connection
    slots: list[Slot]
    filling: deque[int] = field(default_factory=deque)

    def order(self, batch: int) -> None:
        free = (n for n, slot in enumerate(self.slots) if not slot.lent and n not in self.filling)
        self.filling.append(next(free))
        with contextlib.suppress(OSError):  # A death is reported when its batch is due.
            self.connection.send((batch, self.filling[-1]))

    def dismiss(self) -> None:
        # Closing alone would not do, since forked workers hold copies of this end.
        with contextlib.suppress(OSError):
            self.connection.send(None)
        self.connection.close()

    def answer(self) -> Any:
        """Return the next answer, or `None` if the worker has died."""
        with contextlib.suppress(EOFError, OSError):
            # A process that the dataset started may hold the other end open.
            while not self.connection.poll(1):
                if not self.process.is_alive():
                    return None
            return self.connection.recv()
        return None


class Workers:
    """Starts processes for each iteration, so that they see the dataset as it is then.

    What is costly, the shared memory, is kept from one iteration to the next.
    """

    def __init__(self, count: int, device: torch.device | None) -> None:
        self._count = count
        self._pin_for = device if device and device.type == "cuda" else None
        self._idle: list[list[Slot]] = []
        self._pid = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Workers, (self._count, self._pin_for)

    def read(
        self, dataset: Any, collate_fn: Callable[[Any], Any] | None, plan: Plan, numbers: range
    ) -> Generator[Any, None, None]:
        """Start the workers, and return this rank's shares of the batches `numbers`."""
        batches = self._read(Shipment((dataset, collate_fn, plan)), plan, numbers)
        next(batches)
        return batches

    def _read(self, shipment: Shipment, plan: Plan, numbers: range) -> Generator[Any, None, None]:
        if self._pid != os.getpid():  # After a fork, these slots are still the parent's.
            self._idle, self._pid = [], os.getpid()
        workers: list[_Worker] = []
        # Also runs at exit, before multiprocessing would wait for its SIGTERM to take effect.
        stop = Finalize(None, _stop, (workers, self._idle), exitpriority=10)
        waiting = filter(plan.has_share, numbers)
        due: deque[tuple[_Worker, int]] = deque()

        def order(worker: _Worker) -> None:
            if (batch := next(waiting, None)) is not None:
                worker.order(batch)
                due.append((worker, batch))
            elif not worker.filling:
                worker.dismiss()

        def collect() -> Any:
            worker, batch = due.popleft()
            share = self._receive(worker, plan, batch)
            order(worker)
            return share

        try:
            for _ in range(min(self._count, len(numbers))):
                self._start(shipment, workers)
                order(workers[-1])
            del shipment
            for worker in workers * (_ON_ORDER - 1):
                order(worker)
            yield None
            while due:
                yield collect()
        finally:
            stop()

    def _start(self, shipment: Shipment, workers: list[_Worker]) -> None:
        slots = self._idle.pop() if self._idle else [Slot() for _ in range(_ON_ORDER + _LENDABLE)]
        ours, theirs = multiprocessing.Pipe()
        process = make_process(work, (theirs, shipment, slots, os.getpid()))
        workers.append(_Worker(process, ours, slots))  # First, in case Ctrl-C comes in between.
        with theirs:
            start_process(process)

    def _receive(self, worker: _Worker, plan: Plan, batch: int) -> Any:
        answer = worker.answer()
        if answer is None:
            indices = np.concatenate([piece.indices for piece in plan.share(batch)])
            raise RuntimeError(
                f"A loader worker (pid {worker.process.pid}) {describe_ending(worker.process)} "
                f"before it had delivered {name_samples(indices)}."
            )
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


def _stop(workers: list[_Worker], idle: list[list[Slot]]) -> None:
    for worker in workers:
        worker.dismiss()
    stop_processes([worker.process for worker in workers])
    while workers:  # In reverse, so that each worker gets the same slots next time.
        idle.append(workers.pop().slots)
