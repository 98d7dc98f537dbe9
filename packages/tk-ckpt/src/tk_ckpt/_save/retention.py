"""Which checkpoints stay: the newest, the best and the milestones, counting only sound ones."""

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tk_ckpt._base.tree import listing
from tk_ckpt._common import logger
from tk_ckpt._format.manifest import DamagedError, Manifest, checksum
from tk_ckpt._read.reader import Reader
from tk_ckpt._storage import Folder, Store

_CHEAP_TO_READ = 32 << 20  # Bytes. A best checkpoint up to this size is verified at every save.


class Best(NamedTuple):
    metric: str
    mode: str
    kept: int


@dataclass
class Summary:
    """What is remembered of a checkpoint, so that its manifest is parsed only once."""

    metrics: dict[str, Any]
    sizes: dict[str, int]
    manifest_checksum: str
    kept: dict[str, list[int]] | None  # For each reason, the steps that then stayed for it.
    non_finite: list[str] | None
    stamps: list[Hashable] | None = None  # Of its files, when they were last seen to be sound.


class Retention:
    """The rules for one store. It is used by one thread at a time."""

    def __init__(
        self, store: Store, keep: int | None, keep_every: int | None, best: Best | None
    ) -> None:
        self._store, self.keep, self.keep_every, self.best = store, keep, keep_every, best
        self._known: dict[int, Summary] = {}
        self._damaged: set[int] = set()
        self._inherited: set[int] = set()  # Steps that stay by an earlier Checkpointer's rules.
        self.own_step: int | None = None  # The one that this job has last saved or restored.

    def forget(self, steps: list[int] | None = None) -> None:
        """Drop what is remembered of these steps, or of all: they may have been saved again."""
        for step in list(self._known) if steps is None else steps:
            self._known.pop(step, None)
            self._damaged.discard(step)

    def note_saved(self, step: int, known: Summary) -> None:
        """Remember a checkpoint that this job has just written, and so need not read back."""
        self._known[step], self.own_step = known, step
        with contextlib.suppress(OSError, DamagedError):  # `_is_sound` will report it.
            known.stamps = _stamps(self._store.folder(step), known.sizes)

    def metrics(self, step: int) -> dict[str, Any] | None:
        """Return a checkpoint's metrics, or None if it has no manifest that can be read."""
        if step not in self._known:
            try:
                self._known[step] = _summary(self._store.folder(step).manifest())
            except (ValueError, OSError) as error:
                # A folder of the user's own may have such a name, but then it has no data file.
                if isinstance(error, DamagedError) and self._store.folder(step).has_data():
                    self._note_damage(step, error)
                return None
        return self._known[step].metrics

    def require_metric(self, metrics: dict[str, Any], steps: list[int]) -> None:
        """Refuse metrics that lack the one of `best`, unless a checkpoint shows that it comes."""
        if self.best is None or not metrics or (name := self.best.metric) in metrics:
            return
        if not any(name in (self.metrics(step) or ()) for step in reversed(steps)):
            raise ValueError(
                f"best goes by {name!r}, but the metrics are {listing(map(repr, metrics))}, so the "
                f"best checkpoint would be deleted. Use one name in both places. If {name!r} "
                "comes only with later saves, give it as None until then."
            )

    def last_good_step(self, steps: list[int]) -> int | None:
        readable = (step for step in reversed(steps) if self.metrics(step) is not None)
        return next((step for step in readable if not self._known[step].non_finite), None)

    def reasons(self, steps: list[int], new: int, metrics: dict[str, Any]) -> dict[str, list[int]]:
        """Return why checkpoints stay, for the manifest of step `new`, which joins `steps`.

        A reason in the newest manifest is handed on, unless this Checkpointer has a rule for it.
        """
        newest = next((step for step in reversed(steps) if self.metrics(step) is not None), None)
        earlier = {} if newest is None else self._known[newest].kept
        if earlier is None:
            earlier = {"unknown": self._unexplained(steps)}
        own, present = {}, {*steps, new}
        if self.keep_every:
            own["keep_every"] = sorted(step for step in present if step % self.keep_every == 0)
        if self.best:
            older = [step for step in steps if step != new]
            ranking = _ranked(self._scores(older) | {new: metrics}, self.best)
            sound = [step for step in ranking if step == new or step not in self._damaged]
            own[f"best {self.best.metric}"] = sound[: self.best.kept]
        inherited = {
            reason: [step for step in kept if step in present]
            for reason, kept in earlier.items()
            if reason not in own and not (reason == "unknown" and len(own) == 2)
        }
        self._inherited = {step for kept in inherited.values() for step in kept}
        return {reason: kept for reason, kept in (inherited | own).items() if kept}

    def _unexplained(self, steps: list[int]) -> list[int]:
        """Return what other rules may have kept, under a release that recorded no reasons."""
        found = {
            s for s in steps[: -(self.keep or 3)] if not self.keep_every or s % self.keep_every
        }
        if self.best:
            return sorted(found - set(self._ranking(steps)[: self.best.kept]))
        scores = self._scores(steps)
        for name in {name for metrics in scores.values() for name in metrics}:
            for ranking in (_ranked(scores, Best(name, mode, 1)) for mode in ("min", "max")):
                found.update(ranking[:1] if ranking[1:] else ())
        return sorted(found)

    def best_step(self) -> int | None:
        """Return the sound checkpoint with the best metric; the earliest of equals."""
        ranking = self._ranking(self._store.steps()) if self.best else ()
        return next((step for step in ranking if self._is_sound(step, among_best=True)), None)

    def prune(self) -> None:
        """Delete the checkpoints that no rule keeps."""
        if self.keep is None:
            return
        steps = self._store.steps()
        ranking, sound, old = self._ranking(steps), 0, []
        for step in reversed(steps):
            if sound < self.keep:
                sound += self.metrics(step) is not None and self._is_sound(step)
            elif step not in self._inherited and (not self.keep_every or step % self.keep_every):
                old.append(step)
        # A folder without a sound manifest may not be ours, or may be of a later release.
        old = [step for step in old if self.metrics(step) is not None]
        # Before a runner-up goes, every byte of the better ones must be known to be sound.
        thorough = not set(old).isdisjoint(ranking[self.best.kept :] if self.best else ())
        best, sound = set(), 0
        for step in ranking:
            if self.best and sound < self.best.kept:
                best.add(step)  # A damaged one stays too, as some of it may be salvaged.
                sound += self._is_sound(step, True, thorough)
        if doomed := [step for step in old if step not in best]:
            self.forget(doomed)
            self._store.delete(doomed)

    def _ranking(self, steps: list[int]) -> list[int]:
        return _ranked(self._scores(steps), self.best) if self.best else []

    def _scores(self, steps: list[int]) -> dict[int, dict[str, Any]]:
        return {step: self.metrics(step) or {} for step in steps}

    def _is_sound(self, step: int, among_best: bool = False, thorough: bool = False) -> bool:
        """Check the manifest and the files' sizes, and read the data if there is a reason to."""
        known, folder = self._known[step], self._store.folder(step)
        if step in self._damaged:
            return False
        try:
            stamps = _stamps(folder, known.sizes)
            if (
                checksum(folder.read_manifest()) != known.manifest_checksum
                or (thorough if known.stamps is None else stamps != known.stamps)
                or (among_best and sum(known.sizes.values()) <= _CHEAP_TO_READ)
            ):
                with Reader(folder, folder.manifest()) as reader:
                    reader.verify_rest()
                known.stamps = stamps
        except DamagedError as error:
            if folder.exists():  # Or else someone has deleted it.
                self._note_damage(step, error)
            return False
        except (OSError, ValueError) as error:
            logger.warning("Cannot check %s, so older ones stay for now: %s", folder.path, error)
            return False
        return True

    def _note_damage(self, step: int, error: DamagedError) -> None:
        if step not in self._damaged:
            self._damaged.add(step)
            logger.warning("%s It no longer counts for `keep` or `best`; sound ones do.", error)


def _ranked(scores: dict[int, dict[str, Any]], best: Best) -> list[int]:
    """Return the steps that have the metric, the best first."""
    ranked = []
    for step, metrics in scores.items():
        value = metrics.get(best.metric)
        if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
            ranked.append((-value if best.mode == "max" else value, step))
    return [step for _, step in sorted(ranked)]


def _summary(found: Manifest) -> Summary:
    sizes = {name: file["size"] for name, file in found.files.items()}
    return Summary(found.metrics, sizes, checksum(found.raw), found.kept, found.non_finite)


def _stamps(folder: Folder, sizes: dict[str, int]) -> list[Hashable]:
    stamps = []
    for name, size in sizes.items():
        with contextlib.closing(folder.open(name, size)) as file:
            stamps.append(file.stamp)
    return stamps
