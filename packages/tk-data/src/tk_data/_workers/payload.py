"""Getting the dataset to a worker that is spawned, not forked."""

import functools
import gc
import mmap
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np

from tk_data._reading.collate import is_plain
from tk_data._reading.global_generators import GLOBAL_GENERATORS
from tk_data._workers.packing import extent, pack, reduce_tensor, tensor_from_bytes, unpack
from tk_data._workers.slots import Slot, Span, Writer


class Payload:
    """Carries a value to workers. Spawned ones share one copy of its arrays, outside /dev/shm.

    It is pickled while a process is being spawned, the only time at which locks and shared values
    allow it. Python's own pipe would block for ever on a large value if the child failed to start.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._slot = Slot()
        self._writer = Writer(self._slot)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Received, (self._slot, pack(self.value, self._writer, _DatasetPickler))


class _Received:
    def __init__(self, slot: Slot, spans: list[Span]) -> None:
        self._slot, self._spans = slot, spans

    @property
    def value(self) -> Any:
        # Copy on write, as after a fork.
        mapping = mmap.mmap(self._slot.descriptor, 0, access=mmap.ACCESS_COPY)
        return unpack(np.frombuffer(mapping, np.uint8), self._spans)


class _DatasetPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:  # A copy would count as the dataset's own, unlike after a fork.
                return _global_generator, (number,)
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_mapped(value)
        if not is_plain(value) or value.is_shared():  # Shared memory must stay shared.
            return NotImplemented
        for root in self._mapped_files:
            if 0 <= (start := value.data_ptr() - root.ctypes.data) < root.nbytes:
                data = np.ndarray(extent(value) * value.itemsize, np.uint8, root, start)
                return tensor_from_bytes, (data, value.dtype, value.shape, value.stride())
        return reduce_tensor(value)

    @functools.cached_property
    def _mapped_files(self) -> list[np.memmap[Any, Any]]:
        """Return all memmaps, since a tensor from `torch.from_numpy` does not expose its array."""
        arrays = (item for item in gc.get_objects() if type(item) is np.memmap)
        return [a for a in arrays if isinstance(a.base, mmap.mmap) and not a.base.closed]


def _global_generator(number: int) -> Any:
    return GLOBAL_GENERATORS[number]


def _reduce_mapped(array: np.ndarray[Any, Any]) -> Any:
    """Pickle a `numpy.memmap`, or any view of one, as its place in the file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    path = root.filename if isinstance(root, np.memmap) else None
    if not (path and array.size and Path(path).exists()):
        return NotImplemented
    mode = "r+" if root.mode == "w+" else root.mode  # Opening with "w+" would erase the file.
    view = array.shape, array.dtype, array.ctypes.data - root.ctypes.data, array.strides
    return _mapped, (type(array), path, mode, root.offset, root.nbytes, *view)


def _mapped(
    kind: Any,
    path: str,
    mode: Any,
    offset: int,
    size: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    start: int,
    strides: tuple[int, ...],
) -> Any:
    root = np.memmap(path, np.uint8, mode, offset, (size,))
    array = np.ndarray.__new__(kind, shape, dtype, root, start, strides)
    if kind is np.memmap:
        array.__array_finalize__(root)  # Takes over the file's name and mode.
    return array
