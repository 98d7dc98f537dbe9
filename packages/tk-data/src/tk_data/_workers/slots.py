"""Reused shared memory, in which workers hand over their batches."""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tk_data._common.files import nameless_file
from tk_data._common.pinning import pin, unpin

Bytes = NDArray[np.uint8]
Span = tuple[int, int]

# Anything smaller is copied, so that keeping a batch's labels does not hold its slot.
LARGE = 32 * 1024
# torch's own alignment. The bits of a matrix product can depend on it.
_ALIGNMENT = 64
_MADV_POPULATE_READ = 22


class Slot:
    """A growing file in memory. It has no name, so no kill can leave it behind."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self._mapping: mmap.mmap | None = None
        self._lease: weakref.ref[Bytes] | None = None
        self._unpin: Callable[[], object] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self.descriptor),)

    @property
    def lent(self) -> bool:
        return self._lease is not None and self._lease() is not None

    def lend(self, contents: Bytes) -> None:
        """Count the slot as lent while `contents`, or any view or tensor of them, lives."""
        self._lease = weakref.ref(contents)

    def progress(self) -> int:
        """Return the number that the worker keeps at the start of the slot while it fills it."""
        return int.from_bytes(os.pread(self.descriptor, 8, 0), sys.byteorder, signed=True)

    def contents(self, size: int, device: torch.device | None) -> Bytes:
        """Return at least `size` bytes, which are pinned if they are to go to a GPU."""
        if self._mapping is None or len(self._mapping) < size:
            if self._unpin:
                self._unpin()
            self._mapping = mmap.mmap(self.descriptor, 0)
            if device and device.type == "cuda" and pin(self._mapping, device, "a worker's memory"):
                # Unlike weakref.finalize, this does nothing in a forked child.
                self._unpin = Finalize(self, unpin, (self._mapping, device))
        return np.frombuffer(self._mapping, np.uint8)


class Writer:
    """Fills a slot from its start, through a mapping of its own."""

    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self._memory: Bytes = np.empty(0, np.uint8)
        self.reset()

    def reset(self) -> None:
        self._end = 0
        # By address and size. Holding each buffer keeps its address from being used again.
        self._placed: dict[tuple[int, int], tuple[Span, Bytes]] = {}

    def reserve_progress(self) -> memoryview:
        """Return the number that `Slot.progress` reads. Call this before writing anything else."""
        return self._reserve(8)[1].data.cast("q")

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        span, room = self._reserve(size)
        self._placed[room.ctypes.data, size] = span, room
        return torch.frombuffer(room, dtype=dtype).view(shape)

    def place(self, buffer: Any) -> Span:
        """Return where the bytes of `buffer` are in the slot, copying them there if need be."""
        data = np.frombuffer(buffer, np.uint8)
        key = data.ctypes.data, len(data)
        if key not in self._placed:
            span, room = self._reserve(len(data))
            room[:] = data
            self._placed[key] = span, data
        return self._placed[key][0]

    def _reserve(self, size: int) -> tuple[Span, Bytes]:
        start = self._end + -self._end % _ALIGNMENT
        self._end = start + size
        if self._end > len(self._memory):
            descriptor = self.slot.descriptor
            if self._end > os.fstat(descriptor).st_size:
                # Pages that are never written cost nothing, and mapping anew is slow.
                os.ftruncate(descriptor, self._end + self._end // 4 + LARGE)
            mapping = mmap.mmap(descriptor, 0)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # Before Linux 5.14, each page faults instead.
                    mapping.madvise(_MADV_POPULATE_READ, 0, self._end)
            self._memory = np.frombuffer(mapping, np.uint8)
        return (start, self._end), self._memory[start : self._end]


def _inherit(duplicate: Any) -> Slot:
    return Slot(duplicate.detach())
