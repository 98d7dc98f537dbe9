"""Which checkpoints stay."""

import logging
import math
from pathlib import Path
from typing import Any

from tk_ckpt._reader import open_manifest
from tk_ckpt._storage.posix import delete, folder_name, list_steps

logger = logging.getLogger("tk.ckpt")


class Retention:
    """The rules for one folder, and the metrics of the checkpoints in it."""

    def __init__(
        self,
        directory: Path,
        keep: int | None,
        keep_every: int | None,
        best: tuple[str, str] | None,
    ) -> None:
        self.directory, self.keep, self.keep_every, self.best = directory, keep, keep_every, best
        self.known: dict[int, dict[str, Any] | None] = {}  # Stays true while the lock is held.

    def metrics(self, step: int) -> dict[str, Any] | None:
        """Return a checkpoint's metrics, or None if its manifest does not prove it ours."""
        if step not in self.known:
            try:
                folder = self.directory / folder_name(step)
                self.known[step] = open_manifest(folder, listed=True).metrics
            except (ValueError, OSError):
                return None
        return self.known[step]

    def best_step(self) -> int | None:
        """Return the step with the best metric; the earliest of equals."""
        if self.best is None:
            return None
        name, mode = self.best
        scores = []
        for step in list_steps(self.directory):
            value = (self.metrics(step) or {}).get(name)
            if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)):
                scores.append((-value if mode == "max" else value, step))
        return min(scores)[1] if scores else None

    def prune(self, best_step: int | None) -> None:
        if self.keep is None:
            return
        newer = 0
        for step in reversed(list_steps(self.directory)):
            folder = self.directory / folder_name(step)
            lasting = step == best_step or (self.keep_every and step % self.keep_every == 0)
            if (lasting and newer >= self.keep) or self.metrics(step) is None:
                continue
            newer += 1
            if newer > self.keep and not folder.is_symlink():
                del self.known[step]
                try:
                    delete(folder)
                except OSError as error:  # The new checkpoint is safe, so the run can go on.
                    logger.warning("Cannot delete the old checkpoint %s: %s", folder, error)
