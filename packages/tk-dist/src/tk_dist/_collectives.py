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
from torch import Tensor
from torch.autograd.function import once_differentiable

from tk_dist._common.groups import check_group
from tk_dist._group import (
    Group,
    as_bytes,
    broadcast_bytes,
    broadcast_object,
    gather_objects,
    gather_rows,
    get_rank,
    get_world_size,
    plain_tensors,
    rank_in,
    wire_device,
)
from tk_dist._sums.workspace import Workspace, one_each
from tk_dist._waiting.blocking import disconnect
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
def all_gather(value: Tensor, *, grad: bool = False, group: Group = None) -> Tensor: ...  # type: ignore[overload-overlap]
@overload
def all_gather(value: T, *, group: Group = None) -> list[T]: ...
def all_gather(value: Any, *, grad: bool = False, group: Group = None) -> Any:
    """Return every rank's value, in rank order. Call this on every rank.

    Tensors come back concatenated, on the device of this rank's and with no autograd history.
    Their first dimension may differ or be 0, and a scalar counts as one row. Anything else, such
    as a NumPy array, is pickled and comes back as a list.

    `grad=True` keeps the graph, as a contrastive loss needs. The backward pass gives each rank the
    sum of all ranks' gradients for its rows, so every rank must run it. After DDP's mean, the
    gradient is that of one process with the whole batch.

    `group` has the ranks to gather from. The default is all ranks.

    Examples:
        >>> all_gather(torch.tensor([1, 2]))
        tensor([1, 2])
        >>> all_gather({"seen": 3})
        [{'seen': 3}]
    """
    check_group(group)
    if grad and not isinstance(value, Tensor):
        raise TypeError(
            f"all_gather(grad=True) takes a tensor, not a {type(value).__name__}. "
            "Gather each tensor by itself."
        )
    call = "all_gather(grad=True)" if grad else "all_gather()"
    if isinstance(value, Tensor):
        value = torch.atleast_1d(value.to_dense())
    tracked = grad and value.requires_grad and torch.is_grad_enabled()
    with waiting(call, group):
        ranks = gather_objects((header_or_value(value), tracked), group, call=call)
        headers = [header for header, _ in ranks]
        if not any(isinstance(header, Header) for header in headers):
            return headers
        joined = _concatenate(value, headers, group)
    if not any(tracked for _, tracked in ranks):
        return joined
    if not tracked:  # This rank has no rows, say. The others still need its part of the gradient.
        value = joined.new_empty(0).requires_grad_()
    start = sum(header.shape[0] for header in headers[: rank_in(group)])
    return _Gathered.apply(value, [joined], start, group)  # type: ignore[no-untyped-call]


class _Gathered(torch.autograd.Function):
    """Attaches the gathered rows to the graph of this rank's own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, joined: list[Tensor], start: int, group: Group) -> Tensor:
        ctx.start, ctx.shape, ctx.group = start, own.shape, group
        return joined[0]  # In a list, or autograd would return a view that cannot be changed.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        group = ctx.group
        with waiting("the backward pass of all_gather(grad=True)", group), plain_tensors():
            total = grad.new_empty(grad.shape, device=wire_device(group, grad.device)).copy_(grad)
            Workspace(group).reduce([total.view(-1)], one_each(group))
        own = total[ctx.start : ctx.start + ctx.shape[0]].to(grad.device, copy=True)
        return own.view(ctx.shape), None, None, None


@plain_tensors()
def _concatenate(value: Tensor, headers: list[Any], group: Group) -> Tensor:
    tensors = [rank for rank, header in enumerate(headers) if isinstance(header, Header)]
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
    device = wire_device(group, value.device)
    padded = torch.empty(max(rows), *first.shape[1:], dtype=first.dtype, device=device)
    if value.numel():
        padded[: rows[rank_in(group)]] = value
    received = gather_rows(padded, group)
    if min(rows) == max(rows):
        return received.flatten(0, 1).to(value.device).detach()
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
