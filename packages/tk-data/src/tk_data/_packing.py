"""Pickling through a slot: batches on their way from a worker, datasets on their way to one."""

import io
import mmap
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from tk_data._reading import is_plain
from tk_data._slots import LARGE, Bytes, Slot, Span, Writer


def pack(value: Any, writer: Writer, pickler: type[pickle.Pickler] | None = None) -> list[Span]:
    """Write `value` to a slot. Return the spans of its large buffers and, last, of the rest."""
    spans = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE:
            return True
        spans.append(writer.place(buffer.raw()))
        return False

    file = io.BytesIO()
    (pickler or _BatchPickler)(file, 5, True, stays_inline).dump(value)  # type: ignore[call-arg]
    return [*spans, writer.place(file.getvalue())]


def unpack(contents: Bytes, spans: list[Span], *, copy: bool = False) -> Any:
    """Return what was packed. Unless `copy` is set, its large buffers are views of `contents`."""
    *buffers, rest = (contents[start:stop] for start, stop in spans)
    if copy:
        buffers = [torch.from_numpy(buffer).clone().numpy() for buffer in buffers]
    return pickle.loads(rest.data, buffers=buffers)


class _BatchPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_tensor(value)


def _reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor as its own elements; torch would take along all of a view's storage."""
    if not is_plain(tensor) or vars(tensor):
        return NotImplemented
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.numel():
        return _empty_tensor, (tensor.shape, tensor.dtype)
    # Strides are kept where that is cheap, so that a batch is the same with and without workers.
    if _extent(tensor) > 4 * tensor.numel():
        tensor = tensor.clone()
    data = tensor.as_strided((_extent(tensor),), (1,)).view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(data), tensor.dtype, tuple(tensor.shape), tensor.stride())


def _extent(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _tensor(
    buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype)
    if isinstance(buffer, bytearray):  # It came inline, without torch's alignment.
        flat = flat.clone()
    return flat.as_strided(shape, strides)


def _empty_tensor(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


class Shipment:
    """Carries a value to workers. Spawned ones share one copy of its arrays, outside /dev/shm.

    It is pickled while a process is being spawned, the only time at which locks and shared values
    allow it. Python's own pipe would block for ever on a large value if the child failed to start.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._slot = Slot()
        self._writer = Writer(self._slot)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Arrival, (self._slot, pack(self.value, self._writer, _DatasetPickler))


class _Arrival:
    def __init__(self, slot: Slot, spans: list[Span]) -> None:
        self._slot, self._spans = slot, spans

    @property
    def value(self) -> Any:
        # Copy on write, as after a fork.
        mapping = mmap.mmap(self._slot.descriptor, 0, access=mmap.ACCESS_COPY)
        return unpack(np.frombuffer(mapping, np.uint8), self._spans)


class _DatasetPickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            return _reduce_mapped(value)
        if is_plain(value) and value.is_shared():
            return NotImplemented  # Its owner wants writes to be seen on both sides.
        return _reduce_tensor(value)


def _reduce_mapped(array: np.ndarray[Any, Any]) -> Any:
    """Pickle a `numpy.memmap`, or any view of one, as its place in the file."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.filename and array.size):
        return NotImplemented
    mode = "r+" if root.mode == "w+" else root.mode  # Opening with "w+" would erase the file.
    view = array.shape, array.dtype, array.ctypes.data - root.ctypes.data, array.strides
    return _mapped, (type(array), root.filename, mode, root.offset, root.nbytes, *view)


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
