"""Updating many tensors from their sources with few kernel launches."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tk_optim import _torch
from tk_optim._tensors import local, mesh_of, runs

Pair = tuple[Tensor, Tensor]  # A target and its source.
Lerp = Callable[[list[Tensor], list[Tensor], float], Any]

# The most elements that are cast or concatenated at once, which bounds the extra memory.
_BATCH_ELEMENTS = 2**23


def matching_part(source: Any, target: Any) -> Tensor:
    """Return the elements of `source` that correspond to `local(target)`, in its dtype."""
    if mesh_of(target) is None:
        source = source if mesh_of(source) is None else source.full_tensor()
    else:
        from torch.distributed.tensor import DTensor

        if mesh_of(source) is None:  # Taken as replicated, so cutting it needs no collective.
            source = DTensor.from_local(source, target.device_mesh)
        if source.placements != target.placements:
            source = source.redistribute(placements=target.placements)
    return local(source).to(local(target).device, target.dtype)


class Pairs:
    """Targets and their sources, sorted once into batches that multi-tensor kernels take."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        alike = defaultdict(list)
        self._apart = []  # On different devices, or sharded differently.
        for target, source in pairs:
            if (place := _place(target)) == _place(source):
                alike[place, target.dtype, source.dtype].append((target, source))
            else:
                self._apart.append((target, source))
        self._batches = [_Batch(batch) for batch in alike.values()]

    def copy(self) -> None:
        for batch in self._batches:
            _torch.foreach_copy_(*batch.tensors())
        for target, source in self._apart:
            local(target).copy_(matching_part(source, target))

    def lerp(self, kernel: Lerp, weight: float) -> None:
        for batch in self._batches:
            batch.lerp(kernel, weight)
        for target, source in self._apart:  # One at a time, so as not to hold a second model.
            kernel([local(target)], [matching_part(source, target)], weight)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return mesh_of(tensor), getattr(tensor, "placements", None), tensor.device, tensor.layout


class _Batch:
    """Pairs on one device, whose targets have one dtype and whose sources have one."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._targets, self._sources = map(list, zip(*pairs, strict=True))
        self._is_sharded = mesh_of(self._targets[0]) is not None
        self._needs_cast = self._targets[0].dtype != self._sources[0].dtype
        self._stages: list[tuple[slice, list[Tensor] | None]] = []

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        if self._is_sharded:  # Not cached: FSDP2 sometimes replaces a DTensor's local tensor.
            return list(map(local, self._targets)), list(map(local, self._sources))
        return self._targets, self._sources

    def lerp(self, kernel: Lerp, weight: float) -> None:
        targets, sources = self.tensors()
        if not self._needs_cast:
            kernel(targets, sources, weight)
            return
        # `lerp` takes one dtype. Casting each tensor alone would cost a launch for each.
        self._stages = self._stages or _stages(targets)
        for run, scratch in self._stages:
            if scratch is None:
                kernel(targets[run], [sources[run.start].to(targets[0].dtype)], weight)
            else:
                _torch.foreach_copy_(scratch, sources[run])
                kernel(targets[run], scratch, weight)


@torch.inference_mode(False)  # The scratch memory lasts, so it must be writable in any mode.
def _stages(targets: list[Tensor]) -> list[tuple[slice, list[Tensor] | None]]:
    """Return runs of targets, each with lookalikes in one scratch buffer unless it is too large."""
    total = sum(target.numel() for target in targets)
    memory = targets[0].new_empty(min(total, _BATCH_ELEMENTS))
    stages: list[tuple[slice, list[Tensor] | None]] = []
    for run in runs(targets, _BATCH_ELEMENTS):
        sizes = [target.numel() for target in targets[run]]
        if sum(sizes) > len(memory):
            stages.append((run, None))
            continue
        views = [
            part.as_strided(target.shape, torch.empty_like(target, device="meta").stride())
            for part, target in zip(memory[: sum(sizes)].split(sizes), targets[run], strict=True)
        ]
        stages.append((run, views))
    return stages


def lerp_around_infinities(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Average the finite elements and copy the others. `lerp` makes NaN of a mask's `-inf`."""
    for run in runs(targets, _BATCH_ELEMENTS):
        # Concatenated, since there is no multi-tensor `where`.
        old, new = (torch.cat([t.reshape(-1) for t in side[run]]) for side in (targets, sources))
        result = torch.where(old.isfinite() & new.isfinite(), old.lerp(new, weight), new)
        parts = result.split([target.numel() for target in targets[run]])
        _torch.foreach_copy_(targets[run], list(map(Tensor.view_as, parts, targets[run])))
