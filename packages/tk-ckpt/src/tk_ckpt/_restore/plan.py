"""Matching the live state with a source, and then changing all of it or none."""

import functools
import logging
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import torch

from tk_ckpt._base.tree import DICTS, SEQUENCES, Place, blaming, children, label, leaves, listing
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore.placement import Placer, arrived, shard_like
from tk_ckpt._restore.sources import Source, TorchFileSource
from tk_ckpt._state import modules
from tk_ckpt._state.capture import is_stateful
from tk_ckpt._state.compare import differences, summary
from tk_ckpt._state.in_place import Filled
from tk_ckpt._state.per_rank import PerRank, Reshard
from tk_ckpt._state.targets import DataTarget, ModuleTarget, OptimizerTarget, Target, target_for

logger = logging.getLogger("tk.ckpt")

Purpose = Literal["resume", "fallback", "fork"]
Rebind = Callable[[Any], None] | None


def _holds_objects(value: Any) -> bool:
    return children(value) is not None and any(
        isinstance(leaf, PerRank | torch.Generator) or is_stateful(leaf)
        for _, leaf in leaves(value)
    )


def _below(saved: Any, keys: Place) -> Any:
    for key in keys:
        if type(saved) in DICTS:
            saved = saved.get(key, ABSENT)
        else:
            inside = type(saved) in SEQUENCES and type(key) is int and key < len(saved)
            saved = saved[key] if inside else ABSENT
    return saved


def _rebinder(container: Any, key: Any) -> Rebind:
    if isinstance(container, tuple) or (
        isinstance(container, Mapping) and not isinstance(container, MutableMapping)
    ):
        return None
    return functools.partial(operator.setitem, container, key)


class Plan:
    """Making one changes nothing: it checks the fit, and requests the tensors from the source."""

    def __init__(
        self,
        state: Mapping[str, Any],
        skip: Collection[str],
        source: Source,
        ranks: Ranks,
        *,
        purpose: Purpose = "resume",
    ) -> None:
        self._purpose = purpose
        self._source, self._ranks = source, ranks
        self._resized = source.world_size != ranks.size
        self._rank = 0 if self._resized else ranks.rank
        self._value = functools.cache(source.value)
        self._loads: list[tuple[Target, Any]] = []
        self._reshards: list[tuple[Place, Any, Rebind, Reshard, Any]] = []
        self._undo: list[Callable[[], None]] = []

        if unknown := [name for name in skip if name not in state and name not in source.names]:
            raise ValueError(
                f"skip names {listing(map(repr, unknown))}, but state has {listing(state, 20)}."
            )
        wanted = [name for name in state if name not in skip]
        if lacking := [name for name in wanted if name not in source.names]:
            raise ValueError(
                f"{source.path} has no entry {listing(map(repr, lacking))}; it has "
                f"{listing(source.names, 20)}. Restore with skip={lacking!r} to leave out what is "
                "new."
            )
        for name in wanted:
            self._match((name,), state[name], _rebinder(state, name))
        placer = Placer(source, [target for target, _ in self._loads])
        self._loads = [(target, placer.request(saved, target)) for target, saved in self._loads]
        self._reshards = [(*rest, placer.request(saved, None)) for *rest, saved in self._reshards]  # type: ignore[misc]

    def devices(self) -> set[torch.device]:
        return {tensor.device for target, _ in self._loads for tensor in target.tensors.values()}

    def _saved(self, place: Place, rank: int) -> Any:
        return _below(self._value(place[0], rank), place[1:])

    def _match(self, place: Place, live: Any, rebind: Rebind) -> None:
        """Pair `live` with this rank's saved value, or set it aside to be resharded."""
        marked = isinstance(live, PerRank)
        reshard = live._reshard if marked else None
        if marked:
            live, rebind = live.obj, functools.partial(setattr, live, "obj")
        reshard = reshard or getattr(live, "reshard_state", None)
        if self._resized and reshard:
            states = [self._saved(place, rank) for rank in range(self._source.world_size)]
            if any(saved is ABSENT for saved in states):
                raise self._lacking(place)
            self._reshards.append((place, live, rebind, reshard, states))
        elif self._resized and marked:
            raise self._cannot_resize(place, "is marked PerRank")
        elif _holds_objects(live):
            for child in self._children(place, live, self._saved(place, self._rank)):
                self._match(*child)
        else:
            target = self._pair(place, live, rebind, self._saved(place, self._rank))
            if self._resized and self._source.varies(place[0]):
                self._check_replicated(target)

    def _pair_all(self, place: Place, live: Any, rebind: Rebind, saved: Any) -> None:
        """Pair `live` with what a reshard function returned for it."""
        if isinstance(live, PerRank):
            live, rebind = live.obj, functools.partial(setattr, live, "obj")
        if _holds_objects(live):
            for at, item, rebind_item in self._children(place, live, saved):
                self._pair_all(at, item, rebind_item, _below(saved, at[-1:]))
        else:
            self._pair(place, live, rebind, saved, whole=True)

    def _children(self, place: Place, live: Any, saved: Any) -> Iterator[tuple[Place, Any, Rebind]]:
        if type(live) in DICTS and type(saved) in DICTS:
            items = dict.fromkeys(saved) | dict(live)
        elif type(live) in SEQUENCES and type(saved) in SEQUENCES and len(live) == len(saved):
            items = dict(enumerate(live))
        else:
            raise ValueError(
                f"'{label(place)}' is a {type(live).__name__} of {len(live)} but was saved as "
                f"{summary(saved)}."
            )
        return (((*place, key), item, _rebinder(live, key)) for key, item in items.items())

    def _pair(
        self, place: Place, live: Any, rebind: Rebind, saved: Any, whole: bool = False
    ) -> Target:
        if saved is ABSENT:
            raise self._lacking(place)
        with blaming(place):
            target = target_for(place, live, rebind)
        if whole:
            saved = shard_like(target, saved)
        if isinstance(target, OptimizerTarget) and not whole:
            target.then = self._source.parameters(place[0], self._rank, label(place))
        if isinstance(target, ModuleTarget) and isinstance(self._source, TorchFileSource):
            saved = modules.match_foreign_keys(saved, target.current)
        target.check(saved)
        self._loads.append((target, saved))
        return target

    def _check_replicated(self, target: Target) -> None:
        """On a new world size, unmarked state takes rank 0's value only if that loses nothing."""

        def compare(a: Stored, b: Stored) -> str | None:
            return None if a.record.pieces == b.record.pieces else "values"

        place = target.place
        first, *others = (self._saved(place, rank) for rank in range(self._source.world_size))
        if self._ranks.rank == 0:  # It keeps what only it had, such as a table that it writes.
            others = [other for other in others if other is not ABSENT]
        differing = {at: 0 for other in others for at, _ in differences(first, other, (), compare)}
        buffers = modules.buffer_keys(target.obj) if isinstance(target, ModuleTarget) else set()
        if rest := [label(place + at) for at in differing if not (at and at[0] in buffers)]:
            raise self._cannot_resize(place, f"differs by rank (at {listing(rest, 3)})")
        if differing:
            logger.warning(
                "The buffers %s of '%s' differ by rank, and the world size has changed. All ranks "
                "take rank 0's, as DDP does before each forward pass.",
                listing((at[0] for at in differing), 3),
                label(place),
            )

    def _lacking(self, place: Place) -> ValueError:
        return ValueError(
            f"{self._source.path} has nothing for '{label(place)}' on this rank. Restore with "
            f"skip=[{place[0]!r}] to leave it out."
        )

    def _cannot_resize(self, place: Place, why: str) -> ValueError:
        return ValueError(
            f"'{label(place)}' {why}, and was saved with world size {self._source.world_size}, "
            f"not {self._ranks.size}. Give it PerRank(..., reshard=function), or restore with "
            f"skip=[{place[0]!r}]."
        )

    def load_what_can_fail(self) -> None:
        """With the source read: run the users' own loading code. `undo` takes it back."""
        self._loads = [(target, arrived(saved)) for target, saved in self._loads]
        for place, live, rebind, reshard, states in self._reshards:
            with blaming(place):
                saved = reshard(arrived(states), self._ranks.rank, self._ranks.size)
            self._pair_all(place, live, rebind, saved)
        loads = [(target, saved) for target, saved in self._loads if target.can_fail]
        backups = [target.backup() for target, _ in loads]
        for (target, saved), undo in zip(loads, backups, strict=True):
            # Optimizers are put back last, since putting back a scheduler sets their rates.
            last = isinstance(target, OptimizerTarget)
            self._undo.insert(len(self._undo) if last else 0, undo)
            with blaming(target.place):
                target.load(saved, {})

    def undo(self) -> None:
        for undo in self._undo:
            try:
                undo()
            except Exception:
                logger.exception("An object did not take back its own state.")

    def load_the_rest(self) -> None:
        """Copy into tensors and rebind plain data, which has been checked and cannot fail."""
        filled: Filled = {}
        # Modules go first: a dict that starts out with a model's tensors must not overwrite them.
        for target, saved in sorted(self._loads, key=lambda load: isinstance(load[0], DataTarget)):
            if not target.can_fail:
                target.load(saved, filled)
            elif isinstance(target, ModuleTarget):
                target.claim(saved, filled)
