"""Copies to a GPU that overlap with the model's work."""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch

from tk_data._device.move import map_tensors, to_device


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """Give a bare `"cuda"` its index now, since each thread has a current device of its own."""
    if device is None:
        return None
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


class Moving(NamedTuple):
    batch: Any
    copies: list[torch.Tensor]
    done: torch.cuda.Event | None


class Transfer:
    """Moves batches in two halves, between which the copy runs on a side stream."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device and device.type == "cuda" else None
        self._source: tuple[Any, torch.cuda.Event] | None = None

    def start(self, batch: Any) -> Moving:
        if self._stream is None:
            return Moving(to_device(batch, self._device) if self._device else batch, [], None)
        copies = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
                return tensor.to(self._device)
            with torch.cuda.stream(self._stream):
                # A worker's slot is pinned already. For the rest, torch reuses its pinned blocks.
                pinned = tensor if tensor.is_pinned() else _pinned_copy(tensor)
                copies.append(pinned.to(self._device, non_blocking=True))
            return copies[-1]

        self.drain()
        moved = map_tensors(batch, move)
        done = self._stream.record_event()
        self._source = batch, done  # Its slot is not refilled while something refers to it.
        return Moving(moved, copies, done)

    def finish(self, moving: Moving) -> Any:
        """Return the batch, ready for the current stream. The host does not wait."""
        if moving.done is not None:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(moving.done)
            for tensor in moving.copies:
                tensor.record_stream(stream)
        return moving.batch

    def drain(self) -> None:
        """Wait for the last copy, and let go of its source."""
        if self._source is not None:
            self._source[1].synchronize()
            self._source = None

    def deliver(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        started = map(self.start, batches)
        try:
            yield from map(self.finish, one_ahead(started) if self._stream else started)
        finally:
            self.drain()


def one_ahead(items: Iterable[Any]) -> Generator[Any, None, None]:
    """Yield each item once the next has been made. An error still comes in its turn."""
    held: list[Any] = []
    try:
        for item in items:
            held.append(item)
            if len(held) == 2:
                yield held.pop(0)
    except Exception:
        yield from held
        raise
    yield from held


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    # pin_memory keeps the strides, so it cannot write an expanded tensor.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
