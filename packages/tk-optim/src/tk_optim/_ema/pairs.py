"""Pairing a model's tensors with their averages, once rather than at every update."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from tk_optim import _torch
from tk_optim._modules import is_fsdp, reshard, walk
from tk_optim._tensors import local, mesh_of


class Watch:
    """Notices when a tensor or submodule of some models is replaced, moved, cast or resized.

    It spares an update the walk through both models, which takes longer than a GPU's arithmetic.
    """

    def __init__(self, *models: nn.Module) -> None:
        modules = [module for model in models for module in model.modules()]
        self._units = list(filter(is_fsdp, modules))
        self._values = [
            registry.values()
            for module in modules
            for registry in (
                _torch.own_parameters(module),
                _torch.own_buffers(module),
                _torch.own_modules(module),
            )
        ]
        self._contents = list(chain.from_iterable(self._values))
        tensors = [item for item in self._contents if isinstance(item, Tensor)]
        self._plain = [tensor for tensor in tensors if _has_address(tensor)]
        self._others = [tensor for tensor in tensors if not _has_address(tensor)]
        self._description = self._describe()

    def changed(self) -> bool:
        reshard(self._units)
        contents = list(chain.from_iterable(self._values))
        return not (
            len(contents) == len(self._contents)
            and all(map(is_, contents, self._contents))
            and self._describe() == self._description
        )

    def _describe(self) -> list[object]:
        # A move or a cast changes the address, which is four times quicker to read.
        return [
            *map(Tensor.data_ptr, self._plain),
            *map(attrgetter("dtype", "device", "shape"), self._others),
        ]


def _has_address(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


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

    def put(self, tensor: Tensor) -> None:
        self.registry[self.key] = tensor


def slots(model: nn.Module) -> dict[str, Slot]:
    """Return the slots by unwrapped name, in the order of `state_dict()`. Some hold `None`."""
    found = {}
    for prefix, module in walk(model):
        for key, _ in _torch.own_parameters(module).items():  # A ScriptModule's is not iterable.
            found[prefix + key] = Slot(_torch.own_parameters(module), key, False, True)
        for key, _ in _torch.own_buffers(module).items():
            is_saved = key not in _torch.non_persistent_buffers(module)
            found[prefix + key] = Slot(_torch.own_buffers(module), key, True, is_saved)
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
