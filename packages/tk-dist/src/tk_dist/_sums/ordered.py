"""Reductions over ranks that follow the fixed tree.

Ranks add their values pairwise up the tree, and each keeps half as many elements at every level.
The results then spread back the same way. The traffic is that of a ring all-reduce. But a ring
starts each slice's sum at another rank, so there an element's bits depend on its position.

A leaf of the tree is one rank's value, or under `accumulate` one micro-batch's.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tk_dist._group import Group, as_bytes, gather_objects, rank_in, size_of, wire_device
from tk_dist._sums.schedule import Term, owned, rounds
from tk_dist._sums.tree import Bounds, Fold, subtrees_by_rank
from tk_dist._waiting.blocking import disconnect, wait_for_messages

Key = TypeVar("Key", bound=Hashable)
Messages = list[tuple[int, Tensor]]  # Each with the rank at its other end.

_TAG = 0x7470  # And up. Keeps these messages apart from any that the caller sends.
_PIECE_BYTES = 2**25  # Exchanged at once. Bounds the scratch memory, and fits one of DDP's buckets.


class Combine(Protocol):
    def __call__(self, left: Tensor, right: Tensor, /, *, out: Tensor) -> Tensor: ...


def one_each(group: Group) -> Bounds:
    """Return the bounds of a sum in which each rank has one leaf."""
    return range(size_of(group) + 1)


def widen(tensor: Tensor) -> Tensor:
    """Return half-precision floats as float32, in which their sum does not overflow."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def divide(tensor: Tensor, divisor: int, *, out: Tensor) -> Tensor:
    """Divide, with bits that do not depend on where in the tensor an element lies."""
    if divisor == 1:
        out.copy_(tensor)  # Integers stay integers.
    elif tensor.is_complex():
        # Vector and scalar code round a complex quotient differently.
        torch.div(torch.view_as_real(tensor), divisor, out=torch.view_as_real(out))
    else:
        torch.div(tensor, divisor, out=out)
    return out


def add_any(left: Tensor, right: Tensor) -> Tensor:
    """Add two tensors, either of which may be sparse and coalesced. May overwrite either."""
    if left.is_sparse and right.is_sparse:
        return (left + right).coalesce()
    return right.add_(left) if left.is_sparse else left.add_(right)


def _exchange(gives: Messages, gets: Messages, group: Group, tag: int) -> None:
    on_gpu = (gets or gives)[0][1].is_cuda
    if on_gpu and "cuda:gloo" not in dist.get_backend_config(group):
        # As one batch, these run on NCCL's own stream, in line with all other collectives.
        batch = [
            dist.P2POp(op, as_bytes(tensor), group=group, group_peer=peer)
            for op, messages in ((dist.isend, gives), (dist.irecv, gets))
            for peer, tensor in messages
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return
    inbox = [(peer, torch.empty_like(t, device="cpu")) for peer, t in gets] if on_gpu else gets
    outbox = [(peer, tensor.cpu()) for peer, tensor in gives]
    try:
        works = [
            *(dist.irecv(as_bytes(t), group=group, tag=tag, group_src=r) for r, t in inbox),
            *(dist.isend(as_bytes(t), group=group, tag=tag, group_dst=r) for r, t in outbox),
        ]
        wait_for_messages(works)
    except RuntimeError:
        disconnect(group)  # Only a dead rank's partners notice. The rest would wait for this one.
        raise
    if on_gpu:
        for (_, tensor), (_, received) in zip(gets, inbox, strict=True):
            tensor.copy_(received)


def reduce_flat(
    parts: Sequence[Tensor],
    bounds: Bounds,
    group: Group = None,
    *,
    divisor: int = 1,
    combine: Combine = torch.add,
    channel: int = 0,
) -> Tensor:
    """Reduce the leaves of all ranks into `parts[0]`, and return that.

    `parts` has one flat tensor for each of this rank's subtrees, on a device from which the group
    can send. All of them are overwritten. Under gloo, sums on different channels may run at once.
    """
    result = parts[0]
    if size_of(group) == 1:
        return divide(widen(result), divisor, out=result)
    piece, tag = _PIECE_BYTES // result.itemsize, _TAG + channel
    for start in range(0, len(result), piece):
        pieces = [part[start : start + piece] for part in parts]
        _reduce_scatter(pieces, bounds, group, divisor, combine, tag)
        _all_gather(pieces[0], group, tag)
    return result


def _reduce_scatter(
    parts: Sequence[Tensor], bounds: Bounds, group: Group, divisor: int, combine: Combine, tag: int
) -> None:
    """Leave in `parts[0]` the result for the elements that this rank owns."""
    rank, size, length = rank_in(group), size_of(group), len(parts[0])
    # Partial sums of half precision are float32, also as they travel, and are rounded only once.
    wide = widen(parts[0][:0]).dtype
    sums = parts if wide == parts[0].dtype else [torch.empty_like(p, dtype=wide) for p in parts]

    def place(term: Term) -> Tensor:
        return (parts if term.untouched else sums)[term.part][term.start : term.stop]

    for sends, additions in rounds(bounds, rank, length):
        received = {
            term: (parts if term.untouched else sums)[0].new_empty(term.stop - term.start)
            for pair in additions
            for term in pair
            if term.peer != rank
        }
        if sends or received:
            gets = [(term.peer, tensor) for term, tensor in received.items()]
            _exchange([(term.peer, place(term)) for term in sends], gets, group, tag)
        for pair in additions:
            left, right = (widen(place(t) if t.peer == rank else received[t]) for t in pair)
            own = pair[0] if pair[0].peer == rank else pair[1]
            combine(left, right, out=sums[own.part][own.start : own.stop])
    result = slice(*owned(rank, range(size), length))
    divide(sums[0][result], divisor, out=parts[0][result])


def _all_gather(flat: Tensor, group: Group, tag: int) -> None:
    """Give every rank the elements that each owns, by the messages of a sum in reverse."""
    rank = rank_in(group)
    for sends, additions in reversed(rounds(one_each(group), rank, len(flat))):
        terms = [term for pair in additions for term in pair if term.peer != rank]
        gives, gets = ([(t.peer, flat[t.start : t.stop]) for t in side] for side in (terms, sends))
        _exchange(gives, gets, group, tag)


def _buckets(tensors: Mapping[Key, Tensor]) -> Iterator[list[Key]]:
    """Group the keys by dtype, into buckets of about one piece."""
    keys: dict[torch.dtype, list[Key]] = {}
    filled: dict[torch.dtype, int] = {}
    for key, tensor in tensors.items():
        dtype = tensor.dtype
        if dtype in keys and filled[dtype] + tensor.nbytes > _PIECE_BYTES:
            yield keys.pop(dtype)
            del filled[dtype]
        keys.setdefault(dtype, []).append(key)
        filled[dtype] = filled.get(dtype, 0) + tensor.nbytes
    yield from keys.values()


def reduce_dense(
    results: Mapping[Key, Tensor],
    parts: Sequence[Mapping[Key, Tensor]],
    bounds: Bounds,
    group: Group = None,
    *,
    divisor: int = 1,
    combine: Combine = torch.add,
) -> None:
    """Like `reduce_flat` for many tensors, written to `results`.

    All ranks have the same keys in `results`. A key that a part lacks adds nothing to a sum.
    """
    for keys in _buckets(results):
        targets = [results[key] for key in keys]
        lengths = [target.numel() for target in targets]
        device = wire_device(group, targets[0].device)
        flats = [targets[0].new_empty(sum(lengths), device=device) for _ in parts]
        for flat, part in zip(flats, parts, strict=True):
            for key, place in zip(keys, flat.split(lengths), strict=True):
                if key in part:
                    place.view(part[key].shape).copy_(part[key])
                else:
                    place.fill_(-0.0)  # Adding +0.0 would turn a sum of -0.0 into +0.0.
        total = reduce_flat(flats, bounds, group, divisor=divisor, combine=combine)
        for target, place in zip(targets, total.split(lengths), strict=True):
            target.copy_(place.view(target.shape))


def sparse_mean(parts: Sequence[Tensor | None], bounds: Bounds, group: Group = None) -> Tensor:
    """Return the mean of sparse leaves. Every rank receives every part, as in stock DDP."""
    own = [None if part is None else part.coalesce() for part in parts]
    fold = Fold(bounds[-1], _add_optional)
    subtrees = subtrees_by_rank(bounds)
    for spans, values in zip(subtrees, gather_objects(own, group), strict=True):
        for span, value in zip(spans, values, strict=True):
            fold.push(span, None if value is None else widen(value))
    total = fold.values[0]
    assert total is not None
    return (total / bounds[-1]).coalesce()


def _add_optional(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return add_any(left, right)
