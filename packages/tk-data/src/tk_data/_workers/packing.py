"""Pickling through a slot, which leaves large tensors and arrays where they are."""

import io
import pickle
from typing import Any

import torch

from tk_data._reading.collate import allocate_private, is_plain
from tk_data._workers.slots import LARGE, Bytes, Span, Writer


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
        return reduce_tensor(value)


def reduce_tensor(tensor: Any) -> Any:
    """Pickle a tensor as its own elements; torch would take along all of a view's storage."""
    if not is_plain(tensor) or vars(tensor):
        return NotImplemented
    tensor = tensor.resolve_conj().resolve_neg()
    if not tensor.numel():
        return allocate_private, (tensor.shape, tensor.dtype)
    # Strides are kept where that is cheap, so that a batch is the same with and without workers.
    if extent(tensor) > 4 * tensor.numel():
        tensor = tensor.clone()
    data = tensor.as_strided((extent(tensor),), (1,)).view(torch.uint8).numpy()
    return tensor_from_bytes, (
        pickle.PickleBuffer(data),
        tensor.dtype,
        tuple(tensor.shape),
        tensor.stride(),
    )


def extent(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def tensor_from_bytes(
    buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    flat = torch.frombuffer(buffer, dtype=dtype)
    if isinstance(buffer, bytearray):  # It came inline, without torch's alignment.
        flat = flat.clone()
    return flat.as_strided(shape, strides)
