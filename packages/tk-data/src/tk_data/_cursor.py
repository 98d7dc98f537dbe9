"""A loader's position, and where its next loop begins after one that was left early."""

import enum
import weakref
from collections.abc import Callable
from dataclasses import dataclass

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


class Loop:
    """One iteration over a loader."""

    def __init__(self, kind: Kind, start: Position) -> None:
        self.kind, self.outcome = kind, _Outcome()
        self.start = self.position = start  # The position is that after the caller's last batch.
        self.undo_to = start  # Earlier than `start` if peeks came before this loop.
        self.has_trained = False  # A Checkpointer has seen a step while it was open.
        self.identify: Identify = None
        self.around: list[_Outcome] = []  # Of other loaders' loops that ran around or beside it.
        self.outer: Loop | None = None  # The same loader's loop, if that was open at the start.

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


_cursors: "weakref.WeakSet[Cursor]" = weakref.WeakSet()


class Cursor:
    """A loop that is left early ends its epoch, as with `DataLoader`, unless it was a peek.

    A state that is saved just after such a loop can mean two things. A script that left it in
    order to stop needs the next batch when it resumes, and one that goes on needs the new epoch.
    """

    def __init__(self, start: Position, restart: Callable[[Position], Position]) -> None:
        self._restart = restart
        self.in_epochs = False
        self.past_restore = False  # A Checkpointer has restored, or has found nothing to restore.
        self.move_to(start)

    def move_to(self, position: Position) -> None:
        self.loop = Loop(Kind.STEPS, position)
        self.loop.outcome.finished = True

    def undo_peeks(self) -> None:
        loop = self.loop
        if loop.is_partial:
            is_peek = (loop.kind is Kind.BARE or self.in_epochs) and not loop.has_trained
            self.move_to(loop.undo_to if is_peek else self.resume_point(loop))

    def open(self, kind: Kind) -> Loop:
        last = self.loop
        if kind is last.kind is Kind.BARE and last.is_partial:
            loop = Loop(kind, self._after(last))
            loop.undo_to = loop.start if self.past_restore else last.undo_to
        else:
            self.undo_peeks()
            loop = Loop(kind, self.loop.position)
        loop.outer, last.outer = last if last.is_open else None, None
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
        if loop.around:  # One that has finished by now is not what ends this loop.
            loop.around = [other for other in loop.around if not other.finished]

    def close(self, loop: Loop) -> None:
        loop.outcome.left = not loop.outcome.finished
        # A peek from inside the loader's own loop leaves that loop as it was.
        if self.loop is loop and loop.is_partial and loop.is_short:
            self.loop = loop.outer if loop.outer and loop.outer.is_open else loop

    def end_epoch(self) -> None:
        """End the epoch that `Loader.epochs` yielded, whose inner loop did not finish."""
        loop = self.loop
        loop.position = loop.position.next_epoch()._replace(left_at=loop.position.batch)
        loop.outcome.finished = True

    def resume_point(self, loop: Loop) -> Position:
        """Return where a run goes on if it is saved now."""
        position = loop.position
        if not (loop.outcome.left and loop.is_partial and self._goes_on(loop)):
            return position
        if loop.kind is Kind.EPOCH:
            return position.next_epoch()._replace(left_at=position.batch)
        return self._restart(position)._replace(left_at=position.batch)

    def _goes_on(self, loop: Loop) -> bool:
        """Tell whether the script has shown that leaving this loop is not its way to stop."""
        if not (batch := loop.position.batch):
            return False
        if batch == loop.position.left_at:
            return True
        if loop.kind is Kind.EPOCH or loop.has_trained:
            return any(other.finished for other in loop.around)  # So `zip` ended it.
        # It ran within one step of another loader, or is `next(iter(loader))` and no peek.
        return any(not other.left for other in loop.around) or (self.past_restore and batch == 1)

    def _after(self, loop: Loop) -> Position:
        """Return where one bare loop begins after another that did not finish."""
        position, goes_on = loop.position, self._goes_on(loop)
        if position is loop.start and not goes_on:
            return position
        is_peek = loop.is_short and not (goes_on or position.left_at)
        start = loop.start if is_peek else self._restart(position)
        return start._replace(left_at=position.batch)
