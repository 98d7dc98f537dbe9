"""Pairing what was saved without being listed: attributes and gradients.

If a run `resumes` from a checkpoint that has such state, what that lacks was still as the script
had set it, and is set back to that.
"""

import functools
from collections.abc import Iterator
from typing import Any

from tk_ckpt._base.tree import label, listing
from tk_ckpt._format.manifest import ABSENT, IMPLICIT
from tk_ckpt._format.tensor_info import as_tensor
from tk_ckpt._restore.matching import resize
from tk_ckpt._restore.matching.context import Context
from tk_ckpt._restore.targets import DataTarget, Load, OptimizerTarget, Target
from tk_ckpt._state.implicit import attributes, gradients
from tk_ckpt._state.kinds import optimizers


def _ranks(job: Context, moved: bool) -> range:
    """Return the old ranks to look at: all of them if layers have moved between ranks."""
    return range(job.source.world_size) if moved or job.resized else range(job.rank, job.rank + 1)


def saved_attributes(job: Context, of: Target, resumes: bool) -> Iterator[tuple[DataTarget, Any]]:
    place, obj = of.place, of.obj
    parameters = of.parameters if isinstance(of, OptimizerTarget) else ()
    ranks, inner = _ranks(job, place in job.moved), optimizers.hidden_optimizers(obj)
    by_rank = [job.saved.note(place, rank).get("attributes", {}) for rank in ranks]
    paths = dict.fromkeys(str(path) for one in by_rank for path in one if path not in inner)
    owners = attributes.owners(obj, parameters, job.inventory.homes)
    has_own_state = type(of) is Target and bool(of.current)  # Its state dict has its attributes.
    firsts = {
        prefix + name: value
        for prefix, owner in (owners.items() if resumes else ())
        if not (owner is obj and has_own_state)
        for name, value in attributes.first_values(owner).items()
    }
    homeless, differed = set(), []
    for path in paths | firsts:
        head, dot, name = path.rpartition(".")
        if name in attributes.MODES and not (resumes and head + dot in owners):
            continue
        if (owner := owners.get(head + dot)) is None:
            homeless.add(repr(head))
            continue
        live = attributes.values(owner).get(name, ABSENT)
        rebind = functools.partial(attributes.assign, owner, name)
        target = DataTarget((*place, "attributes", path), live, rebind, implicit=True)
        values = [one.get(path, ABSENT) for one in by_rank]
        value = values[0] if path in paths else firsts[path]
        if path in paths and (len(values) > 1 or job.resized):
            value, differs = resize.attribute(target, owner, values, job.rank, job.size)
            differed += [path] * differs
        if value is not ABSENT:
            yield target, attributes.by_parameter(value, parameters)
    if differed:
        job.warnings.append(
            f"{listing(differed, 3)} of '{label(place)}' differed by rank, and the world size has "
            f"changed from {job.source.world_size} to {job.size}. Each old rank keeps its own. New "
            "ranks take the first rank's, but keep their generators."
        )
    if homeless and len(by_rank) == 1:
        job.warnings.append(
            f"'{label(place)}' lacks the parts {listing(sorted(homeless))}, whose saved state is "
            "lost. Before restore(), give it the parts that it had at the save."
        )


def saved_gradients(job: Context, objects: list[Any], resumes: bool) -> Iterator[Load]:
    tables = [job.saved.value((IMPLICIT, "gradients"), r) for r in _ranks(job, bool(job.moved))]
    tables = [table for table in tables if type(table) is dict]
    holders = dict(gradients.holders(objects, job.inventory.names)) if tables else {}
    for name, holder in holders.items():
        values = [table[name] for table in tables if name in table]
        if not values and (unsharded := name + gradients.UNSHARDED) not in holders:
            values = [table[unsharded] for table in tables if unsharded in table]
        if not values and resumes and holder.unused() is not None:
            values = [gradients.ZERO if holder.record is None else None]
        shapes = {tensor.shape for tensor in map(as_tensor, values) if tensor is not None}
        if not values or (holder.record is None and shapes - {holder.parameter.shape}):
            continue
        target = DataTarget((IMPLICIT, "gradients", name), None, holder.set, implicit=True)
        if holder.record is None:
            target.models = dict.fromkeys([(), *zip(range(len(values)))], holder.parameter)
        if resize.differing_places(values):
            target.combine = gradients.mean
        yield target, values if target.combine else values[0]
