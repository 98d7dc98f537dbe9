"""Pickling through a slot, which leaves large tensors and arrays where they are."""

import io
import mmap
import pickle
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tk_data._reading.collate import allocate_private, is_plain
from tk_data._reading.global_generators import GLOBAL_GENERATORS
from tk_data._workers.slots import LARGE, Bytes, Slot, Span, Writer


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value)


class _DatasetPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        for number, generator in enumerate(GLOBAL_GENERATORS):
            if value is generator:  # A copy would count as the dataset's own, unlike after a fork.
                return _global_generator, (number,)
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_mapped(value)
        # Shared memory must stay shared.
        return NotImplemented if is_plain(value) and value.is_shared() else _reduce_tensor(value)


def pack(value: Any, writer: Writer, pickler: Any = _BatchPickler) -> list[Span]:
    """Write `value` to a slot. Return the spans of its large buffers and, last, of the rest."""
    spans = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE:
            return True
        spans.append(writer.place(buffer.raw()))
        return False

    pickler(file := io.BytesIO(), 5, True, stays_inline).dump(value)
    return [*spans, writer.place(file.getvalue())]


def unpack(contents: Bytes, spans: list[Span], *, copy: bool = False) -> Any:
    """Return what was packed. Unless `copy` is set, its large buffers are views of `contents`."""
    *buffers, rest = (contents[start:stop] for start, stop in spans)
    if copy:
        buffers = [torch.from_numpy(buffer).clone().numpy() for buffer in buffers]
    return pickle.loads(rest.data, buffers=buffers)


class Payload:
    """Carries a value to workers. Spawned ones share one copy of its arrays, outside /dev/shm.

    It is pickled while a process is being spawned, the only time at which locks and shared values
    allow it. Python's own pipe would block for ever on a large value if the child failed to start.
    """

    def __init__(self, value: Any) -> None:
        self._value, self._writer = value, Writer(Slot())

    def __getstate__(self) -> tuple[Slot, list[Span]]:
        return self._writer.slot, pack(self._value, self._writer, _DatasetPickler)

    def __setstate__(self, state: tuple[Slot, list[Span]]) -> None:
        self._packed = state

    def open(self) -> Any:
        if hasattr(self, "_value"):  # The worker was forked.
            return self._value
        slot, spans = self._packed
        mapping = mmap.mmap(slot.descriptor, 0, access=mmap.ACCESS_COPY)  # As after a fork.
        return unpack(np.frombuffer(mapping, np.uint8), spans)


def _reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor as its own elements; torch would take along all of a view's storage."""
    if not is_plain(tensor) or vars(tensor):
        return NotImplemented
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.numel():
        return allocate_private, (tensor.shape, tensor.dtype)
    # Strides are kept where that is cheap, so that a batch is the same with and without workers.
    if _extent(tensor) > 4 * tensor.numel():
        tensor = tensor.clone()
    data = tensor.as_strided((_extent(tensor),), (1,)).view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(data), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _extent(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _tensor(buffer: Any, dtype: torch.dtype, *layout: tuple[int, ...]) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype)
    if isinstance(buffer, bytearray):  # It came inline, without torch's alignment.
        flat = flat.clone()
    return flat.as_strided(layout[0], layout[1])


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
    file = path, np.uint8, mode, root.offset, (root.nbytes,)
    start = array.ctypes.data - root.ctypes.data
    return _mapped, (type(array), file, array.shape, array.dtype, start, array.strides)


def _mapped(kind: Any, file: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    array = np.ndarray.__new__(kind, shape, dtype, root := np.memmap(*file), start, strides)
    if kind is np.memmap:
        array.__array_finalize__(root)  # Takes over the file's name and mode.
    return array
