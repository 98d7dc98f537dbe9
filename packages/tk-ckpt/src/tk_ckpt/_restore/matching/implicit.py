"""Pairing what was saved without being listed: attributes and gradients."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.optim import Optimizer

from tk_ckpt._base.tree import label, listing
from tk_ckpt._format.manifest import ABSENT, IMPLICIT
from tk_ckpt._format.tensor_info import as_tensor
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore.matching import resize
from tk_ckpt._restore.reading.sources import Saved
from tk_ckpt._restore.targets import DataTarget, OptimizerTarget, Target
from tk_ckpt._state.capture import Inventory
from tk_ckpt._state.implicit import attributes, gradients
from tk_ckpt._state.kinds import optimizers


class Implicit:
    """Yields a target and its saved value for each attribute and gradient.

    Args:
        resumes: Whether training goes on from a checkpoint that has the run's modes. What that
            lacks was then still as the script had set it.
    """

    def __init__(
        self, inventory: Inventory, saved: Saved, then: int, ranks: Ranks, resumes: bool
    ) -> None:
        self._inventory, self._saved, self._resumes = inventory, saved, resumes
        self._then, self._rank, self._size = then, ranks.rank, ranks.size

    def _ranks(self, moved: bool) -> range:
        """Return the old ranks to look at: all of them if layers have moved between ranks."""
        own = range(self._rank, self._rank + 1)
        return range(self._then) if moved or self._then != self._size else own

    def attributes(
        self, of: Target, moved: bool, warnings: list[str]
    ) -> Iterator[tuple[DataTarget, Any]]:
        place, obj = of.place, of.obj
        parameters = of.parameters if isinstance(of, OptimizerTarget) else ()
        by_rank = [self._saved.note(place, r).get("attributes", {}) for r in self._ranks(moved)]
        inner = optimizers.hidden_optimizers(obj) if isinstance(obj, Optimizer) else {}
        paths = dict.fromkeys(str(path) for one in by_rank for path in one if path not in inner)
        owners = attributes.owners(obj, parameters, self._inventory.homes)
        firsts = {
            prefix + name: value
            for prefix, owner in (owners.items() if self._resumes else ())
            if owner is not obj or not _has_own_state(of)
            for name, value in attributes.first_values(owner).items()
        }
        homeless: dict[str, None] = {}
        differed = []
        for path in paths | firsts:
            head, dot, name = path.rpartition(".")
            if name in attributes.MODES and not (self._resumes and head + dot in owners):
                continue
            if (owner := owners.get(head + dot)) is None:
                homeless[repr(head)] = None
                continue
            live, rebind = attributes.values(owner).get(name, ABSENT), attributes.assign
            target = DataTarget(
                (*place, "attributes", path),
                live,
                functools.partial(rebind, owner, name),
                implicit=True,
            )
            values = [one.get(path, ABSENT) for one in by_rank]
            value = values[0] if path in paths else firsts[path]
            if path in paths and (len(values) > 1 or self._then != self._size):
                value, differs = resize.attribute(target, owner, values, self._rank, self._size)
                differed += [path] * differs
            if value is not ABSENT:
                yield target, attributes.by_parameter(value, parameters)
        if differed:
            warnings.append(
                f"{listing(differed, 3)} of '{label(place)}' differed by rank, and the world size "
                f"has changed from {self._then} to {self._size}. Each old rank keeps its own. New "
                "ranks take the first rank's, but keep their generators."
            )
        if homeless and len(by_rank) == 1:
            warnings.append(
                f"'{label(place)}' lacks the parts {listing(homeless)}, whose saved state is lost. "
                "Before restore(), give it the parts that it had at the save."
            )

    def gradients(self, objects: list[Any], moved: bool) -> Iterator[tuple[DataTarget, Any]]:
        tables = [self._saved.value((IMPLICIT, "gradients"), rank) for rank in self._ranks(moved)]
        tables = [table for table in tables if type(table) is dict]
        holders = dict(gradients.holders(objects, self._inventory.names)) if tables else {}
        for name, holder in holders.items():
            values = [table[name] for table in tables if name in table]
            if not values and (unsharded := name + gradients.UNSHARDED) not in holders:
                values = [table[unsharded] for table in tables if unsharded in table]
            live = holder.parameter.grad if holder.record is None else None
            if not values and self._resumes and holder.unused() is not None:
                values = [gradients.ZERO if live is not None else None]
            shapes = {tensor.shape for tensor in map(as_tensor, values) if tensor is not None}
            if not values or (holder.record is None and shapes - {holder.parameter.shape}):
                continue
            target = DataTarget((IMPLICIT, "gradients", name), None, holder.set, implicit=True)
            if holder.record is None:
                target.models = dict.fromkeys([(), *zip(range(len(values)))], holder.parameter)
            if resize.differing_places(values):
                target.combine = gradients.mean
            yield target, values if target.combine else values[0]


def _has_own_state(target: Target) -> bool:
    """Tell whether an object's own attributes are its state dict's business."""
    return type(target) is Target and bool(target.current)
