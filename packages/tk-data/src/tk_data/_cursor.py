"""A loader's position, and where its next loop begins after one that was left early.

A loop that is left early ends its epoch, as with `DataLoader`, unless it was a peek. A state that
is saved just after such a loop can mean two things. A script that left it in order to stop needs
the next batch when it resumes, and one that goes on needs the new epoch.
"""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from tk_data._base.messages import Messages
from tk_data._sources.position import Identify, Position


class Kind(enum.Enum):
    BARE = enum.auto()  # `for batch in loader`, `zip(a, b)` or `next(iter(b))`.
    EPOCH = enum.auto()  # The same inside `loader.epochs(n)`, which moves the epoch on itself.
    STEPS = enum.auto()  # `loader.steps(n)`, which keeps its position.
    ENDLESS = enum.auto()  # `loader.steps()`.


@dataclass
class _Outcome:
    finished: bool = False
    left: bool = False


@dataclass(eq=False)
class Loop:
    """One iteration over a loader."""

    kind: Kind
    start: Position
    undo_to: Position  # Earlier than `start` if peeks came before this loop.
    position: Position  # After the caller's last batch.
    outcome: _Outcome = field(default_factory=_Outcome)
    identify: Identify = None
    step_inside: bool = False  # A Checkpointer has seen a step while it was open.
    step_after: bool = False  # Or since it was closed.
    counted: bool = False  # That step was the number of this epoch, so the script is done with it.
    saved_as_stop: bool = False  # A checkpoint goes on with its next batch.
    around: list[_Outcome] = field(default_factory=list)  # Other loaders' loops, open at its start.
    outer: "Loop | None" = None  # The same loader's loop to return to, if this one is a peek.

    @property
    def is_open(self) -> bool:
        return not (self.outcome.finished or self.outcome.left)

    @property
    def is_partial(self) -> bool:
        """Tell whether it was to read the rest of an epoch, and has not."""
        return self.kind in (Kind.BARE, Kind.EPOCH) and not self.outcome.finished

    @property
    def is_short(self) -> bool:
        return self.position.step - self.start.step <= 1

    @property
    def script_goes_on(self) -> bool:
        """Tell whether the script has shown that leaving this loop is not its way to stop."""
        if not (batch := self.position.batch):
            return False
        if batch == self.position.left_at or self.counted:
            return True
        if self.kind is Kind.EPOCH or self.step_inside:
            return any(other.finished for other in self.around)  # So `zip` ended it.
        # It ran within one step of another loader, or `next(iter(loader))` fed a step.
        return any(not other.left for other in self.around) or (self.step_after and batch == 1)


_cursors: "weakref.WeakSet[Cursor]" = weakref.WeakSet()


class Cursor:
    def __init__(
        self, start: Position, restart: Callable[[Position], Position], messages: Messages
    ) -> None:
        self._restart, self._messages = restart, messages
        self.yielded_epoch: int | None = None  # While `Loader.epochs` waits for its loop's body.
        self.move_to(start)

    def move_to(self, position: Position) -> None:
        self.loop = Loop(Kind.STEPS, position, position, position, _Outcome(finished=True))

    def undo_peeks(self) -> None:
        loop = self.loop
        if loop.is_partial:
            may_be_peek = loop.kind is Kind.BARE or self.yielded_epoch is not None
            is_peek = may_be_peek and not (loop.step_inside or loop.step_after)
            self.move_to(loop.undo_to if is_peek else self.resume_point(loop))

    def note_step(self, step: int, is_save: bool) -> None:
        loop, position = self.loop, self.loop.position
        if loop.is_open:
            loop.step_inside = True
            return
        is_epoch = step != position.step and step - position.epoch in (0, 1)
        loop.step_after, loop.counted = True, loop.counted or (is_epoch and not loop.step_inside)
        loop.saved_as_stop |= is_save and loop.is_partial and not loop.script_goes_on

    def open(self, kind: Kind) -> Loop:
        last = self.loop
        if kind is last.kind is Kind.BARE and last.is_partial:
            start = self._after(last)
            undo_to = start if last.step_inside or last.step_after else last.undo_to
        else:
            self.undo_peeks()
            start = undo_to = self.loop.position
        loop, last.outer = Loop(kind, start, undo_to, start), None
        epoch_is_over = last.outcome.finished and self.yielded_epoch not in (None, start.epoch)
        loop.outer = last if last.is_open or epoch_is_over else None
        for other in [cursor.loop for cursor in _cursors if cursor is not self]:
            if other.is_open and other.kind is not Kind.ENDLESS:
                loop.around.append(other.outcome)
                if other.position is other.start:  # `zip` opens all its loops before it reads any.
                    other.around.append(loop.outcome)
        _cursors.add(self)
        self.loop = loop
        return loop

    def advance(self, loop: Loop, position: Position, identify: Identify) -> None:
        self.loop, loop.position, loop.identify = loop, position, identify
        # One that has finished by now is not what ends this loop.
        loop.around = [other for other in loop.around if not other.finished]

    def close(self, loop: Loop) -> None:
        """Undo a peek from inside the loader's own loop, or from the end of an `epochs` body."""
        loop.outcome.left = not loop.outcome.finished
        if self.loop is loop and loop.is_partial and (outer := loop.outer):
            is_extra = outer.outcome.finished and not loop.step_inside
            self.loop = outer if is_extra or (outer.is_open and loop.is_short) else loop

    def end_epoch(self) -> None:
        """End the epoch that `Loader.epochs` yielded, whose inner loop did not finish."""
        self._report_saved_as_stop(loop := self.loop)
        loop.position = loop.position.next_epoch()._replace(left_at=loop.position.batch)
        loop.outcome.finished = True

    def resume_point(self, loop: Loop) -> Position:
        """Return where a run goes on if it is saved now."""
        position = loop.position
        if not (loop.outcome.left and loop.is_partial and loop.script_goes_on):
            return position
        after = position.next_epoch() if loop.kind is Kind.EPOCH else self._restart(position)
        return after._replace(left_at=position.batch)

    def _after(self, loop: Loop) -> Position:
        """Return where one bare loop begins after another that did not finish."""
        position, goes_on = loop.position, loop.script_goes_on
        if position is loop.start and not goes_on:
            return position
        if (after := self._restart(position)) is not position:
            self._report_saved_as_stop(loop)
        # A stream has no epochs to be left at the same batch, so any earlier cut counts there.
        is_peek = loop.is_short and not (goes_on or (after is position and position.left_at))
        return (loop.start if is_peek else after)._replace(left_at=position.batch)

    def _report_saved_as_stop(self, loop: Loop) -> None:
        if loop.saved_as_stop and loop.position.batch:
            self._messages.log(
                f"A restart from the save that followed batch {loop.position.step} would go on "
                "inside that epoch, but this run has left it. To cut epochs short and save between "
                "them, number the saves by epoch, or loop over loader.steps(n)."
            )
