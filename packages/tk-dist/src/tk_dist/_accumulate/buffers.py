"""A model's buffers during one step of `accumulate`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tk_dist._group import Group, gather_objects, rank_in
from tk_dist._sums.gradients import is_sharded
from tk_dist._sums.ordered import divide, reduce_dense, widen
from tk_dist._torch import own_buffers

Values = dict[str, Tensor]  # By the buffer's name.

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Slot(NamedTuple):
    module: nn.Module
    attribute: str
    tensor: Tensor
    start: Tensor  # A copy from before the step.


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _bits(tensor: Tensor) -> Tensor:
    """View as integers, for which a NaN equals itself."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


class StepBuffers:
    """Starts each micro-batch from the same buffer values, and combines their updates."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = {
            f"{prefix}.{name}".lstrip("."): _Slot(module, name, tensor, tensor.clone())
            for prefix, module in model.named_modules()
            for name, tensor in own_buffers(module).items()
            if tensor is not None
            and not (nn.parameter.is_lazy(tensor) or is_sharded(tensor))
            and tensor.layout == torch.strided
        }
        self._changes: Counter[str] = Counter()  # How many micro-batches changed each float.
        self._firsts: Values = {}  # Each integer buffer after the first change to it.

    def take(self) -> Values:
        """Reset the buffers to the start of the step. Return the new values of changed floats."""
        changed = {}
        for name, slot in list(self._slots.items()):
            now = own_buffers(slot.module).get(slot.attribute)
            if now is None or (now.shape, now.dtype) != (slot.start.shape, slot.start.dtype):
                # A cache that grew. Its module remembers the new size, so it cannot be reset.
                del self._slots[name]
            # Compared by value, since BatchNorm's kernels do not advance the version counter.
            elif not torch.equal(_bits(now), _bits(slot.start)):
                changed[name] = now.clone()
        for name in changed:
            self._write(name, self._slots[name].start)
        floats = {name: widen(value) for name, value in changed.items() if _is_float(value)}
        self._changes.update(floats.keys())
        self._firsts = {n: v for n, v in changed.items() if n not in floats} | self._firsts
        return floats

    def finish(self, parts: Sequence[Values], count: int, group: Group) -> None:
        """Set the buffers from all micro-batches. `parts` has the sums of this rank's subtrees."""
        shapes = {name: tuple(slot.start.shape) for name, slot in self._slots.items()}
        ranks = gather_objects((self._changes, list(self._firsts), shapes), group)
        changes: Counter[str] = Counter()
        owners: dict[str, int] = {}
        for rank, (their_changes, their_firsts, _) in enumerate(ranks):
            changes += their_changes
            owners = dict.fromkeys(their_firsts, rank) | owners
        names = sorted([*changes, *owners])
        for name in names:
            found = [their_shapes.get(name) for _, _, their_shapes in ranks]
            if None in found or len(set(found)) > 1:
                raise ValueError(
                    f"accumulate cannot combine the buffer {name!r}, whose shape differs between "
                    "micro-batches or ranks. Register it at its largest shape, and write into it."
                )

        # Only the owner adds an integer buffer to the sum, so every rank gets the owner's value.
        owned = {n: self._firsts[n] for n, owner in owners.items() if owner == rank_in(group)}
        totals = {name: torch.empty_like(widen(self._slots[name].start)) for name in names}
        reduce_dense(totals, [parts[0] | owned, *parts[1:]], count, group)
        for name, total in totals.items():
            if name in changes:
                if unchanged := count - changes[name]:
                    total += widen(self._slots[name].start) * unchanged
                divide(total, count, out=total)
            self._write(name, total)

    def _write(self, name: str, value: Tensor) -> None:
        slot = self._slots[name]
        own_buffers(slot.module)[slot.attribute] = slot.tensor  # The module may have replaced it.
        slot.tensor.data.copy_(value)
