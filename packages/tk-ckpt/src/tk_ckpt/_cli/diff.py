"""Comparing two checkpoints, bit by bit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tk_ckpt._base.tensors import memory
from tk_ckpt._base.tree import label, listing
from tk_ckpt._format.compare import CompareTensors, differences
from tk_ckpt._format.manifest import ABSENT, IMPLICIT, Manifest
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.reader import Reader, with_newest
from tk_ckpt._storage import Location


class Difference(NamedTuple):
    entry: str
    place: str  # Such as "model/fc.weight", or "rng/torch (rank 1)".
    how: str


Result = tuple[int, int, list[Difference]]  # The two steps, and what differs.


def diff(a: Location, b: Location, only: Sequence[str] = ()) -> Result:
    """Compare the entries of two checkpoints, or of the newest in two folders, and verify both.

    Steps, metrics and the way in which tensors are sharded do not count.
    """
    return with_newest(a, lambda left: with_newest(b, lambda right: _diff(left, right, only)))


def _diff(left: Reader, right: Reader, only: Sequence[str]) -> Result:
    a, b = left.manifest, right.manifest
    names = list(a.entries | b.entries)
    if unknown := [name for name in only if name not in names]:
        raise ValueError(
            f"Neither checkpoint has the entry {listing(map(repr, unknown))}. "
            f"They have: {listing(names, 20)}."
        )

    def compare(x: Stored, y: Stored) -> str | None:
        first, second = left.request(x), right.request(y)
        left.read()
        right.read()
        return _compare_tensors(first, second)

    found = []
    for name in dict.fromkeys(only or names):
        if name not in a.entries or name not in b.entries:
            side = "first" if name in a.entries else "second"
            found.append(Difference(name, name, f"only in the {side}"))
            continue
        by_rank = a.varies(name) or b.varies(name)
        if by_rank and a.world_size != b.world_size:
            how = f"differs by rank, with world size {a.world_size} vs {b.world_size}"
            found.append(Difference(name, name, how))
            continue
        for rank in range(a.world_size if by_rank else 1):
            suffix = f" (rank {rank})" if by_rank else ""
            for at, how in differences(a.value(name, rank), b.value(name, rank), (name,), compare):
                found.append(Difference(name, label(at) + suffix, how))
        if (a.version, a.world_size) == (b.version, b.world_size):  # Versions save other ones.
            found += _attribute_differences(a, b, name, compare)
    left.verify_rest()
    right.verify_rest()
    return a.step, b.step, found


def _attribute_differences(
    a: Manifest, b: Manifest, entry: str, compare: CompareTensors
) -> Iterator[Difference]:
    """Compare the state that was saved beside the state dicts, such as a metric's sums."""

    def attributes(manifest: Manifest, rank: int) -> dict[tuple[str, str], Any]:
        return {
            (place, path): value
            for holder in (entry, IMPLICIT)
            for place, note in manifest.notes(holder, rank).items()
            if f"{place}/".startswith(f"{entry}/")
            for path, value in note.get("attributes", {}).items()
        }

    for rank in range(a.world_size):
        left, right = attributes(a, rank), attributes(b, rank)
        suffix = f" (rank {rank})" if a.world_size > 1 else ""
        for place in left | right:
            x, y = left.get(place, ABSENT), right.get(place, ABSENT)
            for at, how in differences(x, y, place, compare):
                yield Difference(entry, label(at) + suffix, how)


def _compare_tensors(a: torch.Tensor, b: torch.Tensor) -> str | None:
    x, y = (np.frombuffer(memory(t), np.uint8).reshape(-1, t.itemsize) for t in (a, b))
    if np.array_equal(x, y):
        return None
    unequal = torch.from_numpy((x != y).any(axis=1))
    how = f"{int(unequal.sum())} of {a.numel()} elements differ"
    if a.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        return how
    gaps = a.view(-1)[unequal].double() - b.view(-1)[unequal].double()
    return f"{how}, by up to {gaps.abs().max():.3g}"
