"""Warnings for loops that a saved position cannot describe."""

import gc
import itertools
import sys
import traceback
from types import CodeType, GeneratorType

from tk_data._base.messages import Messages
from tk_data._sources.source import Position

_SECOND_LOADER = (
    "write `others = loader.steps()` once, before the loops, and then `zip(first_loader, others)` "
    "or `next(others)`"
)
# Two looks at the first batch are common before training. More suggest `next(iter(loader))`.
_PEEKS = 2
_WRAPPERS = (zip, map, enumerate, filter, itertools.islice, itertools.chain)


class LoopChecks:
    def __init__(self, messages: Messages, random_order: bool) -> None:
        self._messages, self._random_order = messages, random_order
        self._saved: Position | None = None  # By the last `state_dict` or `load_state_dict`.
        self._restored = self._left = self._saved_after_leaving = False
        self._peeks: tuple[Position | None, int] = (None, 0)
        self._searched: set[tuple[str, int]] = set()
        self._suspect_cycle = False

    def saved(self, position: Position) -> None:
        self._saved, self._saved_after_leaving = position, self._left

    def restored(self, position: Position) -> None:
        self._saved, self._restored = position, True
        self._left = self._saved_after_leaving = False

    def left(self) -> None:
        """Note that an iteration was closed before its end."""
        self._left = True

    def starting(self, start: Position, delivered: Position) -> None:
        """Check an iteration that begins at `start`, while the loader stands at `delivered`."""
        self._left = self._saved_after_leaving = False
        self._suspect_cycle = self._calls_cycle()
        if (replayed := delivered.step - start.step) < 1:
            return
        self._peeks = start, self._peeks[1] + 1 if self._peeks[0] == start else 1
        saved = self._saved is not None and self._saved.step > start.step
        inexact = saved or (self._restored and replayed > 1)
        if inexact or (self._random_order and (replayed > 1 or self._peeks[1] > _PEEKS)):
            self._messages.warn(
                "replay",
                f"An iteration was left after {replayed} batch{'es' * (replayed > 1)} of epoch "
                f"{start.epoch}, so the loader now repeats {'them' if replayed > 1 else 'it'}. A "
                "run that resumes from a checkpoint would get other batches. To go on after a "
                "break, loop over `loader.steps(n)`. For a second loader, as in `zip(a, b)`, "
                f"{_SECOND_LOADER}. To look at a few batches, use another Loader.",
            )

    def cut_short(self, position: Position, remaining: int) -> None:
        """Check an epoch that `Loader.epochs` ends, though its inner loop did not finish."""
        saved = self._saved
        if saved is None or saved.epoch != position.epoch or not saved.batch:
            return
        if remaining or self._saved_after_leaving:
            self._messages.warn(
                "break",
                f"The loop over epoch {position.epoch} was left after {position.batch} of "
                f"{position.batch + remaining} batches, by a break or a shorter iterable. A "
                "checkpoint does not record that, so a resumed run would go on inside that epoch. "
                "Use one loop, `for batch in loader.steps(n)`, and do an epoch's last work in it, "
                "under `if loader.step % k == 0`. If another loader ran out, pass "
                "`other.steps()` to `zip` in its place.",
            )

    def first_batch(self) -> None:
        suspect, self._suspect_cycle = self._suspect_cycle, False
        if (self._calls_cycle() or suspect) and _cycle_is_reading():
            self._messages.warn(
                "cycle",
                "itertools.cycle reads this loader once, keeps every batch in memory and repeats "
                "them, so the order and augmentation never change, and a resumed run would get "
                f"other batches. Instead, {_SECOND_LOADER}.",
            )

    def _calls_cycle(self) -> bool:
        """Tell whether a running function names `cycle`, and is at a line not seen before.

        This is a cheap filter for `_cycle_is_reading`, which looks at every Python object.
        """
        lines = {
            (frame.f_code.co_filename, line)
            for top in sys._current_frames().values()
            for frame, line in traceback.walk_stack(top)
            if _names_cycle(frame.f_code, frame.f_globals)
        }
        new = lines - self._searched
        self._searched |= new
        return bool(new)


def _names_cycle(code: CodeType, variables: dict[str, object]) -> bool:
    if variables is globals():
        return False
    names = code.co_names
    return "cycle" in names or id(itertools.cycle) in map(id, map(variables.get, names))


def _cycle_is_reading() -> bool:
    """Tell whether an `itertools.cycle` is waiting for the batch that is being read."""
    iterators = [item for item in gc.get_objects() if type(item) is itertools.cycle]
    for _ in range(4):
        parts = gc.get_referents(*iterators)
        parts += gc.get_referents(*(part for part in parts if type(part) is tuple))
        if any(type(part) is GeneratorType and part.gi_running for part in parts):
            return True
        iterators = [part for part in parts if type(part) in _WRAPPERS]
    return False
