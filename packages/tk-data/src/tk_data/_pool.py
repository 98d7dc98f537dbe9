"""The training process's side of the workers."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch

from tk_data._packing import Shipment, unpack
from tk_data._plan import Plan
from tk_data._reading import name_samples
from tk_data._slots import Slot
from tk_data._worker import ignored_signals, work

# Each worker has this many batches on order, and slots for as many more that the caller holds.
_ON_ORDER = 2
_LENDABLE = 2
# A worker gets this long to end by itself: a kill could leave a lock of the dataset's held.
_GRACE_SECONDS = 0.5


@dataclass
class _Worker:
    process: BaseProcess
    connection: Connection
    slots: list[Slot]
    filling: deque[int] = field(default_factory=deque)

    def send(self, message: tuple[int, int] | None) -> None:
        with contextlib.suppress(OSError):  # A death is reported when its batch is due.
            self.connection.send(message)

    def order(self, batch: int) -> None:
        free = (n for n, slot in enumerate(self.slots) if not slot.lent and n not in self.filling)
        self.filling.append(next(free))
        self.send((batch, self.filling[-1]))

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
                worker.send(None)

        def collect() -> Any:
            worker, batch = due.popleft()
            share = self._receive(worker, plan, batch)
            order(worker)
            return share

        try:
            for _ in range(min(self._count, len(numbers))):
                workers.append(self._start(shipment))
                order(workers[-1])
            del shipment
            for worker in workers * (_ON_ORDER - 1):
                order(worker)
            yield None
            while due:
                yield collect()
        finally:
            stop()

    def _start(self, shipment: Shipment) -> _Worker:
        slots = self._idle.pop() if self._idle else [Slot() for _ in range(_ON_ORDER + _LENDABLE)]
        context = _context()
        ours, theirs = context.Pipe()
        from_main = threading.current_thread() is threading.main_thread()
        process = context.Process(
            target=work,
            args=(theirs, shipment, slots, os.getpid(), from_main),
            name="tk-loader",
            daemon=True,
        )
        if context.get_start_method() == "spawn":
            with _signals_blocked():
                resource_tracker.ensure_running()  # Unblocks SIGTERM if it has to start.
        with theirs, _signals_blocked():
            process.start()
        return _Worker(process, ours, slots)

    def _receive(self, worker: _Worker, plan: Plan, batch: int) -> Any:
        answer = worker.answer()
        if answer is None:
            indices = np.concatenate([piece.indices for piece in plan.share(batch)])
            raise RuntimeError(
                f"A loader worker (pid {worker.process.pid}) {_ending(worker.process)} before it "
                f"had delivered {name_samples(indices)}."
            )
        if isinstance(answer, Exception):
            try:
                raise answer
            finally:
                del answer  # A cycle through this frame would keep the caller's batches alive.
        # A caller who keeps many batches gets copies, so that the worker never runs out of slots.
        copy = sum(slot.lent for slot in worker.slots) >= _LENDABLE
        size = max(stop for _, stop in answer)
        contents = worker.slots[worker.filling.popleft()].lend(size, self._pin_for)
        return unpack(contents, answer, copy=copy)


def _context() -> Any:
    default = "fork" if sys.platform == "linux" else "spawn"
    method = multiprocessing.get_start_method(allow_none=True) or default
    # A fork server would die of a signal to the group, and its children are not ours to protect.
    return multiprocessing.get_context("fork" if method == "fork" else "spawn")


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """A child inherits the mask, which covers it until it can ignore the signals itself."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ignored_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _stop(workers: list[_Worker], idle: list[list[Slot]]) -> None:
    for worker in workers:
        worker.send(None)
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in reversed(workers):
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
        worker.connection.close()
        idle.append(worker.slots)
    workers.clear()


def _ending(process: BaseProcess) -> str:
    process.join(_GRACE_SECONDS * 10)
    code = process.exitcode
    if code is None or code >= 0:
        return f"exited with code {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as happens when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code}){hint}"
