"""Reductions over ranks that follow the fixed tree.

Each rank owns a slice of the elements. All ranks send it their copy of that slice. It adds the
copies along the tree, and sends the result back. The traffic is that of a ring all-reduce. But a
ring starts each slice's sum at another rank, so there an element's bits depend on its position.

A leaf of the tree is one rank's value, or under `accumulate` one micro-batch's.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tk_dist._group import Group, as_bytes, gather_objects, rank_in, size_of, wire_device
from tk_dist._sums.tree import Fold, subtrees_by_rank
from tk_dist._waiting.blocking import wait_for_messages

Key = TypeVar("Key", bound=Hashable)
Combine = Callable[[Tensor, Tensor], Tensor]  # May overwrite its first argument.

_TAG = 0x746A  # Keeps these messages apart from any that the caller sends.
_PIECE_BYTES = 2**25  # Exchanged at once. Bounds the scratch memory, and fits one of DDP's buckets.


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


def _exchange(gives: Mapping[int, Tensor], gets: Mapping[int, Tensor], group: Group) -> None:
    """Send `gives[r]` to each rank r, and fill `gets[r]` from it."""
    some = next(iter((gets or gives).values()))
    if some.is_cuda and "cuda:gloo" not in dist.get_backend_config(group):
        into, source = (
            [as_bytes(side.get(peer, some[:0])) for peer in range(size_of(group))]
            for side in (gets, gives)
        )
        # async_op keeps NCCL on its own stream, in line with all other collectives.
        dist.all_to_all(into, source, group, async_op=True).wait()  # type: ignore[union-attr]
        return
    # gloo's all-to-all wants one flat tensor each way, which would cost two more copies.
    inbox = {
        peer: torch.empty_like(t, device="cpu") if t.is_cuda else t for peer, t in gets.items()
    }
    works = [
        *(dist.irecv(as_bytes(t), group=group, tag=_TAG, group_src=r) for r, t in inbox.items()),
        *(
            dist.isend(as_bytes(t.cpu()), group=group, tag=_TAG, group_dst=r)
            for r, t in gives.items()
        ),
    ]
    wait_for_messages(works)
    for peer, tensor in inbox.items():
        gets[peer].copy_(tensor)  # Does nothing on the CPU, where both are the same tensor.


def reduce_flat(
    parts: Sequence[Tensor],
    count: int,
    group: Group = None,
    *,
    divisor: int = 1,
    combine: Combine = Tensor.add_,
) -> Tensor:
    """Reduce the `count` leaves of all ranks into `parts[0]`, and return that.

    `parts` has one flat tensor for each of this rank's subtrees, on a device from which the group
    can send. All of them are overwritten.
    """
    rank, size = rank_in(group), size_of(group)
    result = parts[0]
    if size == 1:
        return divide(widen(result), divisor, out=result)
    peers = [peer for peer in range(size) if peer != rank]
    subtrees = subtrees_by_rank(count, size)
    incoming = [span for peer in peers for span in subtrees[peer]]
    piece = min(len(result), _PIECE_BYTES // result.itemsize)
    scratch = result.new_empty(len(incoming), -(-piece // size))

    for start in range(0, len(result), piece or 1):
        slices = [part[start : start + piece].tensor_split(size) for part in parts]
        mine = slices[0][rank]
        rows = dict(zip(incoming, scratch[:, : len(mine)], strict=True))
        # In turn t, the ranks that have more than t subtrees send one.
        for turn in range(max(map(len, subtrees))):
            gives = {peer: slices[turn][peer] for peer in peers if turn < len(parts)}
            gets = {
                peer: rows[subtrees[peer][turn]] for peer in peers if turn < len(subtrees[peer])
            }
            _exchange(gives, gets, group)
        rows |= {span: own[rank] for span, own in zip(subtrees[rank], slices, strict=True)}

        fold = Fold(count, combine)
        for span in sorted(rows):
            fold.push(span, widen(rows[span]))
        divide(fold.values[0], divisor, out=mine)
        _exchange(dict.fromkeys(peers, mine), {peer: slices[0][peer] for peer in peers}, group)
    return result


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
    count: int,
    group: Group = None,
    *,
    divisor: int = 1,
    combine: Combine = Tensor.add_,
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
        total = reduce_flat(flats, count, group, divisor=divisor, combine=combine)
        for target, place in zip(targets, total.split(lengths), strict=True):
            target.copy_(place.view(target.shape))


def sparse_mean(parts: Sequence[Tensor | None], count: int, group: Group = None) -> Tensor:
    """Return the mean of sparse leaves. Every rank receives every part, as in stock DDP."""
    own = [None if part is None else part.coalesce() for part in parts]
    fold = Fold(count, _add_optional)
    subtrees = subtrees_by_rank(count, size_of(group))
    for spans, values in zip(subtrees, gather_objects(own, group), strict=True):
        for span, value in zip(spans, values, strict=True):
            fold.push(span, None if value is None else widen(value))
    total = fold.values[0]
    assert total is not None
    return (total / count).coalesce()


def _add_optional(left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None or right is None:
        return right if left is None else left
    return add_any(left, right)
