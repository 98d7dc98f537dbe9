"""The parameters and buffers in `state`, and small samples of them that show a change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from tk_ckpt._base.tensors import dim_order, local, memory
from tk_ckpt._format.manifest import checksum
from tk_ckpt._state.objects import is_stateful, walk
from tk_ckpt._torch import local_address

# An entry's name, and the dict and key of a tensor in it. A script may put another tensor there.
Slot = tuple[str, Mapping[Any, Any], Any]
Sample = list[tuple[str, torch.Tensor]]  # Tensors, each with its entry's name.

_SAMPLE_SIZE = 64


class Weights:
    """Make one just after the state dicts were taken, when FSDP2's parameters are its shards."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        values = [(place[0], value) for place, value in walk(state)]
        self.state, self.objects = state, [pair for pair in values if is_stateful(pair[1])]
        self.modules: list[nn.Module] = []
        self.replicated: list[tuple[str, DistributedDataParallel]] = []
        self.parameters: list[Slot] = []
        self.buffers: list[Slot] = []
        self._seen: set[int] = set()
        found = list(self.objects)
        for entry, obj in self.objects:  # A trainer with a state dict of its own holds the model.
            if not isinstance(obj, nn.Module | Optimizer):
                found += [(entry, value) for value in getattr(obj, "__dict__", {}).values()]
        for entry, obj in found:
            if isinstance(obj, nn.Module):
                self._add_module(entry, obj)
        self.optimizers = [obj for _, obj in found if isinstance(obj, Optimizer)]
        for entry, obj in values + found:
            groups = obj.param_groups if isinstance(obj, Optimizer) else [{"params": [obj]}]
            for tensor in (tensor for group in groups for tensor in group["params"]):
                # A loss that a meter holds requires a gradient too, but is no leaf.
                trained = isinstance(tensor, torch.Tensor) and tensor.requires_grad
                if trained and tensor.is_leaf and self._new(tensor):
                    self.parameters.append((entry, {0: tensor}, 0))

    def _new(self, obj: object) -> bool:
        if obj is None or id(obj) in self._seen:
            return False
        self._seen.add(id(obj))
        return True

    def _add_module(self, entry: str, root: nn.Module) -> None:
        queue: list[Any] = [root]  # `modules()` takes several times as long, to build names.
        for module in filter(self._new, queue):
            self.modules.append(module)
            queue += module._modules.values()
            if isinstance(module, DistributedDataParallel):
                self.replicated.append((entry, module))
            for key, tensor in (held := module._parameters).items():
                if self._new(tensor):
                    # FSDP2 puts whole parameters in place of its shards during a step.
                    fixed = type(tensor) is not nn.Parameter or type(held) is not dict
                    self.parameters.append((entry, {key: tensor} if fixed else held, key))
            for key, tensor in (held := module._buffers).items():
                self.buffers.append((entry, held if type(held) is dict else {key: tensor}, key))

    def trained(self) -> list[Slot]:
        return [slot for slot in self.parameters if slot[1][slot[2]].requires_grad]


def address(tensor: Any) -> int:
    """Return where this rank's part of a dense tensor begins, or 0 for anything else."""
    try:
        return local_address(tensor)
    except (AttributeError, RuntimeError, ValueError):  # No tensor, a sparse one or a lazy one.
        return 0


def evenly(slots: list[Slot], most: int) -> list[Slot]:
    count = min(most, len(slots))
    return [slots[-1 - index * len(slots) // count] for index in reversed(range(count))]


class Sampler:
    """Copies 64 values of each tensor, on its own device and without waiting for that.

    Values that are `spread` over a tensor see more. Neighbouring ones are quicker to copy.
    """

    def __init__(self, slots: list[Slot], *, spread: bool) -> None:
        self._slots, self._spread = slots, spread
        self._addresses: list[int] = []
        self._views: dict[int, torch.Tensor | None] = {}
        self._groups: dict[tuple[str, torch.device, torch.dtype], list[torch.Tensor]] = {}

    def take(self) -> Sample:
        addresses = [address(holder.get(key)) for _, holder, key in self._slots]
        if addresses != self._addresses:
            known, self._views, self._groups = self._views, {}, {}
            for (entry, holder, key), at in zip(self._slots, addresses, strict=True):
                view = known[at] if at in known else self._view(holder[key]) if at else None
                if view is not None:  # It keeps its memory, so no other tensor gets the address.
                    self._views[at] = view
                    self._groups.setdefault((entry, view.device, view.dtype), []).append(view)
            self._addresses = addresses
        return [(key[0], torch.cat(views)) for key, views in self._groups.items()]

    def _view(self, tensor: torch.Tensor) -> torch.Tensor | None:
        data = local(tensor).detach()
        data = data.permute(order) if (order := dim_order(data)) else data
        if type(data) is not torch.Tensor or data.is_quantized or not data.is_contiguous():
            return None
        data = data.view(-1)
        if self._spread:  # An odd stride does not stay in one column.
            return data[:: max(len(data) // _SAMPLE_SIZE - 1, 0) | 1][:_SAMPLE_SIZE]
        return data[max(len(data) - _SAMPLE_SIZE, 0) // 2 :][:_SAMPLE_SIZE]


def fingerprints(sample: Sample) -> dict[str, str]:
    """Return a checksum for each entry. It waits for any device that the sample is on."""
    sums: dict[str, str] = {}
    for entry, values in sample:
        on_host = values.cpu()
        sums[entry] = checksum(sums.get(entry, "").encode() + bytes(memory(on_host)))
    return sums
