"""Collectives that take plain values and return their result.

The ranks first tell each other what they hold. That costs a small exchange, and turns values that
do not fit together into an error on every rank instead of a hang or a wrong number.
"""

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor

from tk_dist._group import (
    as_bytes,
    broadcast_bytes,
    broadcast_object,
    gather_objects,
    get_rank,
    get_world_size,
    plain_tensors,
    wire_device,
)
from tk_dist._waiting.blocking import disconnect, wait_for_collective
from tk_dist._waiting.ranks import waiting

T = TypeVar("T")


@dataclass(frozen=True)
class Header:
    """Describes a tensor to the other ranks. Its bytes are sent afterwards."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cuda: bool


def header_or_value(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return Header(tuple(value.shape), value.dtype, value.is_cuda)
    return value


@overload
def all_gather(value: Tensor) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def all_gather(value: T) -> list[T]: ...
@plain_tensors()
def all_gather(value: Any) -> Any:
    """Return every rank's value, in rank order. Call this on every rank.

    Tensors come back concatenated, on the device of this rank's and with no autograd history.
    Their first dimension may differ or be 0, and a scalar counts as one row. Anything else, such
    as a NumPy array, is pickled and comes back as a list.

    Examples:
        >>> all_gather(torch.tensor([1, 2]))
        tensor([1, 2])
        >>> all_gather({"seen": 3})
        [{'seen': 3}]
    """
    with waiting("all_gather()"):
        return _all_gather(value)


def _all_gather(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = torch.atleast_1d(value.to_dense())
    headers = gather_objects(header_or_value(value), call="all_gather()")
    tensors = [rank for rank, header in enumerate(headers) if isinstance(header, Header)]
    if not tensors:
        return headers
    if len(tensors) < len(headers):
        raise TypeError(
            f"all_gather was given a tensor only on ranks {tensors} of {len(headers)}. "
            "On a rank with nothing to add, pass torch.empty(0)."
        )
    # A rank with no rows may not know their shape and dtype, so the other ranks decide.
    filled = [header for header in headers if header.shape[0]]
    first = filled[0] if filled else max(headers, key=lambda header: len(header.shape))
    if any((h.shape[1:], h.dtype) != (first.shape[1:], first.dtype) for h in filled):
        raise ValueError(
            "all_gather needs tensors that differ only in their first dimension, but the ranks "
            f"have {', '.join(f'{h.dtype} {list(h.shape)}' for h in headers)}."
        )

    rows = [header.shape[0] for header in headers]
    device = wire_device(home=value.device)
    padded = torch.empty(max(rows), *first.shape[1:], dtype=first.dtype, device=device)
    if value.numel():
        padded[: rows[get_rank()]] = value
    received = [padded]
    if len(rows) > 1:
        received = [torch.empty_like(padded) for _ in rows]
        if padded.numel():
            parts = [as_bytes(part) for part in received]
            wait_for_collective(dist.all_gather(parts, as_bytes(padded), async_op=True), None)
    return torch.cat([part[:n] for part, n in zip(received, rows, strict=True)]).to(value.device)


@plain_tensors()
def broadcast(value: T, src: int = 0) -> T:
    """Return the value that rank `src` passed. Call this on every rank.

    What the other ranks pass is ignored and left alone; `None` will do. A tensor on the source's
    GPU arrives on each rank's own. Anything but a tensor is pickled.

    Examples:
        >>> broadcast("runs/first")
        'runs/first'
    """
    size = get_world_size()
    if src not in range(size):
        raise ValueError(f"src={src!r} is not a rank: use 0 to {size - 1}.")
    call = f"broadcast(src={src})"
    with waiting(call):
        header = broadcast_object(header_or_value(value), src, call=call)
        if size == 1 or not isinstance(header, Header):
            return value if get_rank() == src else cast(T, header)
        home = torch.device("cuda" if header.is_cuda else "cpu")
        device = wire_device(home=home)
        if get_rank() == src:
            # A copy, as the input may be an inference tensor.
            broadcast_bytes(as_bytes(cast(Tensor, value)).to(device, copy=True), src)
            return value
        received = torch.empty(header.shape, dtype=header.dtype, device=device)
        broadcast_bytes(received, src)
        return cast(T, received.to(home))


@contextlib.contextmanager
def main_first() -> Iterator[None]:
    """Run the body on rank 0, and then on the other ranks. Enter this on every rank.

    If the body fails on rank 0, the others skip it and raise a `RuntimeError` with that traceback.
    They wait for at most the `timeout` of `init`. The body must make no collective call.

    Examples:
        >>> with main_first():
        ...     print("download, or find what rank 0 downloaded")
        download, or find what rank 0 downloaded
    """
    if get_rank() != 0:
        if failure := _hear_from_rank_0(None):
            raise RuntimeError(f"Rank 0 failed inside main_first():\n{failure}")
        yield
        return
    try:
        yield
    except KeyboardInterrupt:
        if get_world_size() > 1:
            disconnect(None)  # Telling the others would wait for any that has not come yet.
        raise
    except BaseException:
        # A lost connection must not hide the body's error.
        with contextlib.suppress(RuntimeError):
            _hear_from_rank_0(traceback.format_exc())
        raise
    _hear_from_rank_0(None)


def _hear_from_rank_0(failure: str | None) -> Any:
    with waiting("main_first()"):
        return broadcast_object(failure, 0, call="main_first()")
