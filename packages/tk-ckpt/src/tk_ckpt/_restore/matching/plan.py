"""Pairing each live object with what a source holds for it, and checking that they fit."""

import functools
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tk_ckpt import _torch
from tk_ckpt._base import records
from tk_ckpt._base.tree import Place, blaming, label, listing
from tk_ckpt._format.manifest import ABSENT, IMPLICIT
from tk_ckpt._format.stages import SavedOptimizer
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore import fixes
from tk_ckpt._restore.loading import Loading
from tk_ckpt._restore.matching import options, resize
from tk_ckpt._restore.matching.data import Split, check_entry
from tk_ckpt._restore.matching.implicit import Implicit
from tk_ckpt._restore.matching.stages import Keys, Stages
from tk_ckpt._restore.reading.placement import Placer, arrived, shard_like
from tk_ckpt._restore.reading.sources import Saved, Source, TorchFileSource
from tk_ckpt._restore.targets import (
    DataTarget,
    Load,
    ModuleTarget,
    OptimizerTarget,
    Target,
    target_for,
)
from tk_ckpt._state.capture import Inventory, state_of
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.export import Exporter
from tk_ckpt._state.implicit import generators
from tk_ckpt._state.kinds import metrics, modules, optimizers, zero
from tk_ckpt._state.merge import Kept, Merger, build
from tk_ckpt._state.objects import is_stateful, stateful_objects
from tk_ckpt._state.per_rank import PerRank, Reshard

# "resume" reads the run's own checkpoint. The others start a run from another's.
Purpose = Literal["resume", "fallback", "fork"]
Rebind = Callable[[Any], None]


class Plan:
    """Making one changes nothing: it checks the fit, and requests the tensors from the source.

    Args:
        live_keys: What `keys_of_all_stages` has returned.
        streams: This rank's `generators.places`.
    """

    def __init__(
        self,
        inventory: Inventory,
        skip: Collection[str],
        source: Source,
        ranks: Ranks,
        *,
        purpose: Purpose,
        live_keys: Keys,
        streams: generators.Places,
    ) -> None:
        self._inventory, self._state = inventory, inventory.state
        self._source, self._ranks, self._purpose = source, ranks, purpose
        self._resized = source.world_size != ranks.size
        self._rank = 0 if self._resized else ranks.rank
        wanted = sorted(name for name in self._state if name not in skip)
        self._check_names(wanted, skip)
        objects = [obj for _, obj in stateful_objects({n: self._state[n] for n in wanted})]
        self._trains = purpose != "fork" and bool(optimizers.among(objects))

        # These must not refer back to the plan. In a cycle, its tensors would outlive the restore.
        self._saved, self._classes = Saved(source), Classes(self._state)
        self._stages = Stages(source, self._saved, live_keys)
        resumes = self._trains and source.has(IMPLICIT, self._rank)
        self._implicit = Implicit(inventory, self._saved, source.world_size, ranks, resumes)
        live = {label(place): value for place, value in inventory.values}
        self._merger = Merger(self._classes, live | inventory.named)
        homes = [inventory.homes[id(obj)] for obj in objects]
        self._holders = {at[:end] for at in homes for end in range(1, len(at) + 1)}
        self._loads: list[Load] = []
        self._reshards: list[tuple[Place, Any, Rebind, Reshard, Any]] = []
        self._paired: set[str] = set()  # The places of the saved objects that have a live one.
        self._moved: set[Place] = set()  # Those whose state comes from other pipeline stages.
        self.loading = Loading(self._merger, self._classes)
        self._warnings: list[str] = []

        for name in wanted:
            self._add_entry(name, self._state[name])
        if purpose == "resume":
            self._add_missing_entries(wanted, skip)
        if resumes and not inventory.lists_generators:
            self._add_generators(streams)
        self._loads += self._implicit.gradients(objects, bool(self._moved))
        keep_options = options.for_fork if purpose == "fork" else options.for_resume
        self._loads = keep_options(self._loads, self._note)
        placer = Placer(source, [target for target, _ in self._loads])
        self._loads = [(target, placer.request(saved, target)) for target, saved in self._loads]
        self._reshards = [(*rest, placer.request(saved, None)) for *rest, saved in self._reshards]  # type: ignore[misc]

    def devices(self) -> set[torch.device]:
        targets = (target for target, _ in self._loads if not target.implicit)
        return {tensor.device for target in targets for tensor in target.tensors.values()}

    def load_what_can_fail(self) -> list[str]:
        """Begin the `loading`, once the source has been read. Return this rank's warnings."""
        self._loads = [(target, arrived(saved)) for target, saved in self._loads]
        for place, live, rebind, reshard, states in self._reshards:
            like = state_of(live) if is_stateful(live) else live
            states = [build(state, like, place, self._classes) for state in arrived(states)]
            with blaming(place):
                saved = reshard(states, self._ranks.rank, self._ranks.size)
            saved = saved if is_stateful(live) else Exporter().export(saved, place)
            self._add(DataTarget(place, live, rebind), saved, resharded=True)
        self.loading.load_what_can_fail(self._loads)
        of_targets = [text for target, _ in self._loads for text in target.warnings]
        return [*self._warnings, *self._classes.warnings.values(), *of_targets]

    def _check_names(self, wanted: list[str], skip: Collection[str]) -> None:
        state, source = self._state, self._source
        if unknown := [name for name in skip if name not in state and name not in source.names]:
            raise ValueError(
                f"skip names {listing(map(repr, unknown))}, but state has {listing(state, 20)}."
            )
        if lacking := [name for name in wanted if name not in source.names]:
            raise ValueError(
                f"{source.path} has no entry {listing(map(repr, lacking))}; it has "
                f"{listing(source.names, 20)}. {fixes.without(*lacking)}"
            )

    def _note(self, place: Place) -> dict[str, Any]:
        note = self._saved.note(place, self._rank)
        return note | {"options": []} if place in self._moved else note  # Its groups differ.

    def _add_entry(self, name: str, live: Any) -> None:
        saved = self._saved.value((name,), self._rank)
        target = DataTarget((name,), live, functools.partial(_rebind_entry, self._state, name))
        if saved is ABSENT and (name,) not in self._holders:
            raise self._lacking((name,))
        self._add(target, saved)

    def _add_missing_entries(self, wanted: list[str], skip: Collection[str]) -> None:
        """Bring back what the script added to `state` in mid-run. An object cannot be made here."""
        source, rank = self._source, self._rank
        notes = {name: self._saved.notes(name, rank) for name in source.names if name not in skip}
        is_run = any("names" in note for own in notes.values() for note in own.values())
        if is_run and not self._trains:  # The script evaluates, and has listed what it needs.
            return
        for name, own in notes.items():
            lost = {at: n for at, n in own.items() if "class" in n and at not in self._paired}
            is_missing = name not in self._state and source.has(name, rank)
            # Earlier releases brought nothing back, and no function can reshard what is missing.
            can_return = source.version > 2 and isinstance(self._state, MutableMapping)
            if self._resized and (name in source.marked or self._saved.varies(name)):
                can_return = False
            if is_missing and not lost and can_return:
                wrap = PerRank if name in source.marked else lambda value: value
                rebind = functools.partial(_rebind_entry, self._state, name, wrap=wrap)
                self._add(DataTarget((name,), ABSENT, rebind), self._saved.value((name,), rank))
            elif is_missing and not lost:
                self._warnings.append(
                    f"The checkpoint has {name!r}, which state lacks, so the run goes on without "
                    "it. Put it in state before restore(), as None if need be, or name it in skip=."
                )
            # With no live object at all, the script is reading state dicts on purpose.
            elif lost and self._paired and self._ranks.rank == rank:
                self._tell_of_lost(*next(iter(lost.items())), is_missing)

    def _tell_of_lost(self, place: str, note: dict[str, Any], is_missing: bool) -> None:
        text = (
            f"'{place}' was an object of class {note['class']}, but state has no object there now"
        )
        fix = "Build it and put it there before restore(), even if it is not in use yet."
        if note.get("late") and self._trains:
            raise ValueError(f"{text}, as the script made it in mid-run. {fix}")
        fate = "the run goes on without it" if is_missing else "it comes back as a bare state dict"
        self._warnings.append(f"{text}, so {fate}. {fix} To drop it, name it in skip=.")

    def _add_generators(self, streams: generators.Places) -> None:
        place, live = (IMPLICIT, "generators"), generators.Generators()
        if (own := self._saved.value(place, self._rank)) is ABSENT:
            return
        if self._resized or own["streams"]["torch"] != live.streams()["torch"]:
            states = [self._saved.value(place, rank) for rank in range(self._source.world_size)]
            then = generators.places([state["streams"] for state in states])
            if self._resized or then[self._rank]["torch"] != streams["torch"]:
                reshard = functools.partial(generators.reshard, streams)
                self._reshards.append((place, live, _keep, reshard, states))
                return
        self._loads.append((Target(place, live), own))

    def _add(
        self, target: DataTarget, saved: Any, resharded: bool = False, marked: bool = False
    ) -> None:
        """Pair data with its saved tree, and likewise each object in it."""
        place, notes = target.place, self._saved.note

        def claim(at: Place, live: Any, saved: Any) -> bool:
            return not target.implicit and self._claim(at, live, saved, resharded, marked)

        def in_place(at: Place) -> bool:
            return target.has_views or bool(notes(at, self._rank).get("in_place"))

        split = Split(target, claim, self._holders, in_place, self._merger.writable)
        rest = split.rest(place, (), target.obj, saved, not target.implicit)
        if type(rest) is Kept:
            return
        if not target.implicit:
            check_entry(place, target.obj, rest)
        target.check(rest)
        self._loads.append((target, shard_like(target, rest) if resharded else rest))
        if not (resharded or marked or target.implicit):
            self._check_replicated(target)

    def _claim(self, place: Place, live: Any, saved: Any, resharded: bool, marked: bool) -> bool:
        """Pair what is per rank or has a state dict, and tell whether `live` is either."""
        is_mark = isinstance(live, PerRank)
        obj = live.obj if is_mark else live
        rebind = functools.partial(setattr, live, "obj") if is_mark else _keep
        reshard = live._reshard if is_mark else None
        if is_stateful(obj) or hasattr(type(obj), "reshard_state"):
            reshard = reshard or getattr(obj, "reshard_state", None)
        if reshard and not resharded and (self._resized or self._is_on_another_mesh(obj, saved)):
            states = [self._saved.value(place, rank) for rank in range(self._source.world_size)]
            if any(state is ABSENT for state in states):
                raise self._lacking(place)
            self._reshards.append((place, obj, rebind, reshard, states))
            for at, one in stateful_objects({"": obj}):
                self._add_attributes(target_for((*place, *at[1:]), one))
        elif is_mark:
            if self._resized and not resharded:
                raise resize.refusal(place, "is marked PerRank", *self._sizes)
            if saved is ABSENT:
                raise self._lacking(place)
            self._add(DataTarget(place, obj, rebind), saved, resharded, marked=True)
        elif is_stateful(obj) and (records.kind_of(saved) != "object" or self._note(place)):
            target = self._pair(place, obj, saved, resharded, by_name=not (marked or reshard))
            if not resharded:
                self._add_attributes(target)
                self._check_replicated(target)
        else:
            return False
        return True

    def _is_on_another_mesh(self, live: Any, saved: Any) -> bool:
        """Tell whether an object's place in its data-parallel group has changed."""
        if self._ranks.size == 1 or not (hasattr(live, "reshard_state") and is_stateful(live)):
            return False
        states = saved, state_of(live)
        then, now = (s.get("data_parallel") if isinstance(s, dict) else None for s in states)
        return then != now

    def _pair(
        self, place: Place, live: Any, saved: Any, resharded: bool = False, by_name: bool = False
    ) -> Target:
        """Pair an object with its state dict. With `by_name`, layers may come from other stages."""
        with blaming(place):
            target = target_for(place, live)
        note, own, then = self._note(place), saved, None
        if by_name and not resharded and isinstance(target, OptimizerTarget):
            named = self._inventory.named
            if joined := self._stages.optimizer(target, SavedOptimizer(saved, note), named):
                saved, then, note = (
                    joined.state,
                    joined.then,
                    note | joined.note | {"added_groups": 0},
                )
        elif by_name and not resharded:
            saved = self._stages.state_dict(target, saved)
        if moved := saved is not own:
            self._moved.add(place)
        if saved is ABSENT:
            raise self._lacking(place)
        saved = shard_like(target, saved) if resharded else saved
        if isinstance(target, OptimizerTarget):
            if not (moved or resharded):
                then = self._source.parameters(place[0], self._rank, label(place))
            regroup = self._purpose == "fork" or moved
            saved = target.match(saved, then, note, self._inventory.named, regroup)
        if isinstance(target, ModuleTarget) and isinstance(self._source, TorchFileSource):
            saved = modules.match_foreign_keys(saved, target.current)
        if isinstance(live, Optimizer) or (
            isinstance(live, LRScheduler) and self._purpose != "fork"
        ):
            _check_class(target, saved, note)
        target.check(saved)
        self._loads.append((target, saved))
        return target

    def _add_attributes(self, of: Target) -> None:
        """Pair the state that an object keeps out of its state dict."""
        place, obj, note = of.place, of.obj, self._note(of.place)
        self._paired.add(label(place))
        if self._source.version == 1 and any(
            map(metrics.is_metric, getattr(obj, "modules", tuple)())
        ):
            self._warnings.append(
                f"The metrics in '{label(place)}' start from zero: the checkpoint is from a "
                "release that did not save them. Later checkpoints do."
            )
        is_optimizer = isinstance(obj, Optimizer)
        for path, inner in optimizers.hidden_optimizers(obj).items() if is_optimizer else ():
            if path in note.get("attributes", ()):
                self._paired.add(label((*place, path)))
                self._pair((*place, path), inner, note["attributes"][path])
        for target, saved in self._implicit.attributes(of, place in self._moved, self._warnings):
            target.has_views = is_optimizer
            self._add(target, saved)

    def _check_replicated(self, target: Target) -> None:
        place = target.place
        if not (self._resized and self._saved.varies(place[0])):
            return
        if hasattr(type(target.obj), "_any_rank_will_do"):
            return
        values = [self._saved.value(place, rank) for rank in range(self._source.world_size)]
        if not isinstance(target, DataTarget):
            values = self._stages.comparable(place, values)
        if self._ranks.rank == 0:  # It may have an entry that the others lack, such as a table.
            values = [value for value in values if value is not ABSENT]
        resize.check_replicated(target, values, *self._sizes)

    @property
    def _sizes(self) -> tuple[int, int]:
        return self._source.world_size, self._ranks.size

    def _lacking(self, place: Place) -> ValueError:
        return ValueError(
            f"{self._source.path} has nothing for '{label(place)}' on this rank. "
            + fixes.without(place[0])
        )


def _rebind_entry(state: Any, name: str, value: Any, wrap: Any = lambda value: value) -> None:
    if not isinstance(state, MutableMapping):
        raise TypeError(
            f"Cannot restore '{name}': it cannot change in place, and what holds it is immutable. "
            "Keep it in a dict or a list."
        )
    if value is ABSENT:
        del state[name]
    else:
        state[name] = wrap(value)


def _keep(value: Any) -> None:
    """Rebinds nothing, for an object that is restored in place."""


def _check_class(target: Target, saved: Any, note: dict[str, Any]) -> None:
    """Catch what an optimizer's or a scheduler's own loading would accept without a word."""
    name, kind = label(target.place), zero.class_name(target.obj)
    if note.get("class", kind) != kind:
        text = f"'{name}' was saved as {note['class']}"
        if note.get("late"):
            raise ValueError(
                f"{text}, to which the script switched in mid-run, and is now {kind}. Keep both in "
                f"state from the start. {fixes.without(target.place[0])}"
            )
        target.warnings.append(
            f"{text}, and that state now goes into {kind}. {fixes.without(target.place[0])}"
        )
    if _count_lambdas(saved) > _count_lambdas(target.current):
        raise ValueError(
            f"The scheduler '{name}' has a function for fewer parameter groups than at the save. "
            + fixes.UNFREEZING
        )


def _count_lambdas(state: Any) -> int:
    if not isinstance(state, dict):
        return 0
    parts = _torch.inner_schedulers(state)
    return max([len(state.get("lr_lambdas", ())), *map(_count_lambdas, parts)])
