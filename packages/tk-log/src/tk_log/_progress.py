"""A progress bar on a terminal, and sparse lines anywhere else."""

import contextlib
import inspect
import logging
import operator
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tqdm import tqdm

from tk_log._base.text import brief
from tk_log._common.groups import rank_and_size
from tk_log._logging import announce
from tk_log._meters import Meters

T = TypeVar("T")
Show = Callable[[int, str], None]  # Takes the items done, and the text that follows the rate.

_BAR_SECONDS = 0.5  # Each look at the meters waits for the GPU.
_LINE_SECONDS = 30.0


def progress(iterable: Iterable[T], meters: Meters | None = None) -> Iterator[T]:
    """Yield the items of `iterable`, and show on rank 0 how far it has come.

    A terminal gets a bar with the rate, the time left and this rank's `meters`; log lines appear
    above it. Any other stderr gets a plain line every 30 seconds and one at the end. A tk
    `Loader`, or its `steps(n)`, is counted from the resumed position. It makes no collective call.

    `data wait` is the share of the time so far that the loop has spent waiting for its next item.
    """
    if not isinstance(meters, Meters | None):
        raise TypeError(f"meters must be a Meters or None; got {type(meters).__name__}.")
    if rank_and_size()[0] != 0:
        # Not `yield from`: that would close a generator which the caller still wants.
        for item in iterable:
            yield item
        return
    start = asked = time.monotonic()
    items, waited = iter(iterable), 0.0  # First, as it may move a loader to the start of its epoch.

    def status() -> str:
        values = {} if meters is None else meters._latest()
        parts = [f"{brief(key)}={brief(value)}" for key, value in values.items()]
        if not isinstance(iterable, range):  # A loop over a range gets its data elsewhere.
            parts.append(f"data wait {waited / (time.monotonic() - start or 1):.0%}")
        return ", ".join(parts)

    done, total, title = _position(iterable)
    is_terminal = sys.stderr.isatty()
    first, shown, pause = done, done, _BAR_SECONDS if is_terminal else _LINE_SECONDS
    due = start if is_terminal else start + pause

    def line(done: int, text: str) -> None:
        seconds = time.monotonic() - start
        announce(tqdm.format_meter(done, total, seconds, 0, title, postfix=text, initial=first))

    with _bar(done, total, title) if is_terminal else contextlib.nullcontext(line) as show:
        with contextlib.suppress(GeneratorExit):
            for item in items:
                waited += time.monotonic() - asked
                yield item
                done += 1
                if time.monotonic() >= due:
                    show(done, status())
                    shown, due = done, time.monotonic() + pause
                asked = time.monotonic()  # Not before: showing the meters waits for the GPU.
        if done != shown:
            show(done, status())


def _position(iterable: Any) -> tuple[int, int | None, str]:
    """Return the items already done, the items in all, and a title."""
    if _is_loader(iterable):
        return iterable.batch, len(iterable), f"epoch {iterable.epoch}"
    if inspect.isgenerator(iterable) and iterable.__name__ == "steps":
        # A generator has no length, but `loader.steps(n)` shows its arguments.
        arguments = inspect.getgeneratorlocals(iterable)
        if _is_loader(arguments.get("self")) and "n" in arguments:
            return arguments["self"].step, arguments["n"] and int(arguments["n"]), ""
    return 0, operator.length_hint(iterable) or None, ""


def _is_loader(value: object) -> bool:
    """Tell whether this looks like tk-data's Loader, which this package does not import."""
    return all(hasattr(value, name) for name in ("epoch", "step", "batch", "__len__"))


class _Bar(tqdm):  # type: ignore[misc]
    # tqdm's own thread and multiprocessing lock would fix the start method and hamper forks.
    monitor_interval = 0
    _lock = threading.RLock()


@contextlib.contextmanager
def _bar(first: int, total: int | None, title: str) -> Iterator[Show]:
    def show(done: int, text: str) -> None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(done - bar.n)

    # A terminal that nobody has sized says it has no rows, where tqdm would draw nothing.
    size = {"ncols": 100, "nrows": 20}
    with contextlib.suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            size = {"dynamic_ncols": True}
    with _Bar(desc=title, total=total, initial=first, miniters=1, leave=None, **size) as bar:
        # The bar is taken down before the root logger's handlers print, and drawn after them.
        root, clear, draw = logging.root, _OnLine(bar.clear), _OnLine(bar.refresh)
        # Python's handler of last resort prints only while there is no other.
        spare = [] if root.handlers or not logging.lastResort else [logging.lastResort]
        root.handlers = [clear, *root.handlers, *spare, draw]
        try:
            yield show
        finally:
            for handler in (clear, *spare, draw):
                root.removeHandler(handler)


class _OnLine(logging.Handler):
    """Calls a function for each log line, but not in a forked worker, whose bar is a stale copy."""

    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__()
        self._function, self._process = function, os.getpid()

    def handle(self, record: logging.LogRecord) -> bool:
        return os.getpid() == self._process and bool(self._function())
