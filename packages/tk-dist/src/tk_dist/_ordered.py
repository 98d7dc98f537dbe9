"""Reductions over ranks that follow the fixed tree.

Each rank owns a slice of the elements. It is sent that slice by all ranks, combines the copies
along the tree, and sends the result back. That is a ring all-reduce's traffic, but where a ring
starts each slice's sum at another rank, here an element's position has no effect on its bits.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ._group import Group, as_bytes, gather_objects, rank_in, size_of, wire_device
from ._tree import Fold, subtrees_by_rank

Key = TypeVar("Key", bound=Hashable)
Combine = Callable[[Tensor, Tensor], Tensor]  # May overwrite its first argument.


def _piece_bytes(device: torch.device) -> int:
    """Return how much to exchange at once, which bounds the scratch memory."""
    return 2**23 if device.type == "cpu" else 2**26


def widen(tensor: Tensor) -> Tensor:
    """Return half-precision floats as float32, in which their sum does not overflow."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def divide(tensor: Tensor, divisor: int) -> Tensor:
    """Divide in place, with bits that do not depend on where in the tensor an element lies."""
    if divisor != 1:
        # Vector and scalar code round a complex quotient differently.
        (torch.view_as_real(tensor) if tensor.is_complex() else tensor).div_(divisor)
    return tensor


def add_any(left: Tensor, right: Tensor) -> Tensor:
    """Add two tensors, either of which may be sparse and coalesced. May overwrite either."""
    if left.is_sparse and right.is_sparse:
        return (left + right).coalesce()
    return right.add_(left) if left.is_sparse else left.add_(right)


def _exchange(
    into: Tensor, gets: list[int], source: Tensor, gives: list[int], group: Group
) -> None:
    """Send `gives[r]` elements of `source` to each rank r, and receive `gets[r]` from it."""
    width = source.itemsize
    dist.all_to_all_single(
        as_bytes(into),
        as_bytes(source),
        [length * width for length in gets],
        [length * width for length in gives],
        group,
        async_op=True,  # Keeps NCCL on its own stream, in line with all other collectives.
    ).wait()


def reduce_flat(
    parts: Sequence[Tensor],
    count: int,
    group: Group = None,
    *,
    divisor: int = 1,
    combine: Combine = Tensor.add_,
) -> Tensor:
    """Reduce the `count` leaves of all ranks into `parts[0]`, and return that.

    `parts` has one flat tensor for each of this rank's subtrees, on a device that can send.
    """
    rank, size = rank_in(group), size_of(group)
    result = parts[0]
    if size == 1:
        return result.copy_(divide(widen(result), divisor))
    subtrees = subtrees_by_rank(count, size)
    # In turn t, the ranks that have more than t subtrees send one.
    turns = range(max(map(len, subtrees)))
    spans = [own[turn] for turn in turns for own in subtrees if turn < len(own)]
    piece = min(len(result), _piece_bytes(result.device) // result.itemsize)
    scratch = result.new_empty(len(spans) * -(-piece // size))

    for start in range(0, len(result), piece or 1):
        pieces = [part[start : start + piece] for part in parts]
        each, extra = divmod(len(pieces[0]), size)
        slices = [each + (owner < extra) for owner in range(size)]
        mine = slices[rank]
        rows = scratch[: len(spans) * mine].view(len(spans), mine)
        filled = 0
        for turn in turns:
            gets = [mine if turn < len(own) else 0 for own in subtrees]
            into = scratch[filled : filled + sum(gets)]
            filled += len(into)
            if turn < len(pieces):
                _exchange(into, gets, pieces[turn], slices, group)
            else:
                _exchange(into, gets, result[:0], [0] * size, group)

        fold = Fold(count, combine)
        for span, row in sorted(zip(spans, rows, strict=True), key=lambda pair: pair[0]):
            fold.push(span, widen(row))
        rows[0] = divide(fold.values[0], divisor)
        rows[1:size] = rows[0]
        _exchange(pieces[0], slices, scratch[: size * mine], [mine] * size, group)
    return result


def _buckets(tensors: Mapping[Key, Tensor], group: Group) -> Iterator[list[Key]]:
    """Group the keys by dtype, into buckets of about one piece."""
    limit = _piece_bytes(wire_device(group))
    keys: dict[torch.dtype, list[Key]] = {}
    filled: dict[torch.dtype, int] = {}
    for key, tensor in tensors.items():
        dtype = tensor.dtype
        if dtype in keys and filled[dtype] + tensor.nbytes > limit:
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
    for keys in _buckets(results, group):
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
