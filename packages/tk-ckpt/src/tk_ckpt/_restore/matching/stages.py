"""Restoring a pipeline whose stages are not those of the checkpoint. Layers move by name."""

from typing import Any

from torch.optim import Optimizer

from tk_ckpt._base.tree import ATOMS, Place, label
from tk_ckpt._format.manifest import ABSENT, checksum
from tk_ckpt._format.stages import (
    SavedOptimizer,
    has_names,
    is_state_dict,
    join_optimizers,
    join_state_dicts,
)
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore import fixes
from tk_ckpt._restore.matching.context import Context
from tk_ckpt._restore.targets import Target
from tk_ckpt._state.capture import Inventory, state_of
from tk_ckpt._state.kinds import optimizers

Keys = dict[str, list[str]]  # By an object's place: its state dict's keys or parameters' names.


def keys_of_all_stages(inventory: Inventory, ranks: Ranks) -> Keys:
    """Return the keys that live objects have on any rank, or {} if all ranks have one model."""

    def digest() -> str:
        return checksum(repr(sorted(inventory.named)).encode())

    def own_keys() -> Keys:
        names, found = inventory.names, {}
        for obj in inventory.objects:
            place = label(inventory.homes[id(obj)])
            if isinstance(obj, Optimizer):
                found[place] = [names[id(p)] for p in optimizers.parameters(obj) if id(p) in names]
            elif is_state_dict(state := state_of(obj)):
                found[place] = list(state)
        return found

    def unite(by_rank: list[Keys]) -> list[Keys]:
        united: dict[str, set[str]] = {}
        for place, keys in (item for own in by_rank for item in own.items()):
            united.setdefault(place, set()).update(keys)
        return [{place: sorted(keys) for place, keys in united.items()}] * ranks.size

    if ranks.size > 1 and ranks.meet(digest, lambda all_: [len(set(all_)) > 1] * ranks.size):
        return ranks.meet(own_keys, unite)  # type: ignore[no-any-return]
    return {}


def state_dict(job: Context, everywhere: Keys, target: Target, own: Any) -> Any:
    """Return what to load in place of `own`, which one rank saved.

    A key that no live rank has stays in it, and is refused like any unexpected key.
    """
    if not is_state_dict(target.current) or not (own is ABSENT or is_state_dict(own)):
        return own
    live = target.current.keys()
    elsewhere = set(everywhere.get(label(target.place), ())) - live
    if own is not ABSENT and (live <= own.keys() or not job.saved.varies(target.place[0])):
        return join_state_dicts([own], elsewhere) if elsewhere & own.keys() else own
    stages = [value for value in (own, *job.by_rank(target.place)) if value is not ABSENT]
    are_dicts = stages and all(map(is_state_dict, stages))
    return join_state_dicts(stages, elsewhere) if are_dicts else own


def optimizer(job: Context, everywhere: Keys, target: Target, own: Any) -> SavedOptimizer | None:
    """Return the state for this stage's parameters, or None to go by `own`, one rank's."""
    place, named = target.place, job.inventory.named
    if own is not ABSENT and not has_names(own, job.note(place)):
        return None
    names, live = job.note(place).get("names", ()), set(map(id, optimizers.parameters(target.obj)))
    if names and named.keys() >= set(names) and live <= {id(named[name]) for name in names}:
        return None
    elsewhere = set(everywhere.get(label(place), ())) - named.keys()
    stages: dict[tuple[Any, ...], SavedOptimizer] = {}
    for rank, value in enumerate(job.by_rank(place)):
        note = job.saved.note(place, rank)
        if value is not ABSENT and (key := tuple(map(str, note.get("names", ())))) not in stages:
            then = job.source.parameters(place[0], rank, label(place))
            stages[key] = SavedOptimizer(value, note, then)
    if not stages or not all(has_names(one.state, one.note) for one in stages.values()):
        return None
    if names and len(stages) == 1 and not elsewhere:
        return None
    hidden = (value for one in stages.values() for value in one.note.get("attributes", {}).values())
    if not ATOMS.issuperset(map(type, hidden)):
        raise ValueError(
            f"'{label(place)}' moves to other pipeline stages, but what it keeps outside its "
            f"state dict cannot follow. Keep the stages. {fixes.without(place[0])}"
        )
    counts = {len(one.state["param_groups"]) for one in stages.values()}
    if counts != {len(target.obj.param_groups)}:
        target.warnings.append(
            f"'{label(place)}' has another number of parameter groups on these pipeline "
            "stages, so a scheduler's saved rates may not fit. Give all stages the same groups."
        )
    return join_optimizers(stages.values(), lambda name: name not in elsewhere)


def comparable(job: Context, place: Place) -> list[Any]:
    """Return what each rank saved for an object, such that only replicas' differences show."""
    values = job.by_rank(place)
    present = [value for value in values if value is not ABSENT]
    if present and all(map(is_state_dict, present)):
        whole = dict(join_state_dicts(present))
        return [whole | dict(value) for value in present]
    names = [job.saved.note(place, rank).get("names") for rank in range(len(values))]
    first = next(filter(None, names), None)
    return [value for value, one in zip(values, names, strict=True) if not first or one == first]
