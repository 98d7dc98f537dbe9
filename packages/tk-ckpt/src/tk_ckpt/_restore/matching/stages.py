"""Restoring a pipeline whose stages are not those of the checkpoint. Layers move by name."""

from collections.abc import Mapping
from typing import Any

import torch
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
from tk_ckpt._restore.reading.sources import Saved, Source
from tk_ckpt._restore.targets import OptimizerTarget, Target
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
            elif _is_live_state_dict(state := state_of(obj)):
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


def _is_live_state_dict(state: Any) -> bool:
    return (
        isinstance(state, Mapping)
        and all(isinstance(key, str) for key in state)
        and any(isinstance(value, torch.Tensor) for value in state.values())
    )


class Stages:
    """Finds this rank's layers among what all ranks saved.

    `everywhere` is what `keys_of_all_stages` has returned.
    """

    def __init__(self, source: Source, saved: Saved, everywhere: Keys) -> None:
        self._source, self._saved, self._everywhere = source, saved, everywhere

    def state_dict(self, target: Target, own: Any) -> Any:
        """Return what to load in place of `own`, which one rank saved.

        A key that no live rank has stays in it, and is refused like any unexpected key.
        """
        if not _is_live_state_dict(target.current) or not (own is ABSENT or is_state_dict(own)):
            return own
        live = target.current.keys()
        elsewhere = set(self._everywhere.get(label(target.place), ())) - live
        if own is not ABSENT and (live <= own.keys() or not self._saved.varies(target.place[0])):
            return join_state_dicts([own], elsewhere) if elsewhere & own.keys() else own
        stages = [self._saved.value(target.place, rank) for rank in self._ranks_with(target.place)]
        if not stages or not all(map(is_state_dict, stages)):
            return own
        return join_state_dicts(stages if own is ABSENT else [own, *stages], elsewhere)

    def optimizer(
        self, target: OptimizerTarget, own: SavedOptimizer, named: Mapping[str, torch.Tensor]
    ) -> SavedOptimizer | None:
        """Return the state for this stage's parameters, or None to go by `own`, one rank's."""
        if own.state is not ABSENT and not has_names(own.state, own.note):
            return None
        place, live = target.place, set(map(id, target.parameters))
        names = own.note.get("names", ())
        if names and named.keys() >= set(names) and live <= {id(named[name]) for name in names}:
            return None
        elsewhere = set(self._everywhere.get(label(place), ())) - named.keys()
        stages: dict[tuple[Any, ...], SavedOptimizer] = {}
        for rank in self._ranks_with(place):
            note = self._saved.note(place, rank)
            if (key := tuple(map(str, note.get("names", ())))) not in stages:
                then = self._source.parameters(place[0], rank, label(place))
                stages[key] = SavedOptimizer(self._saved.value(place, rank), note, then)
        if not stages or not all(has_names(one.state, one.note) for one in stages.values()):
            return None
        if names and len(stages) == 1 and not elsewhere:
            return None
        joined = join_optimizers(stages.values(), lambda name: name not in elsewhere)
        own_kinds = (
            type(v) for one in stages.values() for v in one.note.get("attributes", {}).values()
        )
        if not ATOMS.issuperset(own_kinds):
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
        return joined

    def comparable(self, place: Place, values: list[Any]) -> list[Any]:
        """Return each rank's saved value such that only replicas' differences show."""
        present = [value for value in values if value is not ABSENT]
        if present and all(map(is_state_dict, present)):
            if len(present) == len(values) and all(v.keys() == present[0].keys() for v in present):
                return values
            whole = dict(join_state_dicts(present))
            return [whole | dict(value) for value in present]
        names = [self._saved.note(place, rank).get("names") for rank in range(len(values))]
        if any(names) and any(one != names[0] for one in names):
            first = next(filter(None, names))
            return [value for value, one in zip(values, names, strict=True) if one == first]
        return values

    def _ranks_with(self, place: Place) -> list[int]:
        ranks = range(self._source.world_size)
        return [rank for rank in ranks if self._saved.value(place, rank) is not ABSENT]
