"""Updating many tensors from their sources with few kernel launches."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tk_optim import _torch
from tk_optim._tensors import mesh_of, runs
from tk_optim._torch import local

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
        self._apart = []  # Taken one at a time, so as not to hold a second model.
        for target, source in pairs:
            fits_scratch = target.dtype == source.dtype or local(target).numel() <= _BATCH_ELEMENTS
            if fits_scratch and (place := _place(target)) == _place(source):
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
            targets, sources = batch.tensors()
            if targets[0].dtype == sources[0].dtype:
                kernel(targets, sources, weight)
                continue
            # `lerp` takes one dtype. Casting each tensor alone would cost a launch for each.
            for run, scratch in batch.scratch:
                _torch.foreach_copy_(scratch, sources[run])
                kernel(targets[run], scratch, weight)
        for target, source in self._apart:
            kernel([local(target)], [matching_part(source, target)], weight)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return mesh_of(tensor), getattr(tensor, "placements", None), tensor.device, tensor.layout


class _Batch:
    """Pairs on one device, whose targets have one dtype and whose sources have one."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._targets, self._sources = map(list, zip(*pairs, strict=True))

    def tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        if mesh_of(self._targets[0]) is None:
            return self._targets, self._sources
        # Not cached: FSDP2 sometimes replaces a DTensor's local tensor.
        return list(map(local, self._targets)), list(map(local, self._sources))

    @functools.cached_property
    @torch.inference_mode(False)  # The memory lasts, so it must be writable in any mode.
    def scratch(self) -> list[tuple[slice, list[Tensor]]]:
        """Runs of targets, each with tensors of their shapes and strides in one shared buffer."""
        targets = self.tensors()[0]
        memory = targets[0].new_empty(min(sum(map(Tensor.numel, targets)), _BATCH_ELEMENTS))
        found = []
        for run in runs(targets, _BATCH_ELEMENTS):
            views, offset = [], 0
            for target in targets[run]:
                strides = torch.empty_like(target, device="meta").stride()
                views.append(memory.as_strided(target.shape, strides, offset))
                offset += target.numel()
            found.append((run, views))
        return found


def lerp_around_infinities(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Average the finite elements and copy the others. `lerp` makes NaN of a mask's `-inf`."""
    for run in runs(targets, _BATCH_ELEMENTS):
        # Concatenated, since there is no multi-tensor `where`.
        old, new = (torch.cat([t.reshape(-1) for t in side[run]]) for side in (targets, sources))
        result = torch.where(old.isfinite() & new.isfinite(), old.lerp(new, weight), new)
        parts = result.split([target.numel() for target in targets[run]])
        _torch.foreach_copy_(targets[run], list(map(Tensor.view_as, parts, targets[run])))
