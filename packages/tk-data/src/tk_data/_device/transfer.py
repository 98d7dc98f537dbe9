"""Copies to a GPU that overlap with the model's work."""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

import torch

from tk_data._device.move import map_movable, move_object, to_device

T = TypeVar("T")


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """Give a bare `"cuda"` its index now, since each thread has a current device of its own."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the whole process. torch caches freed memory by stream, so a new stream for each
    # epoch would reserve more and more.
    return torch.cuda.Stream(device)


class Transfer:
    """Moves batches to a device, if there is one. To a GPU, a side stream copies them."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream = _copy_stream(device) if device and device.type == "cuda" else None
        self._in_flight: list[tuple[Any, torch.cuda.Event]] = []  # With the batch that is read.

    def start(self, batch: Any) -> Callable[[], Any]:
        """Begin the copy. Call `drain` before the memory of `batch` may be written again.

        The result returns the batch, ready for the current stream. The host does not wait for it.
        """
        device, side = self._device, self._stream
        if side is None:
            moved = to_device(batch, device) if device else batch
            return lambda: moved
        tensors: list[torch.Tensor] = []
        has_objects = False

        def move(value: Any) -> Any:
            nonlocal has_objects
            if not isinstance(value, torch.Tensor):
                has_objects = True
                return move_object(value, device)
            if value.layout is not torch.strided or value.is_nested:
                return value.to(device)
            with torch.cuda.stream(side if value.is_cpu else None):
                tensors.append(_pinned(value).to(device, non_blocking=True))
            return tensors[-1]

        moved = map_movable(batch, move)
        # What the side stream could not do was done on the current one.
        events = [side.record_event(), torch.cuda.current_stream(device).record_event()]
        # An object's own `to` may start a non-blocking copy from the worker's pinned memory.
        self._in_flight += [(batch, event) for event in events[: 1 + has_objects]]

        def finish() -> Any:
            stream = torch.cuda.current_stream(device)
            for event in events:
                stream.wait_event(event)
            for tensor in tensors:
                tensor.record_stream(stream)
            return moved

        return finish

    def drain(self) -> None:
        """Wait for the copies that have been started, and release their CPU batches for reuse."""
        for _, event in self._in_flight:
            event.synchronize()
        self._in_flight.clear()

    def deliver(self, items: Iterable[tuple[Any, T]]) -> Generator[tuple[Any, T], None, None]:
        """Move the first of each pair. To a GPU, the copy of the next one has then begun."""
        held: list[tuple[Callable[[], Any], T]] = []

        def oldest() -> tuple[Any, T]:
            finish, tag = held.pop(0)
            return finish(), tag

        try:
            for batch, tag in items:
                held.append((self.start(batch), tag))
                del batch
                if self._stream is None or len(held) == 2:
                    yield oldest()
                self.drain()  # Now, since making the next batch may overwrite this one's memory.
        except Exception:
            if held:  # An error comes after the batches before it.
                yield oldest()
            raise
        finally:
            self.drain()
        if held:
            yield oldest()


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_cpu or tensor.is_pinned():  # As a worker's slot is.
        return tensor
    # pin_memory keeps the strides, so it cannot write an expanded tensor.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
