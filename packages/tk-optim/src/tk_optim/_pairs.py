"""Pairing a model's tensors with their averages, once rather than at every update."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from tk_optim._modules import is_fsdp, local, mesh_of, walk

_describe = attrgetter("dtype", "device", "shape")


class Watch:
    """Notices when a tensor or submodule of some models is replaced, moved, cast or resized.

    That takes a tenth of the time of their `state_dict()`, which on a GPU is most of an update.
    """

    def __init__(self, *models: nn.Module) -> None:
        modules = [module for model in models for module in model.modules()]
        self._units: list[Any] = [module for module in modules if is_fsdp(module)]
        self.reshard()
        self._values = [
            registry.values()
            for module in modules
            for registry in (module._parameters, module._buffers, module._modules)
        ]
        self._contents = list(chain.from_iterable(self._values))
        self._tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._descriptions = list(map(_describe, self._tensors))

    def reshard(self) -> None:
        """Put back FSDP2's shards, which a forward pass with no backward leaves swapped out."""
        for unit in self._units:
            unit.reshard()

    def changed(self) -> bool:
        self.reshard()
        contents = list(chain.from_iterable(self._values))
        return not (
            len(contents) == len(self._contents)
            and all(map(is_, contents, self._contents))
            and list(map(_describe, self._tensors)) == self._descriptions
        )


@dataclass
class Slot:
    """A place in a module that holds a parameter or a buffer."""

    registry: dict[str, Any]
    key: str
    is_buffer: bool
    is_saved: bool

    @property
    def tensor(self) -> Any:
        return self.registry[self.key]


def slots(model: nn.Module) -> dict[str, Slot]:
    """Return the slots by unwrapped name, in the order of `state_dict()`. Some hold `None`."""
    found = {}
    for prefix, module in walk(model):
        for key in module._parameters:
            found[prefix + key] = Slot(module._parameters, key, False, True)
        for key in module._buffers:
            is_saved = key not in module._non_persistent_buffers_set
            found[prefix + key] = Slot(module._buffers, key, True, is_saved)
    return found


def saved_tensors(found: dict[str, Slot]) -> dict[str, Tensor]:
    return {name: s.tensor for name, s in found.items() if s.is_saved and s.tensor is not None}


def check_same_tensors(ours: dict[str, Tensor], theirs: dict[str, Any], other: str) -> None:
    problems = [f"{name} is not in {other}" for name in ours if name not in theirs]
    for name, value in theirs.items():
        if name not in ours:
            problems.append(f"{name} is only in {other}")
        elif not isinstance(value, Tensor):
            problems.append(f"{name} is a {type(value).__name__} in {other}")
        elif value.shape != ours[name].shape:
            problems.append(
                f"{name} has shape {list(ours[name].shape)}, but {list(value.shape)} in {other}"
            )
    if problems:
        more = f"; and {len(problems) - 6} more" if len(problems) > 6 else ""
        raise ValueError(
            f"The EMA's module does not match {other}: {'; '.join(problems[:6])}{more}. "
            "Make the EMA once the model has its final layers."
        )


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
    """Targets and their sources, sorted into those that multi-tensor kernels take and the rest."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._batches: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._unlike = []
        for target, source in pairs:
            if (kind := _kind(target)) == _kind(source):
                self._batches[kind][0].append(target)
                self._batches[kind][1].append(source)
            else:
                self._unlike.append((target, source))

    def apply(self, kernel: Callable[..., Any], *arguments: float) -> None:
        for (mesh, *_), (targets, sources) in self._batches.items():
            if mesh is not None:  # Not kept: FSDP2 replaces a DTensor's local tensor at times.
                targets, sources = list(map(local, targets)), list(map(local, sources))
            kernel(targets, sources, *arguments)
        for target, source in self._unlike:  # One at a time, so as not to hold a second model.
            kernel([local(target)], [matching_part(source, target)], *arguments)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return mesh_of(tensor), getattr(tensor, "placements", None), tensor.device, tensor.dtype


def lerp_around_infinities(targets: list[Tensor], sources: list[Tensor], weight: float) -> None:
    """Average the finite elements and copy the others. `lerp` makes NaN of a mask's `-inf`."""
    for target, source in zip(targets, sources, strict=True):
        finite = target.isfinite() & source.isfinite()
        torch.where(finite, target.lerp(source, weight), source, out=target)
