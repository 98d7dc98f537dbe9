"""Pairing each live object with what a source holds for it, and checking that they fit."""

import functools
from collections.abc import Collection, MutableMapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tk_ckpt import _torch
from tk_ckpt._base import records
from tk_ckpt._base.tree import Place, blaming, label, listing
from tk_ckpt._format.manifest import ABSENT, IMPLICIT
from tk_ckpt._restore import fixes
from tk_ckpt._restore.loading import Loading
from tk_ckpt._restore.matching import implicit, options, resize, stages
from tk_ckpt._restore.matching.context import Context
from tk_ckpt._restore.matching.data import Split, check_entry
from tk_ckpt._restore.reading.placement import Placer, arrived, shard_like
from tk_ckpt._restore.reading.sources import TorchFileSource
from tk_ckpt._restore.targets import DataTarget, Load, OptimizerTarget, Target, target_for
from tk_ckpt._state.capture import state_of
from tk_ckpt._state.classes import Classes
from tk_ckpt._state.export import Exporter
from tk_ckpt._state.implicit import generators
from tk_ckpt._state.kinds import modules, optimizers, zero
from tk_ckpt._state.merge import Kept, Merger, build
from tk_ckpt._state.objects import is_stateful, stateful_objects
from tk_ckpt._state.per_rank import PerRank, Reshard


class Plan:
    """Making one changes nothing: it checks the fit, and requests the tensors from the source.

    Args:
        live_keys: What `keys_of_all_stages` has returned.
        streams: This rank's `generators.places`.
    """

    def __init__(
        self, job: Context, skip: Collection[str], live_keys: stages.Keys, streams: dict[str, int]
    ) -> None:
        inventory, state = job.inventory, job.inventory.state
        self._job, self._live_keys, self.source = job, live_keys, job.source
        wanted = {name: state[name] for name in sorted(state) if name not in skip}
        _check_names(job, wanted, skip)
        objects = [obj for _, obj in stateful_objects(wanted)]
        homes = [inventory.homes[id(obj)] for obj in objects]
        job.holders.update(at[:end] for at in homes for end in range(1, len(at) + 1))
        self._trains = job.purpose != "fork" and bool(optimizers.among(objects))
        self._resumes = self._trains and job.source.has(IMPLICIT, job.old_rank)
        self._loads: list[Load] = []
        self._reshards: list[tuple[DataTarget, Reshard, Any]] = []  # With all old ranks' states.
        self._paired: set[str] = set()  # The places of the saved objects that have a live one.

        for name in wanted:
            if job.value((name,)) is ABSENT and (name,) not in job.holders:
                raise _lacking(job, (name,))
            self._add_entry(name)
        if job.purpose == "resume":
            self._add_missing_entries(skip)
        if self._resumes and not inventory.lists_generators:
            self._add_generators(streams)
        self._loads += implicit.saved_gradients(job, objects, self._resumes)
        keep_options = options.for_fork if job.purpose == "fork" else options.for_resume
        loads = keep_options(self._loads, job.note)
        request = Placer(job.source, [target for target, _ in loads]).request
        self._loads = [(target, request(saved, target)) for target, saved in loads]
        self._reshards = [(t, how, request(states, None)) for t, how, states in self._reshards]
        live = {label(place): value for place, value in inventory.values} | inventory.named
        self._classes = Classes(state)
        self.loading = Loading(Merger(self._classes, live, job.writable), self._classes)

    def devices(self) -> set[torch.device]:
        targets = (target for target, _ in self._loads if not target.implicit)
        return {tensor.device for target in targets for tensor in target.tensors.values()}

    def load_what_can_fail(self) -> list[str]:
        """Begin the `loading`, once the source has been read. Return this rank's warnings."""
        self._loads = [(target, arrived(saved)) for target, saved in self._loads]
        for target, reshard, states in self._reshards:
            place, live = target.place, target.obj
            like = state_of(live) if is_stateful(live) else live
            states = [build(state, like, place, self._classes) for state in arrived(states)]
            with blaming(place):
                saved = reshard(states, self._job.rank, self._job.size)
            saved = saved if is_stateful(live) else Exporter().export(saved, place)
            self._add(target, saved, resharded=True)
        self.loading.load_what_can_fail(self._loads)
        of_targets = [text for target, _ in self._loads for text in target.warnings]
        return [*self._job.warnings, *self._classes.warnings.values(), *of_targets]

    def _add_entry(self, name: str) -> None:
        job, state = self._job, self._job.inventory.state
        mark = name not in state and name in job.source.marked
        rebind = functools.partial(_rebind_entry, state, name, mark)
        self._add(DataTarget((name,), state.get(name, ABSENT), rebind), job.value((name,)))

    def _add_missing_entries(self, skip: Collection[str]) -> None:
        """Bring back what the script added to `state` in mid-run. An object cannot be made here."""
        job, source, state = self._job, self._job.source, self._job.inventory.state
        notes = {n: job.saved.notes(n, job.old_rank) for n in source.names if n not in skip}
        is_run = any("names" in note for own in notes.values() for note in own.values())
        if is_run and not self._trains:  # The script evaluates, and has listed what it needs.
            return
        for name, own in notes.items():
            lost = [at for at, note in own.items() if "class" in note and at not in self._paired]
            is_missing = name not in state and source.has(name, job.old_rank)
            # With no live object at all, the script is reading state dicts on purpose.
            if lost and self._paired and job.rank == job.old_rank:
                self._tell_of_lost(lost[0], own[lost[0]], is_missing)
            if lost or not is_missing:
                continue
            # Earlier releases brought nothing back, and no function can reshard what is missing.
            differs = job.resized and (name in source.marked or job.saved.varies(name))
            if source.version > 2 and isinstance(state, MutableMapping) and not differs:
                self._add_entry(name)
            else:
                job.warnings.append(
                    f"The checkpoint has {name!r}, which state lacks, so the run goes on without "
                    "it. Put it in state before restore(), as None if need be, or name it in skip=."
                )

    def _tell_of_lost(self, place: str, note: dict[str, Any], is_missing: bool) -> None:
        text = f"'{place}' was an object of class {note['class']}, but state has no object there"
        fix = "Build it and put it there before restore(), even if it is not in use yet."
        if note.get("late") and self._trains:
            raise ValueError(f"{text}, as the script made it in mid-run. {fix}")
        fate = "the run goes on without it" if is_missing else "it comes back as a bare state dict"
        self._job.warnings.append(f"{text} now, so {fate}. {fix} To drop it, name it in skip=.")

    def _add_generators(self, streams: generators.Places) -> None:
        job, place, live = self._job, (IMPLICIT, "generators"), generators.Generators()
        if (own := job.value(place)) is ABSENT:
            return
        if job.resized or own["streams"]["torch"] != live.streams()["torch"]:
            states = job.by_rank(place)
            then = generators.places([state["streams"] for state in states])
            if job.resized or then[job.rank]["torch"] != streams["torch"]:
                reshard = functools.partial(generators.reshard, streams)
                self._reshards.append((DataTarget(place, live), reshard, states))
                return
        self._loads.append((Target(place, live), own))

    def _add(
        self, target: DataTarget, saved: Any, resharded: bool = False, marked: bool = False
    ) -> None:
        """Pair data with its saved tree, and likewise each object in it."""
        claim = functools.partial(self._claim, resharded=resharded, marked=marked)
        rest = Split(self._job, target, claim).run(saved)
        if type(rest) is not Kept:
            check_entry(target.place, target.obj, rest)
            self._loads.append((target, shard_like(target, rest) if resharded else rest))
            if not (resharded or marked):
                resize.check_replicated(self._job, target)

    def _claim(self, place: Place, live: Any, saved: Any, resharded: bool, marked: bool) -> bool:
        """Pair what is per rank or has a state dict, and tell whether `live` is either."""
        job, obj, rebind, reshard = self._job, live, None, None
        if is_mark := isinstance(live, PerRank):
            obj, rebind, reshard = live.obj, functools.partial(setattr, live, "obj"), live._reshard
        if is_stateful(obj) or hasattr(type(obj), "reshard_state"):
            reshard = reshard or getattr(obj, "reshard_state", None)
        if reshard and not resharded and (job.resized or _is_on_another_mesh(job, obj, saved)):
            states = job.by_rank(place)
            if any(state is ABSENT for state in states):
                raise _lacking(job, place)
            self._reshards.append((DataTarget(place, obj, rebind), reshard, states))
            for at, one in stateful_objects({"": obj}):
                self._add_attributes(target_for((*place, *at[1:]), one))
        elif is_mark:
            if job.resized and not resharded:
                raise resize.refusal(job, place, "is marked PerRank")
            if saved is ABSENT:
                raise _lacking(job, place)
            self._add(DataTarget(place, obj, rebind), saved, resharded, marked=True)
        elif is_stateful(obj) and (records.kind_of(saved) != "object" or job.note(place)):
            target = self._pair(place, obj, saved, resharded, not (marked or reshard or resharded))
            if not resharded:
                self._add_attributes(target)
                resize.check_replicated(job, target)
        else:
            return False
        return True

    def _pair(
        self, place: Place, live: Any, saved: Any, resharded: bool = False, by_name: bool = False
    ) -> Target:
        """Pair an object with its state dict. With `by_name`, layers may come from other stages."""
        with blaming(place):
            target = target_for(place, live)
        job, note, own, then = self._job, self._job.note(place), saved, None
        if by_name and not isinstance(target, OptimizerTarget):
            saved = stages.state_dict(job, self._live_keys, target, own)
        elif by_name and (joined := stages.optimizer(job, self._live_keys, target, own)):
            saved, then, note = joined.state, joined.then, note | joined.note | {"added_groups": 0}
        if moved := saved is not own:
            job.moved.add(place)
        if saved is ABSENT:
            raise _lacking(job, place)
        saved = shard_like(target, saved) if resharded else saved
        is_fork = job.purpose == "fork"
        if isinstance(target, OptimizerTarget):
            if not (moved or resharded):
                then = job.source.parameters(place[0], job.old_rank, label(place))
            saved = target.match(saved, then, note, job.inventory.named, regroup=is_fork or moved)
        if isinstance(live, torch.nn.Module) and isinstance(job.source, TorchFileSource):
            saved = modules.match_foreign_keys(saved, target.current)
        if isinstance(live, Optimizer) or (isinstance(live, LRScheduler) and not is_fork):
            _check_class(target, saved, note)
        target.check(saved)
        self._loads.append((target, saved))
        return target

    def _add_attributes(self, of: Target) -> None:
        """Pair the state that an object keeps out of its state dict."""
        job, attributes = self._job, self._job.note(of.place).get("attributes", ())
        self._paired.add(label(of.place))
        for path, inner in optimizers.hidden_optimizers(of.obj).items():
            if path in attributes:
                self._paired.add(label((*of.place, path)))
                self._pair((*of.place, path), inner, attributes[path])
        for target, saved in implicit.saved_attributes(job, of, self._resumes):
            split = Split(job, target, has_views=isinstance(of.obj, Optimizer))
            self._loads.append((target, split.run(saved)))


def _check_names(job: Context, wanted: Collection[str], skip: Collection[str]) -> None:
    state, source = job.inventory.state, job.source
    if unknown := [name for name in skip if name not in state and name not in source.names]:
        raise ValueError(
            f"skip names {listing(map(repr, unknown))}, but state has {listing(state, 20)}."
        )
    if lacking := [name for name in wanted if name not in source.names]:
        raise ValueError(
            f"{source.path} has no entry {listing(map(repr, lacking))}; it has "
            f"{listing(source.names, 20)}. {fixes.without(*lacking)}"
        )


def _lacking(job: Context, place: Place) -> ValueError:
    fix = fixes.without(place[0])
    return ValueError(f"{job.source.path} has nothing for '{label(place)}' on this rank. {fix}")


def _is_on_another_mesh(job: Context, live: Any, saved: Any) -> bool:
    """Tell whether an object's place in its data-parallel group has changed."""
    if job.size == 1 or not (hasattr(live, "reshard_state") and is_stateful(live)):
        return False
    states = saved, state_of(live)
    then, now = (s.get("data_parallel") if isinstance(s, dict) else None for s in states)
    return then != now


def _rebind_entry(state: Any, name: str, mark: bool, value: Any) -> None:
    if not isinstance(state, MutableMapping):
        raise TypeError(f"Cannot restore '{name}', as state is immutable. Make state a dict.")
    if value is ABSENT:
        del state[name]
    else:
        state[name] = PerRank(value) if mark else value


def _check_class(target: Target, saved: Any, note: dict[str, Any]) -> None:
    """Catch what an optimizer's or a scheduler's own loading would accept without a word."""
    name, kind = label(target.place), zero.class_name(target.obj)
    if note.get("class", kind) != kind:
        text, fix = f"'{name}' was saved as {note['class']}", fixes.without(target.place[0])
        if note.get("late"):
            raise ValueError(
                f"{text}, to which the script switched in mid-run, and is now {kind}. Keep both in "
                f"state from the start. {fix}"
            )
        target.warnings.append(f"{text}, and that state now goes into {kind}. {fix}")
    if _count_lambdas(saved) > _count_lambdas(target.current):
        raise ValueError(f"'{name}' has fewer functions than at the save. {fixes.UNFREEZING}")


def _count_lambdas(state: Any) -> int:
    own = len(state.get("lr_lambdas", ())) if isinstance(state, dict) else 0
    return max([own, *map(_count_lambdas, _torch.inner_schedulers(state))])
