"""The batches that a script has asked to leave out."""

from collections.abc import Iterable

from tk_data._base.messages import Messages
from tk_data._sources.position import Position


class Skips:
    """Numbers of batches to skip, by step. A position tells which of them have been applied."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self.changes = 0

    def set(self, step: int, count: int) -> None:
        self.changes += self._counts.get(step, 0) != count
        self._counts[step] = count

    def restore(self, saved: Iterable[tuple[int, int]]) -> None:
        """Add the skips of a saved state, but keep what this script has asked for."""
        for step, count in saved:
            self.set(step, self._counts.get(step, count))

    def pending(self, position: Position) -> list[tuple[int, int]]:
        """Return the steps and counts of the skips that are still to come, in order."""
        return [skip for skip in self._not_applied(position) if skip[0] >= position.step]

    def next(
        self, position: Position, last_step: int | None, messages: Messages
    ) -> tuple[int, int]:
        """Return the step and count of the next skip before `last_step`; the count may be 0."""
        for step, count in self.missed(position):
            messages.log(
                f"skip({count}, at_step={step}) has no effect: the loader passed that step without "
                f"skipping. Roll the run back to a checkpoint at or before step {step}."
            )
        due = (skip for skip in self.pending(position) if last_step is None or skip[0] < last_step)
        return next(due, (0, 0))

    def missed(self, position: Position) -> list[tuple[int, int]]:
        """Return the skips whose step was passed before they were asked for."""
        return [skip for skip in self._not_applied(position) if skip[0] < position.step]

    def _not_applied(self, position: Position) -> list[tuple[int, int]]:
        skips = sorted(self._counts.items())
        return [(step, count) for step, count in skips if count and step > position.skipped_at]
