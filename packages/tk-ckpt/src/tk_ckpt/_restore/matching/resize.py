"""State that differs by rank and has no reshard function, when the world size has changed."""

import functools
from typing import Any

import torch

from tk_ckpt._base.tree import Place, label, leaves, listing
from tk_ckpt._common.generators import is_generator
from tk_ckpt._common.wrappers import slots
from tk_ckpt._format.compare import differences
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._restore import fixes
from tk_ckpt._restore.matching import stages
from tk_ckpt._restore.matching.context import Context
from tk_ckpt._restore.targets import DataTarget, Target
from tk_ckpt._state.kinds import metrics
from tk_ckpt._state.merge import build


def differing_places(values: list[Any]) -> list[Place]:
    """Return where the ranks' saved values differ from the first one's."""

    def compare(a: Stored, b: Stored) -> str | None:
        return None if a.record.pieces == b.record.pieces else "values"

    first, *others = values
    return list({at: 0 for other in others for at, _ in differences(first, other, (), compare)})


def refusal(job: Context, place: Place, why: str) -> ValueError:
    then = job.source.world_size
    return ValueError(
        f"'{label(place)}' {why}, and was saved with world size {then}, not {job.size}. Start "
        f"{then} ranks, or give it PerRank(..., reshard=function). {fixes.without(place[0])}"
    )


def check_replicated(job: Context, target: Target) -> None:
    """Unmarked state takes rank 0's value, but only if that loses nothing."""
    place, obj, is_data = target.place, target.obj, isinstance(target, DataTarget)
    if not (job.resized and job.saved.varies(place[0])) or hasattr(type(obj), "_any_rank_will_do"):
        return
    values = job.by_rank(place) if is_data else stages.comparable(job, place)
    if job.rank == 0:  # It may have an entry that the others lack, such as a table.
        values = [value for value in values if value is not ABSENT]
    found, kept = differing_places(values), getattr(target, "kept", ())
    differing = [at for at in found if not any(at[: len(other)] == other for other in kept)]
    # The object may be a module, or hold one as an EMA does.
    held = () if is_data else [obj, *getattr(obj, "__dict__", {}).values()]
    models = (part for part in held if isinstance(part, torch.nn.Module))
    buffers = {key for model in models for key, slot in slots(model).items() if slot.is_buffer}
    if rest := [label(place + at) for at in differing if not (at and at[-1] in buffers)]:
        raise refusal(job, place, f"differs by rank (at {listing(rest, 3)})")
    if differing:
        target.warnings.append(
            f"The buffers {listing(map(label, differing), 3)} of '{label(place)}' differ by rank, "
            "and the world size has changed. All ranks take rank 0's, as DDP does before each "
            "forward pass."
        )


def attribute(target: DataTarget, owner: Any, by_rank: list[Any], rank: int, size: int) -> Any:
    """Return this rank's value of an attribute, or ABSENT, and whether the ranks' differed.

    A metric's sums are dealt out to the new ranks. Other values stay with their ranks.
    """
    name, present = target.place[-1].rpartition(".")[2], [v for v in by_rank if v is not ABSENT]
    is_sum = metrics.is_metric(owner) and name in metrics.state_names(owner)
    if is_sum and metrics.can_merge(owner, name) and len(present) == len(by_rank):
        merge = functools.partial(metrics.merged, owner, name, rank=rank, world_size=size)
        target.combine = lambda read: merge(build(read, None, (), None))
        return by_rank, False
    if not differing_places(present):
        return present[0], False
    if rank < len(by_rank) and by_rank[rank] is not ABSENT:
        return by_rank[rank], True
    # Two ranks with one generator's state would draw the same numbers.
    found = (is_generator(v) or getattr(v, "generator", None) for _, v in leaves(present[0]))
    return ABSENT if any(found) else present[0], True
