"""After which steps each key is logged, and so when its next row is due or one is missing.

A job that dies between a save and the row that follows it leaves no trace of that row. Only the
gap in a steady rhythm shows that it is lost.
"""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger("tk.log")

_MAX_KEYS = 64


def sample_of(keys: Iterable[str]) -> list[str]:
    """Return the keys of a row that are followed. A row may have thousands."""
    names = list(keys)
    return names if len(names) <= 6 else names[:3] + names[-3:]


class Rhythms:
    """The rhythms of the keys of one file."""

    def __init__(self, output: Path) -> None:
        self._output = output
        self._steps: dict[str, list[int]] = {}  # The last three, for each key.
        self._due: set[int] | None = None  # The steps after which a row is expected next.
        self._early: set[str] = set()  # Keys that were logged before the first step, too.
        self._interrupted: int | None = None  # A saved step that the job did not live to finish.
        self._accounted_for: set[str] = set()  # Keys that were not lost there, or were reported.

    def __contains__(self, key: str) -> bool:
        return key in self._steps

    def state(self) -> dict[str, Any]:
        return {"steps": dict(self._steps), "early": sorted(self._early)}

    def resume(
        self, state: Mapping[str, Any], logged: Collection[str], step: int, has_ended: bool
    ) -> None:
        """Go on from the save of `step`, after which the keys `logged` came."""
        self._steps, self._early = dict(state["steps"]), set(state["early"])
        self._interrupted = None if has_ended else step
        self.add(logged, step)

    def add_early(self, keys: Iterable[str]) -> None:
        if len(self._early) < _MAX_KEYS:
            self._early.update(keys)

    def add(self, keys: Collection[str], step: int) -> None:
        for key in keys:
            before = self._steps.pop(key, [])
            self._steps[key] = before if before[-1:] == [step] else [*before[-2:], step]
        self._due = None
        self._report(keys)
        while len(self._steps) > _MAX_KEYS:
            del self._steps[next(iter(self._steps))]

    def is_due(self, step: int) -> bool:
        if self._due is None:
            self._due = {
                steps[-1] + (steps[-1] - (steps[-2] if len(steps) > 1 else 0) or 1)
                for steps in self._steps.values()
            }
        return step in self._due

    def report_losses(self, is_last_step: bool) -> None:
        """Warn of the rows that were due after the restored step, which is now over."""
        # A row that precedes each step, the first too, is not due after the last.
        self._report([key for key in self._steps if not (is_last_step and key in self._early)])

    def _report(self, keys: Iterable[str]) -> None:
        if (step := self._interrupted) is None:
            return
        lost = []
        for key in keys:
            if key not in self._accounted_for:
                steps = self._steps[key]
                if is_lost := step not in steps and _fits_between(steps, step):
                    lost.append(key)
                # Otherwise, later rows may yet show a rhythm.
                if is_lost or step in steps or (len(steps) == 3 and steps[0] > step):
                    self._accounted_for.add(key)
        if lost:
            logger.warning(
                "%s lacks the row with %s that was due after step %d. The job was stopped after "
                "it saved that step and before it logged the row, and a restart goes on with the "
                "next step. Log and evaluate before save or maybe_save, and no row can be lost.",
                self._output,
                ", ".join(map(repr, lost)),
                step,
            )


def _fits_between(steps: list[int], step: int) -> bool:
    """Tell whether `step` is one of four evenly spaced steps, among these and step 0."""
    points = sorted({0, step, *steps})
    fours = (points[start : start + 4] for start in range(len(points) - 3))
    return any(step in (a, b, c, d) and b - a == c - b == d - c for a, b, c, d in fours)
