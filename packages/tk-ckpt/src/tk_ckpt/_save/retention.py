"""Which checkpoints stay: the newest, the best and the lasting ones, counting only sound ones."""

import contextlib
import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tk_ckpt._format.manifest import DamagedError, Manifest, checksum
from tk_ckpt._read.reader import Reader
from tk_ckpt._storage import Folder, Store

logger = logging.getLogger("tk.ckpt")

_CHEAP_TO_READ = 32 << 20  # Bytes. A best checkpoint up to this size is verified at every save.


class Best(NamedTuple):
    metric: str
    mode: str
    kept: int


@dataclass
class _Known:
    """What is remembered of a checkpoint, so that its manifest is parsed only once."""

    metrics: dict[str, Any]
    sizes: dict[str, int]
    manifest_checksum: str
    stamps: list[Hashable] | None = None  # Of its files, when they were last seen to be sound.
    damaged: bool = False


class Retention:
    """The rules for one store. It is used by one thread at a time."""

    def __init__(
        self, store: Store, keep: int | None, keep_every: int | None, best: Best | None
    ) -> None:
        self._store, self.keep, self.keep_every, self.best = store, keep, keep_every, best
        self._known: dict[int, _Known] = {}
        self._told: set[int] = set()

    def forget(self, steps: list[int] | None = None) -> None:
        """Drop what is remembered of these steps, or of all: they may have been saved again."""
        for step in list(self._known) if steps is None else steps:
            self._known.pop(step, None)

    def note_saved(
        self, step: int, metrics: dict[str, Any], sizes: dict[str, int], manifest: bytes
    ) -> None:
        """Remember a checkpoint that this job has just written, and so need not read back."""
        known = self._known[step] = _Known(metrics, sizes, checksum(manifest))
        self._told.discard(step)
        with contextlib.suppress(OSError, DamagedError):  # `_is_sound` will report it.
            known.stamps = _stamps(self._store.folder(step), sizes)

    def metrics(self, step: int) -> dict[str, Any] | None:
        """Return a checkpoint's metrics, or None if it has no manifest that can be read."""
        if step not in self._known:
            try:
                self._known[step] = _summary(self._store.folder(step).manifest())
            except (ValueError, OSError) as error:
                # A folder of the user's own may have such a name, but then it has no data file.
                if isinstance(error, DamagedError) and self._store.folder(step).has_data():
                    self._tell(step, error)
                return None
        return self._known[step].metrics

    def best_step(self) -> int | None:
        """Return the sound checkpoint with the best metric; the earliest of equals."""
        if self.best is None:
            return None
        return next(
            (s for s in self._ranking(self._store.steps()) if self._is_sound(s, True)), None
        )

    def prune(self) -> None:
        """Delete the checkpoints that no rule keeps."""
        if self.keep is None:
            return
        steps = self._store.steps()
        ranking, sound, old = self._ranking(steps), 0, []
        for step in reversed(steps):
            if sound < self.keep:
                sound += self.metrics(step) is not None and self._is_sound(step)
            elif not self.keep_every or step % self.keep_every:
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
        """Return the steps that have the metric, the best first."""
        if self.best is None:
            return []
        scores = []
        for step in steps:
            value = (self.metrics(step) or {}).get(self.best.metric)
            if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
                scores.append((-value if self.best.mode == "max" else value, step))
        return [step for _, step in sorted(scores)]

    def _is_sound(self, step: int, among_best: bool = False, thorough: bool = False) -> bool:
        """Check the manifest and the files' sizes, and read the data if there is a reason to."""
        known, folder = self._known[step], self._store.folder(step)
        if known.damaged:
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
            known.damaged = True
            if folder.exists():  # Or else someone has deleted it.
                self._tell(step, error)
            return False
        except (OSError, ValueError) as error:
            logger.warning("Cannot check %s, so older ones stay for now: %s", folder.path, error)
            return False
        return True

    def _tell(self, step: int, error: DamagedError) -> None:
        if step not in self._told:
            self._told.add(step)
            logger.warning("%s It no longer counts for `keep` or `best`; sound ones do.", error)


def _summary(manifest: Manifest) -> _Known:
    sizes = {name: file["size"] for name, file in manifest.files.items()}
    return _Known(manifest.metrics, sizes, checksum(manifest.raw))


def _stamps(folder: Folder, sizes: dict[str, int]) -> list[Hashable]:
    stamps = []
    for name, size in sizes.items():
        with contextlib.closing(folder.open(name, size)) as file:
            stamps.append(file.stamp)
    return stamps
