"""Joining what the stages of a pipeline saved under one name."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch

from tk_ckpt import _torch
from tk_ckpt._base.tree import DICTS, Place, label, listing
from tk_ckpt._format.manifest import ABSENT, Manifest
from tk_ckpt._format.tensor_info import Stored


class SavedOptimizer(NamedTuple):
    """An optimizer's state dict, with what was saved about each of its parameters."""

    state: dict[str, Any]
    note: dict[str, Any]
    then: list[Any] | None = None  # The parameters' records.


def is_state_dict(value: Any) -> bool:
    return (
        type(value) in DICTS
        and all(isinstance(key, str) for key in value)
        and any(isinstance(item, Stored | torch.Tensor) for item in value.values())
    )


def has_names(state: Any, note: dict[str, Any]) -> bool:
    """Tell whether this is an optimizer's state dict, with a name for each of its parameters."""
    names = note.get("names")
    if not (names and all(isinstance(name, str) for name in names) and type(state) in DICTS):
        return False
    groups = state.get("param_groups")
    if not (isinstance(state.get("state"), dict) and isinstance(groups, list)):
        return False
    lists = [group.get("params") if isinstance(group, dict) else None for group in groups]
    return all(isinstance(keys, list) for keys in lists) and [
        key for keys in lists for key in keys or ()
    ] == list(range(len(names)))


def join_state_dicts(stages: list[Any], without: Collection[str] = ()) -> Any:
    """Return every stage's keys. Where several have one, the first counts."""
    joined: Any = OrderedDict() if type(stages[0]) is OrderedDict else {}
    versions: dict[str, Any] = {}
    for stage in stages:
        joined |= {key: stage[key] for key in stage if key not in joined and key not in without}
        versions = dict(_torch.metadata(stage) or {}) | versions
    if versions and type(joined) is OrderedDict:
        _torch.set_metadata(joined, OrderedDict(versions))
    return joined


def join_optimizers(
    stages: Iterable[SavedOptimizer], wanted: Callable[[str], bool] = lambda name: True
) -> SavedOptimizer:
    """Return one optimizer over the stages' parameters. Groups with the same options merge."""
    members: dict[tuple[str, int], list[tuple[SavedOptimizer, int]]] = {}
    options: dict[tuple[str, int], dict[str, Any]] = {}
    seen: set[str] = set()
    shared: dict[str, Any] = {}
    for stage in stages:
        shared = stage.state | shared
        repeats: Counter[str] = Counter()  # Groups of one stage stay apart.
        for group in stage.state["param_groups"]:
            own = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            repeats[text := repr(own)] += 1
            for index in group["params"]:
                if (name := stage.note["names"][index]) not in seen and wanted(name):
                    seen.add(name)
                    options.setdefault((text, repeats[text]), own)
                    members.setdefault((text, repeats[text]), []).append((stage, index))

    order = [member for group in members.values() for member in group]
    numbers = iter(range(len(order)))
    groups = [options[k] | {"params": [next(numbers) for _ in members[k]]} for k in members]

    def by_new_index(table: Callable[[SavedOptimizer], dict[Any, Any]]) -> dict[Any, Any]:
        pairs = ((new, table(stage), old) for new, (stage, old) in enumerate(order))
        return {new: items[old] for new, items, old in pairs if old in items}

    state = {key: value for key, value in shared["state"].items() if type(key) is not int}
    state |= by_new_index(lambda stage: stage.state["state"])
    note = {
        "names": [stage.note["names"][index] for stage, index in order],
        "requires_grad": by_new_index(lambda stage: stage.note.get("requires_grad", {})),
    }
    then = list(by_new_index(lambda stage: dict(enumerate(stage.then or ()))).values())
    whole = shared | {"state": state, "param_groups": groups}
    return SavedOptimizer(whole, note, then if len(then) == len(order) else None)


class JoinedEntry:
    """An entry as its first rank saved it, with the other stages' layers added.

    Attributes:
        clashes: The weights that differ by rank under one name, which no join can hold.
    """

    def __init__(self, manifest: Manifest, entry: str) -> None:
        if entry not in manifest.entries:
            names = listing(manifest.entries, 20)
            raise ValueError(f"{manifest.folder} has no entry {entry!r}. It has: {names}.")
        self._manifest, self._entry = manifest, entry
        self.clashes: list[str] = []
        self.has_stages = False
        ranks = range(manifest.world_size if manifest.varies(entry) else 1)
        self.value = self._join({rank: manifest.value(entry, rank) for rank in ranks}, (entry,))

    @property
    def complaint(self) -> str | None:
        """Why `value` is not the whole model, if it is not."""
        if not self.clashes:
            return None
        return (
            f"The ranks saved different weights for {self._entry!r} under the same names, such as "
            f"{self.clashes[0]!r}, so the first rank's are not the whole model. Give the layers "
            "of each pipeline stage the names that they have in the whole model. If the ranks "
            "train separate models, mark the entry PerRank."
        )

    def _join(self, by_rank: dict[int, Any], place: Place) -> Any:
        by_rank = {rank: value for rank, value in by_rank.items() if value is not ABSENT}
        first, *others = values = list(by_rank.values())
        if not others or any(type(value) not in DICTS for value in values):
            return first
        notes = {r: self._manifest.notes(self._entry, r).get(label(place), {}) for r in by_rank}
        if all(has_names(value, notes[rank]) for rank, value in by_rank.items()):
            stages = [SavedOptimizer(value, notes[rank]) for rank, value in by_rank.items()]
            if all(stage.note["names"] == stages[0].note["names"] for stage in stages):
                return first
            self.has_stages = True
            return join_optimizers(stages).state
        # State that is meant to differ by rank may well have other keys on each.
        if self._manifest.entries[self._entry]["per_rank"]:
            return first
        if all(map(is_state_dict, values)):
            joined = join_state_dicts(values)
            self.has_stages |= len(joined) > len(first)
            self.clashes += _clashes(joined, others)
            return joined if len(joined) > len(first) else first
        for key in dict.fromkeys(key for value in values for key in value):
            inner = {rank: value.get(key, ABSENT) for rank, value in by_rank.items()}
            if key in first or all(v is ABSENT or is_state_dict(v) for v in inner.values()):
                first[key] = self._join(inner, (*place, key))
        return first


def _clashes(joined: dict[str, Any], stages: list[Any]) -> list[str]:
    """A state dict does not say which tensors are buffers, which may differ. So go by name."""
    return list(
        {
            key: None
            for stage in stages
            for key, value in stage.items()
            if key.rpartition(".")[2] in ("weight", "bias")
            and isinstance(value, Stored)
            and isinstance(joined[key], Stored)
            and value.record.pieces != joined[key].record.pieces
        }
    )
