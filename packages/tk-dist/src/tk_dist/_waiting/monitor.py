"""A thread that logs long waits, since the thread that waits may be blocked inside torch."""

import logging
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Self

logger = logging.getLogger("tk.dist")

_FIRST_REPORT = 60.0  # Seconds. Later reports come at twice, four times, ... that.
_TICK = 0.25
_MOST_NAMES = 20

# Weak, so that a wait whose `__exit__` was cut short by Ctrl-C is not reported for ever.
_waits: set["weakref.ref[Wait]"] = set()
_thread: threading.Thread | None = None


class Wait:
    """A `with` block that is logged when it lasts long. A short one costs a few microseconds."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due = _FIRST_REPORT
        self._ref = weakref.ref(self)

    def __enter__(self) -> Self:
        global _thread
        if _thread is None or not _thread.is_alive():  # A fork copies no thread.
            _thread = threading.Thread(target=_monitor, name="tk-dist-monitor", daemon=True)
            _thread.start()
        _waits.add(self._ref)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _waits.discard(self._ref)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def is_slow(self) -> bool:
        """Whether the wait is on its way to being reported."""
        return self.seconds > _FIRST_REPORT / 20

    def message(self) -> str | None:
        """Return the line to log, or None if another rank logs it."""
        raise NotImplementedError

    def tick(self) -> None:
        """The monitor thread calls this a few times a second."""
        if self.seconds >= self._due:
            self._due = 2 * self.seconds
            self.report()

    def report(self) -> None:
        if (message := self.message()) and self._ref in _waits:
            logger.warning(message)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return a list of ranks for a message, shortened if it is long.

    Examples:
        >>> name_ranks([1, 2])
        'ranks [1, 2]'
    """
    more = len(ranks) - _MOST_NAMES
    return f"ranks {list(ranks[:_MOST_NAMES])}" + (f" and {more} more" if more > 0 else "")


def _monitor() -> None:
    while True:
        time.sleep(_TICK)
        for ref in list(_waits):
            if (wait := ref()) is None:
                _waits.discard(ref)
            else:
                wait.tick()
            del wait
