"""Updating many tensors from their sources, with few kernel launches and little host work."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._common.wrappers import is_fsdp, reshard
from tk_optim._tensors import mesh_of, runs
from tk_optim._torch import local

Pair = tuple[Tensor, Tensor]  # A target and its source.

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


class Watch:
    """Notices when a tensor or submodule is added, replaced, moved or cast, so that pairs go stale.

    Walking the models at each update would take far longer than a GPU's arithmetic.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        self._units = list(filter(is_fsdp, modules))
        self._registries = [one.values() for module in modules for one in _torch.registries(module)]
        self._contents = list(chain(*self._registries))  # Kept, so that no id is used again.
        self._tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._seen = self._look()

    def changed(self) -> bool:
        reshard(self._units)
        return self._look() != self._seen

    def _look(self) -> list[object]:
        describe = attrgetter("dtype", "device", "shape")
        return [*map(id, chain(*self._registries)), *map(describe, self._tensors)]


class Pairs:
    """Targets and their sources, sorted once into batches that multi-tensor kernels take."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        alike = defaultdict(list)
        self._apart = []  # Taken one at a time, so as not to hold a second model.
        for target, source in pairs:
            if (place := _place(target)) == _place(source):
                alike[place, target.dtype, source.dtype].append((target, source))
            else:
                self._apart.append((target, source))
        self._alike = [list(map(list, zip(*batch, strict=True))) for batch in alike.values()]

    def copy(self) -> None:
        for targets, sources in self._batches():
            _torch.foreach_copy_(targets, sources)

    def lerp(self, kernel: Callable[..., object], weight: float) -> None:
        for targets, sources in self._batches():
            if targets[0].dtype == sources[0].dtype:
                kernel(targets, sources, weight)
                continue
            # `lerp` takes one dtype. Casting each tensor alone would cost a launch for each.
            for run in runs(targets, _BATCH_ELEMENTS):
                cast = list(map(torch.empty_like, targets[run]))
                _torch.foreach_copy_(cast, sources[run])
                kernel(targets[run], cast, weight)

    def _batches(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        for targets, sources in self._alike:
            # Not cached: FSDP2 sometimes replaces a DTensor's local tensor.
            yield list(map(local, targets)), list(map(local, sources))
        for target, source in self._apart:
            yield [local(target)], [matching_part(source, target)]


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return mesh_of(tensor), getattr(tensor, "placements", None), tensor.device, tensor.layout


def lerp_around_infinities(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Average the finite elements and copy the others. `lerp` makes NaN of a mask's `-inf`."""
    for run in runs(targets, _BATCH_ELEMENTS):
        # Concatenated, since there is no multi-tensor `where`.
        old, new = (torch.cat([t.reshape(-1) for t in side[run]]) for side in (targets, sources))
        result = torch.where(old.isfinite() & new.isfinite(), old.lerp(new, weight), new)
        parts = result.split([target.numel() for target in targets[run]])
        _torch.foreach_copy_(targets[run], list(map(Tensor.view_as, parts, targets[run])))
