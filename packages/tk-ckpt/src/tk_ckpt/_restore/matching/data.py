"""Going through live data and its saved tree side by side."""

from collections.abc import Callable
from typing import Any

import torch

from tk_ckpt._base import records
from tk_ckpt._base.tensors import is_expanded, is_real
from tk_ckpt._base.tree import ATOMS, DICTS, SEQUENCES, Place, children, label, leaves, replaced
from tk_ckpt._common.generators import generator_kind, is_generator
from tk_ckpt._format.compare import summary
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.stand_ins import Mark
from tk_ckpt._format.tensor_info import as_tensor
from tk_ckpt._format.values import as_saved
from tk_ckpt._restore.matching.context import Context
from tk_ckpt._restore.targets import DataTarget
from tk_ckpt._state.export import OVERWRITTEN
from tk_ckpt._state.kinds.modules import describe_shape, fits
from tk_ckpt._state.merge import Kept, state_for
from tk_ckpt._state.objects import contents, is_object
from tk_ckpt._state.per_rank import PerRank

Claim = Callable[[Place, Any, Any], bool]


class Split:
    """Checks one target's data, and hands out the objects in it that are restored by other means.

    Args:
        claim: Is given a place and its live and saved value. It tells whether it takes them.
        has_views: The data's owner may have views of its tensors, so those that fit are kept.
    """

    def __init__(
        self, job: Context, target: DataTarget, claim: Claim | None = None, has_views: bool = False
    ) -> None:
        self._job, self._target, self._claim, self._has_views = job, target, claim, has_views

    def run(self, saved: Any) -> Any:
        target = self._target
        rest = self._rest(target.place, (), target.obj, saved, not target.implicit)
        target.check(rest)
        return rest

    def _rest(self, place: Place, at: Place, live: Any, saved: Any, listed: bool) -> Any:
        """Return `saved`, with `Kept` for the claimed objects.

        `place` has the live keys, and `at` the saved ones from the target down. What is `listed`
        is in no plain object, and its tensors must fit.
        """
        if type(saved) is Mark:
            return saved
        if self._claim and self._claim(place, live, saved):
            self._target.kept.append(at)
            return Kept(live)
        if isinstance(live, OVERWRITTEN) and self._is_in_place(place):
            self._job.writable.add(place)
        kind, parts, known = records.kind_of(saved), contents(live), children(saved)
        if place in self._job.holders:
            _check_holder(place, live, saved)
        elif kind == "columns" and listed:
            self._job.writable.update(at for at, leaf in leaves(live, place) if is_real(leaf))
        if parts is None or known is None or kind == "columns":
            self._leaf(place, at, live, saved, listed)
            return saved
        if kind == "object":
            listed = self._target.joins_shards = False
        items, changes = dict(known), {}
        for key, item in parts:
            name = key if type(key) in ATOMS or key in items else as_saved(key)
            old = items.get(name, ABSENT)
            is_needed = isinstance(item, PerRank) or (*place, key) in self._job.holders
            if is_needed or (type(item) not in ATOMS and old is not ABSENT):
                new = self._rest((*place, key), (*at, name), item, old, listed)
                if new is not old:
                    changes[name] = new
        return replaced(saved, changes) if changes else saved

    def _is_in_place(self, place: Place) -> bool:
        """Tell whether the run had changed a value without replacing it."""
        return self._has_views or bool(self._job.note(place).get("in_place"))

    def _leaf(self, place: Place, at: Place, live: Any, saved: Any, listed: bool) -> None:
        tensor, is_entry = as_tensor(saved), listed and not at and saved is not None
        if is_real(live) and (tensor is not None or is_entry):
            self._target.models[at] = live
            if listed or (live.requires_grad and live.is_leaf):
                _check_shape(place, live, saved)
            elif not (place in self._job.writable and _can_take(live, saved)):
                self._job.writable.discard(place)
                return
            self._job.writable.add(place)
            self._target.tensors[at] = live
        elif listed and is_generator(live) and (is_generator(saved) or is_entry):
            is_state = isinstance(live, torch.Generator) and tensor is not None
            if not is_state and state_for(live, saved) is None:
                was = generator_kind(saved) if is_generator(saved) else "something else"
                raise ValueError(
                    f"'{label(place)}' is a {generator_kind(live)} but was saved as {was}. Make "
                    "the same kind of generator."
                )


def check_entry(place: Place, live: Any, saved: Any) -> None:
    """Refuse to replace a plain object, which the script refers to, by something else."""
    if is_object(live) and not records.kind_of(live) and records.kind_of(saved) != "object":
        raise ValueError(
            f"'{label(place)}' is a {type(live).__name__} with no state dict, but was saved as "
            f"{summary(saved)}. Put None in its place to accept whatever was saved."
        )


def _can_take(live: torch.Tensor, saved: Any) -> bool:
    is_own = not (live.grad_fn or live.is_meta or is_expanded(live))
    return is_own and fits(live, saved) and live.dtype == as_tensor(saved).dtype


def _check_shape(place: Place, live: torch.Tensor, saved: Any) -> None:
    # An empty tensor is there to be grown.
    if not fits(live, saved) and (live.numel() or live.requires_grad):
        raise ValueError(
            f"The tensor '{label(place)}' has shape {describe_shape(live)} but was saved as "
            f"{describe_shape(saved)}. Give it that shape, or put None in its place to accept "
            "whatever was saved."
        )


def _check_holder(place: Place, live: Any, saved: Any) -> None:
    if type(live) in SEQUENCES:
        alike = type(saved) in SEQUENCES and len(live) == len(saved)
    elif type(live) in DICTS:
        alike = type(saved) in DICTS
    else:
        alike = records.kind_of(saved) == (records.kind_of(live) or "object")
    if not alike:
        raise ValueError(
            f"'{label(place)}' is a {type(live).__name__} of {len(dict(contents(live) or ()))} but "
            f"was saved as {summary(saved)}. Before restore(), give it the objects that it had at "
            "the save."
        )
