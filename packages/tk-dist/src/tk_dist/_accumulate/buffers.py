"""A model's buffers during one step of `accumulate`."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tk_dist._accumulate.plan import Plan
from tk_dist._group import all_same, as_integers, gather_objects, rank_in
from tk_dist._meshes.dtensors import is_sharded
from tk_dist._sums.arithmetic import divide, widen
from tk_dist._sums.ordered import reduce_dense
from tk_dist._torch import own_buffers

Values = dict[str, Tensor]  # By the buffer's name.


class _Slot(NamedTuple):
    module: nn.Module
    attribute: str
    tensor: Tensor
    start: Tensor  # A copy from before the step.


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _differ(pairs: Sequence[tuple[Tensor, Tensor]]) -> list[bool]:
    """Tell which pairs differ in any bit. This waits for the GPU once, not once for each pair."""
    pairs = [(as_integers(a), as_integers(b)) for a, b in pairs]
    on_gpu = [(a != b).any() for a, b in pairs if not a.is_cpu]
    flags = iter(
        torch.stack([flag.to(on_gpu[0].device) for flag in on_gpu]).tolist() if on_gpu else ()
    )
    return [not torch.equal(a, b) if a.is_cpu else next(flags) for a, b in pairs]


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

    @property
    def changed(self) -> bool:
        return bool(self._changes or self._firsts)

    def take(self, *, keep: bool) -> Values:
        """Reset the buffers to the start of the step. If `keep`, return the floats that changed."""
        current = {}
        for name, slot in list(self._slots.items()):
            now = own_buffers(slot.module).get(slot.attribute)
            if now is None or (now.shape, now.dtype) != (slot.start.shape, slot.start.dtype):
                # A cache that grew. Its module remembers the new size, so it cannot be reset.
                del self._slots[name]
            else:
                current[name] = now
        # Compared by value, since BatchNorm's kernels do not advance the version counter.
        differ = _differ([(now, self._slots[name].start) for name, now in current.items()])
        changed = {name: current[name].clone() for name in itertools.compress(current, differ)}
        for name in changed:
            self._write(name, self._slots[name].start)
        if not keep:
            return {}
        floats = {name: widen(value) for name, value in changed.items() if _is_float(value)}
        self._changes.update(floats.keys())
        self._firsts = {n: v for n, v in changed.items() if n not in floats} | self._firsts
        return floats

    def finish(self, parts: Sequence[Values], plan: Plan) -> None:
        """Set the buffers from all micro-batches. `parts` has the sums of this rank's subtrees."""
        changes, owners = self._all_changes(plan)
        names, group = sorted([*changes, *owners]), plan.group
        # Only the owner adds an integer buffer to the sum, so every rank gets the owner's value.
        owned = {n: self._firsts[n] for n, owner in owners.items() if owner == rank_in(group)}
        totals = {name: torch.empty_like(widen(self._slots[name].start)) for name in names}
        reduce_dense(totals, [parts[0] | owned, *parts[1:]], plan.bounds, group)
        for name, total in totals.items():
            if name in changes:
                if unchanged := plan.counted - changes[name]:
                    total += widen(self._slots[name].start) * unchanged
                divide(total, plan.counted, out=total)
            self._write(name, total)

    def _all_changes(self, plan: Plan) -> tuple[Counter[str], dict[str, int]]:
        """Count the changes to each float. Find the first rank that changed each other buffer."""
        shapes = {name: tuple(slot.start.shape) for name, slot in self._slots.items()}
        share = len(plan.indices)
        skips = {name: share - times for name, times in self._changes.items()}
        own = [(n, skips.get(n), shapes.get(n)) for n in sorted([*self._changes, *self._firsts])]
        # Usually every micro-batch changes the same buffers, and a digest shows that.
        if all_same(own, plan.group) and all(shape is not None for _, _, shape in own):
            totals = Counter({name: plan.count - each * plan.size for name, each in skips.items()})
            return totals, dict.fromkeys(self._firsts, 0)

        ranks = gather_objects((self._changes, list(self._firsts), shapes), plan.group)
        changes: Counter[str] = Counter()
        owners: dict[str, int] = {}
        for rank, (their_changes, their_firsts, _) in enumerate(ranks):
            changes += their_changes
            owners = dict.fromkeys(their_firsts, rank) | owners
        for name in sorted([*changes, *owners]):
            found = [their_shapes.get(name) for _, _, their_shapes in ranks]
            if None in found or len(set(found)) > 1:
                raise ValueError(
                    f"accumulate cannot combine the buffer {name!r}, whose shape differs between "
                    "micro-batches or ranks. Register it at its largest shape, and write into it."
                )
        return changes, owners

    def _write(self, name: str, value: Tensor) -> None:
        slot = self._slots[name]
        own_buffers(slot.module)[slot.attribute] = slot.tensor  # The module may have replaced it.
        slot.tensor.data.copy_(value)
