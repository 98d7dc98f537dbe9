"""Copies to a GPU that overlap with the model's work."""

import functools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple, TypeVar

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


class Moving(NamedTuple):
    """A batch whose tensors are valid once `events` have passed."""

    batch: Any
    tensors: list[torch.Tensor]
    events: list[torch.cuda.Event]


class Transfer:
    """Moves batches in two halves, `start` and `finish`. In between, a side stream copies."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream = _copy_stream(device) if device and device.type == "cuda" else None
        self._in_flight: list[tuple[Any, torch.cuda.Event]] = []  # With the batch that is read.

    def start(self, batch: Any) -> Moving:
        """Begin the copy. Call `drain` before the memory of `batch` may be written again."""
        if self._device is None or self._stream is None:
            return Moving(to_device(batch, self._device) if self._device else batch, [], [])
        tensors: list[torch.Tensor] = []
        # What the side stream cannot do is done on the current one: by objects, and for tensors.
        objects_moved = tensors_moved = False

        def move(value: Any) -> Any:
            nonlocal objects_moved, tensors_moved
            if not isinstance(value, torch.Tensor):
                objects_moved = True
                return move_object(value, self._device)
            dense = value.layout is torch.strided and not value.is_nested
            if value.is_cpu and dense:
                with torch.cuda.stream(self._stream):
                    # A worker's slot is pinned already. For the rest, torch reuses pinned blocks.
                    pinned = value if value.is_pinned() else _pinned_copy(value)
                    moved = pinned.to(self._device, non_blocking=True)
            else:
                moved, tensors_moved = value.to(self._device), True
            if dense:
                tensors.append(moved)
            return moved

        moved = map_movable(batch, move)
        events = [self._stream.record_event()]
        if objects_moved or tensors_moved:
            events.append(torch.cuda.current_stream(self._device).record_event())
        # An object's own `to` may start a non-blocking copy from the worker's pinned memory.
        self._in_flight += [(batch, event) for event in events[: 1 + objects_moved]]
        return Moving(moved, tensors, events)

    def finish(self, moving: Moving) -> Any:
        """Return the batch, ready for the current stream. The host does not wait."""
        if moving.events:
            stream = torch.cuda.current_stream(self._device)
            for event in moving.events:
                stream.wait_event(event)
            for tensor in moving.tensors:
                tensor.record_stream(stream)
        return moving.batch

    def drain(self) -> None:
        """Wait for the copies that have been started, and release their CPU batches for reuse."""
        for _, event in self._in_flight:
            event.synchronize()
        self._in_flight.clear()

    def deliver(self, items: Iterable[tuple[Any, T]]) -> Generator[tuple[Any, T], None, None]:
        """Move the first of each pair. To a GPU, the copy of the next one has then begun."""
        held: list[tuple[Moving, T]] = []

        def oldest() -> tuple[Any, T]:
            moving, tag = held.pop(0)
            return self.finish(moving), tag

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


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    # pin_memory keeps the strides, so it cannot write an expanded tensor.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
