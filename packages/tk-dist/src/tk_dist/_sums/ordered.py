"""Reductions over ranks that follow the fixed tree.

Ranks add their values pairwise up the tree, and each keeps half as many elements at every level.
The results then spread back the same way. The traffic is that of a ring all-reduce. But a ring
starts each slice's sum at another rank, so there an element's bits depend on its position.

A leaf of the tree is one rank's value, or under `accumulate` one micro-batch's.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tk_dist._group import Group, gather_objects, wire_device
from tk_dist._sums.arithmetic import add_any, widen
from tk_dist._sums.tree import Bounds, Fold, subtrees_by_rank
from tk_dist._sums.workspace import Combine, Workspace
from tk_dist._torch import copy_each

Key = TypeVar("Key", bound=Hashable)


def _buckets(tensors: Mapping[Key, Tensor], most: int) -> Iterator[list[Key]]:
    """Group the keys by dtype, into buckets of at most that many bytes, or of one tensor."""
    keys: dict[torch.dtype, list[Key]] = {}
    filled: dict[torch.dtype, int] = {}
    for key, tensor in tensors.items():
        dtype = tensor.dtype
        if dtype in keys and filled[dtype] + tensor.nbytes > most:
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
    workspace: Workspace | None = None,
) -> None:
    """Like `Workspace.reduce` for many tensors, written to `results`.

    All ranks have the same keys in `results`. A key that a part lacks adds nothing to a sum.
    """
    workspace = workspace or Workspace(group)
    for keys in _buckets(results, workspace.piece_bytes):
        targets = [results[key] for key in keys]
        lengths = [target.numel() for target in targets]
        like = targets[0].new_empty(0, device=wire_device(group, targets[0].device))
        # One huge tensor must not leave a workspace of its size behind.
        space = workspace if targets[0].nbytes <= workspace.piece_bytes else Workspace(group)
        flats = [space.buffer(("part", n), sum(lengths), like) for n in range(len(parts))]
        places = [
            [piece.view(t.shape) for piece, t in zip(flat.split(lengths), targets, strict=True)]
            for flat in flats
        ]
        for views, part in zip(places, parts, strict=True):
            present = {key: view for key, view in zip(keys, views, strict=True) if key in part}
            copy_each(list(present.values()), [part[key] for key in present])
            for key, view in zip(keys, views, strict=True):
                if key not in part:
                    view.fill_(-0.0)  # Adding +0.0 would turn a sum of -0.0 into +0.0.
        space.reduce(flats, bounds, divisor=divisor, combine=combine)
        copy_each(targets, places[0])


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
