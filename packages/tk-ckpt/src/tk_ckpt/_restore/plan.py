"""Pairing each live object with what a source holds for it, and checking that they fit."""

import functools
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tk_ckpt import _torch
from tk_ckpt._base.tree import Place, blaming, label, leaves, listing
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.stages import SavedOptimizer
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore import fork, resize
from tk_ckpt._restore.containers import below, holds_objects, members, rebinder
from tk_ckpt._restore.loading import Load, Loading
from tk_ckpt._restore.placement import Placer, arrived, shard_like
from tk_ckpt._restore.sources import Saved, Source, TorchFileSource
from tk_ckpt._restore.stages import Keys, Stages
from tk_ckpt._state import fixes, metrics, modules, optimizers, zero
from tk_ckpt._state.baseline import Baseline, walk
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.in_place import Updater
from tk_ckpt._state.objects import is_stateful, unmarked_leaves
from tk_ckpt._state.parameters import named_tensors
from tk_ckpt._state.per_rank import PerRank, Reshard
from tk_ckpt._state.targets import (
    AttributesTarget,
    DataTarget,
    ModuleTarget,
    OptimizerTarget,
    Rebind,
    Target,
    target_for,
)

logger = logging.getLogger("tk.ckpt")

# "resume" reads the run's own checkpoint. The others start a run from another's.
Purpose = Literal["resume", "fallback", "fork"]


class Plan:
    """Making one changes nothing: it checks the fit, and requests the tensors from the source."""

    def __init__(
        self,
        state: Mapping[str, Any],
        skip: Collection[str],
        source: Source,
        ranks: Ranks,
        *,
        baseline: Baseline,
        purpose: Purpose,
        live_keys: Keys,
    ) -> None:
        self._state, self._source, self._ranks = state, source, ranks
        self._baseline, self._purpose = baseline, purpose
        self._resized = source.world_size != ranks.size
        self._rank = 0 if self._resized else ranks.rank
        # These must not refer back to the plan. In a cycle, its tensors would outlive the restore.
        self._saved, self._classes = Saved(source), Classes(_live_values(state))
        self._stages = Stages(source, self._saved, live_keys)
        self._restaged: set[Place] = set()  # Optimizers whose state comes from other stages.
        self._loads: list[Load] = []
        self._reshards: list[tuple[Place, Any, Rebind, Reshard, Any]] = []
        self._resizes: dict[Target, resize.Attributes] = {}
        self._objects: set[str] = set()  # The places of the live stateful objects.
        self._updater = Updater()
        self._loading: Loading | None = None
        self._warnings: list[str] = []

        wanted = sorted(name for name in state if name not in skip)
        self._check_names(wanted, skip)
        for name in wanted:
            self._match((name,), state[name], rebinder(state, name, None))
            for place, value in walk(state[name], (name,)):
                if is_stateful(value):
                    self._objects.add(label(place))
                elif self._note(place).get("in_place"):
                    self._updater.mutated.add(id(value))
        if purpose == "fork":
            fork.join_schedulers([target for target, _ in self._loads])
        if purpose == "resume":
            self._check_for_dropped(wanted, skip)
        placer = Placer(source, [target for target, _ in self._loads])
        self._loads = [(target, placer.request(saved, target)) for target, saved in self._loads]
        self._reshards = [(*rest, placer.request(saved, None)) for *rest, saved in self._reshards]  # type: ignore[misc]

    def devices(self) -> set[torch.device]:
        targets = (target for target, _ in self._loads if not isinstance(target, AttributesTarget))
        return {tensor.device for target in targets for tensor in target.tensors.values()}

    def load_what_can_fail(self) -> list[str]:
        """With the source read: run the users' own loading code. `undo` takes it back.

        Returns:
            This rank's warnings, for `warn`.
        """
        self._loads = [(target, arrived(saved)) for target, saved in self._loads]
        for target, saved in self._loads:
            if target in self._resizes:
                self._resizes[target].merge(saved)
        for place, live, rebind, reshard, states in self._reshards:
            with blaming(place):
                saved = reshard(arrived(states), self._ranks.rank, self._ranks.size)
            self._pair_all(place, live, rebind, saved)
        self._loading = Loading(self._loads, self._updater)
        self._loading.load_what_can_fail()
        of_targets = [text for target, _ in self._loads for text in target.warnings]
        return [*self._warnings, *self._classes.warnings.values(), *of_targets]

    @staticmethod
    def warn(by_rank: list[list[str]]) -> list[None]:
        """On rank 0, once all ranks have loaded: log each of their warnings once."""
        for text in dict.fromkeys(text for texts in by_rank for text in texts):
            logger.warning("%s", text)
        return [None] * len(by_rank)

    def undo(self) -> None:
        if self._loading is not None:
            self._loading.undo()

    def load_the_rest(self) -> None:
        """Make the changes that have been checked, and cannot fail."""
        assert self._loading is not None
        self._loading.load_the_rest()

    def _check_names(self, wanted: list[str], skip: Collection[str]) -> None:
        state, source = self._state, self._source
        if unknown := [name for name in skip if name not in state and name not in source.names]:
            raise ValueError(
                f"skip names {listing(map(repr, unknown))}, but state has {listing(state, 20)}."
            )
        if lacking := [name for name in wanted if name not in source.names]:
            raise ValueError(
                f"{source.path} has no entry {listing(map(repr, lacking))}; it has "
                f"{listing(source.names, 20)}. {fixes.with_new(*lacking)}"
            )

    def _check_for_dropped(self, wanted: list[str], skip: Collection[str]) -> None:
        """Warn of saved state that nothing live takes, as when a script adds it in mid-run."""
        source = self._source
        if self._ranks.rank == self._rank and (
            dropped := [
                name
                for name in source.names
                if name not in self._state and name not in skip and source.has(name, self._rank)
            ]
        ):
            self._warnings.append(
                f"The checkpoint has {listing(map(repr, dropped))}, which state lacks, so a run "
                "that goes on from here loses that. To resume exactly, put each entry in state "
                "before restore(), as None if need be. A script that only reads can name them in "
                "skip=, or use read_checkpoint()."
            )
        objects = {label(t.place) for t, _ in self._loads if not isinstance(t, DataTarget)}
        objects |= self._objects  # With those that wait to be resharded.
        # With no live object at all, the script is reading state dicts on purpose.
        for name in wanted if self._objects else ():
            for place, note in self._saved.notes(name, self._rank).items():
                if "class" in note and place not in objects:
                    self._warnings.append(
                        f"'{place}' was an object of class {note['class']}, but state has no "
                        "object there now, so it comes back as a bare state dict. Build the object "
                        "and put it there before restore(), even if it is not in use yet."
                    )

    @functools.cached_property
    def _named_tensors(self) -> dict[str, torch.Tensor]:
        return named_tensors(self._state)

    def _note(self, place: Place) -> dict[str, Any]:
        return self._saved.note(place, self._rank)

    def _match(self, place: Place, live: Any, rebind: Rebind) -> None:
        """Pair `live` with this rank's saved value, or set it aside to be resharded."""
        marked = isinstance(live, PerRank)
        reshard = live._reshard if marked else None
        if marked:
            live, rebind = live.obj, functools.partial(setattr, live, "obj")
        reshard = reshard or getattr(live, "reshard_state", None)
        if reshard and (self._resized or self._is_on_another_mesh(place, live)):
            states = [self._saved.value(place, rank) for rank in range(self._source.world_size)]
            if any(saved is ABSENT for saved in states):
                raise self._lacking(place)
            states = [self._classes.apply(saved, live, place) for saved in states]
            self._reshards.append((place, live, rebind, reshard, states))
            for at, leaf in unmarked_leaves(live, place):
                if isinstance(leaf, torch.nn.Module | Optimizer):
                    self._pair_attributes(target_for(at, leaf, None))
        elif self._resized and marked:
            raise self._cannot_resize(place, "is marked PerRank")
        elif holds_objects(live):
            saved = self._saved.value(place, self._rank)
            for child in members(place, live, rebind, saved, self._classes):
                self._match(*child)
        else:
            saved = self._saved.value(place, self._rank)
            target = self._pair(place, live, rebind, saved, by_name=not (marked or reshard))
            if place not in self._restaged:
                self._pair_attributes(target)
            if self._resized and self._saved.varies(place[0]):
                self._check_replicated(target)

    def _is_on_another_mesh(self, place: Place, live: Any) -> bool:
        """Tell whether an object's place in its data-parallel group has changed."""
        if self._ranks.size == 1 or not hasattr(live, "reshard_state"):
            return False
        states = self._saved.value(place, self._rank), target_for(place, live, None).current
        then, now = (s.get("data_parallel") if isinstance(s, dict) else None for s in states)
        return then != now

    def _pair_all(self, place: Place, live: Any, rebind: Rebind, saved: Any) -> None:
        """Pair `live` with what a reshard function returned for it."""
        if isinstance(live, PerRank):
            live, rebind = live.obj, functools.partial(setattr, live, "obj")
        if holds_objects(live):
            for at, item, rebind_item in members(place, live, rebind, saved, self._classes):
                self._pair_all(at, item, rebind_item, below(saved, at[-1:]))
        else:
            self._pair(place, live, rebind, saved, resharded=True)

    def _pair(
        self,
        place: Place,
        live: Any,
        rebind: Rebind,
        saved: Any,
        resharded: bool = False,
        by_name: bool = False,
    ) -> Target:
        """With `by_name`, layers may come from what other pipeline stages saved."""
        with blaming(place):
            target = target_for(place, live, rebind)
        note, forking, moved = self._note(place), self._purpose == "fork", None
        if by_name and isinstance(target, OptimizerTarget):
            own = SavedOptimizer(saved, note)
            if moved := self._stages.optimizer(target, own, self._named_tensors):
                saved, note = moved.state, note | moved.note | {"added_groups": 0}
                self._restaged.add(place)
        elif by_name and not isinstance(target, DataTarget):
            saved = self._stages.state_dict(target, saved)
        if saved is ABSENT:
            raise self._lacking(place)
        if resharded:
            saved = shard_like(target, saved)
        else:
            saved = self._classes.apply(saved, target.current, place)
        if isinstance(target, OptimizerTarget):
            then = moved.then if moved else None
            if not (moved or resharded):
                then = self._source.parameters(place[0], self._rank, label(place))
            saved = target.match(saved, then, note, self._named_tensors, forking or bool(moved))
        if isinstance(target, ModuleTarget) and isinstance(self._source, TorchFileSource):
            saved = modules.match_foreign_keys(saved, target.current)
        if forking and not isinstance(target, ModuleTarget | DataTarget):
            saved = fork.with_own_options(target, saved)
            target = fork.for_scheduler(target, saved, note)
        if isinstance(live, Optimizer) or (isinstance(live, LRScheduler) and not forking):
            _check_class(target, saved, note)
        target.check(saved)
        self._loads.append((target, saved))
        return target

    def _pair_attributes(self, of: Target) -> None:
        """Pair the state that a module or an optimizer keeps out of its state dict."""
        place, obj = of.place, of.obj
        if not isinstance(obj, torch.nn.Module | Optimizer):
            return
        if not self._note(place):  # The source has only state dicts.
            parts = obj.modules() if isinstance(obj, torch.nn.Module) else ()
            if self._purpose == "resume" and any(map(metrics.is_metric, parts)):
                of.warnings.append(
                    f"The metrics in '{label(place)}' start from zero: the checkpoint is from a "
                    "release that did not save them. Later checkpoints do."
                )
            return
        target = AttributesTarget(of)
        inner = optimizers.hidden_optimizers(obj) if isinstance(obj, Optimizer) else {}
        saved = dict(self._note(place).get("attributes", {}))
        for path in inner.keys() & saved.keys():
            self._pair((*place, path), inner[path], None, saved[path])
        if self._resized:
            ranks = range(self._source.world_size)
            by_rank = [self._saved.note(place, rank).get("attributes", {}) for rank in ranks]
            by_rank = [{k: v for k, v in one.items() if k not in inner} for one in by_rank]
            moving = resize.Attributes(target, by_rank, self._ranks.rank, self._ranks.size)
            saved, self._resizes[target] = moving.saved, moving
        saved = {path: value for path, value in saved.items() if path not in inner}
        homeless = [p for p in saved if not isinstance(p, str) or target.owner_of(p)[0] is None]
        if homeless and self._purpose == "resume":
            lacking = dict.fromkeys(repr(str(path).rpartition(".")[0]) for path in homeless)
            target.warnings.append(
                f"'{label(place)}' lacks the parts {listing(lacking)}, whose saved state is lost. "
                "Before restore(), give it the parts that it had at the save."
            )
        saved = {path: value for path, value in saved.items() if path not in homeless}
        # What was still as the script had set it at the save may have changed here since.
        first_values = {
            path + name: value
            for path, owner in target.owners.items()
            for name, value in self._baseline.changed_settings(owner.obj).items()
        }
        if saved or first_values or target.warnings:
            saved = self._classes.apply(saved, target.current, place)
            self._loads.append((target, first_values | saved))

    def _check_replicated(self, target: Target) -> None:
        """On a new world size, unmarked state takes rank 0's value only if that loses nothing."""
        place = target.place
        values = [self._saved.value(place, rank) for rank in range(self._source.world_size)]
        if not isinstance(target, DataTarget):
            values = self._stages.comparable(place, values)
        if self._ranks.rank == 0:  # It keeps what only it had, such as a table that it writes.
            values = [value for value in values if value is not ABSENT]
        differing = resize.differing_places(values)
        pairs = zip(differing, resize.is_buffer(target, differing), strict=True)
        if rest := [label(place + at) for at, is_buffer in pairs if not is_buffer]:
            raise self._cannot_resize(place, f"differs by rank (at {listing(rest, 3)})")
        if differing:
            target.warnings.append(
                f"The buffers {listing(map(label, differing), 3)} of '{label(place)}' differ by "
                "rank, and the world size has changed. All ranks take rank 0's, as DDP does "
                "before each forward pass."
            )

    def _lacking(self, place: Place) -> ValueError:
        return ValueError(
            f"{self._source.path} has nothing for '{label(place)}' on this rank. "
            + fixes.with_new(place[0])
        )

    def _cannot_resize(self, place: Place, why: str) -> ValueError:
        return ValueError(
            f"'{label(place)}' {why}, and was saved with world size {self._source.world_size}, "
            f"not {self._ranks.size}. Start {self._source.world_size} ranks, or give it "
            f"PerRank(..., reshard=function). {fixes.without(place[0])}"
        )


def _live_values(state: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the live data and objects, and the objects' state dicts."""
    for name in sorted(state):
        for _, value in [(name, state[name]), *leaves(state[name])]:
            yield value.obj if isinstance(value, PerRank) else value
            if is_stateful(value) and not isinstance(value, torch.nn.Module | Optimizer):
                yield target_for((name,), value, None).current


def _check_class(target: Target, saved: Any, note: dict[str, Any]) -> None:
    """Catch what an optimizer's or a scheduler's own loading would accept without a word."""
    name, kind = label(target.place), zero.class_name(target.obj)
    if note.get("class", kind) != kind:
        target.warnings.append(
            f"'{name}' was saved as {note['class']}, and that state now goes into {kind}. If the "
            "script switches in mid-run, keep both in state from the start. "
            + fixes.without(target.place[0])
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
