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

from tk_log._base.ranks import rank_and_size
from tk_log._base.text import brief
from tk_log._logging import announce, is_console
from tk_log._meters import Meters

T = TypeVar("T")

_PEEK_SECONDS = 0.5  # Each look at the meters waits for the GPU.
_LINE_SECONDS = 30.0


def progress(iterable: Iterable[T], meters: Meters | None = None) -> Iterator[T]:
    """Yield the items of `iterable`, and show on rank 0 how far it has come.

    A terminal gets a bar with the rate, the time left and this rank's `meters`; log lines appear
    above it. Any other stderr gets a plain line every 30 seconds and one at the end. A tk
    `Loader`, or its `steps(n)`, is counted from the resumed position. It makes no collective call.
    """
    if not isinstance(meters, Meters | None):
        raise TypeError(f"meters must be a Meters or None; got {type(meters).__name__}.")
    if rank_and_size()[0] != 0:
        # Not `yield from`: that would close a generator which the caller still wants.
        for item in iterable:
            yield item
        return
    items = iter(iterable)  # First, as it may move a loader back to the start of its epoch.
    done, total, title = _position(iterable)
    with (_bar if sys.stderr.isatty() else _lines)(done, total, title, meters) as advance:
        for item in items:
            yield item
            advance()


def _position(iterable: Any) -> tuple[int, int | None, str]:
    """Return the items already done, the items in all, and a title."""
    if _is_loader(iterable):
        return iterable.state_dict().get("batch", 0), len(iterable), f"epoch {iterable.epoch}"
    if inspect.isgenerator(iterable) and iterable.__name__ == "steps":
        # A generator has no length, but `loader.steps(n)` shows its arguments.
        arguments = inspect.getgeneratorlocals(iterable)
        if _is_loader(arguments.get("self")) and "n" in arguments:
            total = arguments["n"]
            return arguments["self"].step, None if total is None else int(total), ""
    length = operator.length_hint(iterable, -1)
    return 0, None if length < 0 else length, ""


def _is_loader(value: object) -> bool:
    """Tell whether this looks like tk-data's Loader, which this package does not import."""
    return all(hasattr(value, name) for name in ("epoch", "step", "state_dict", "__len__"))


def _status(meters: Meters | None) -> str:
    values = {} if meters is None else meters._latest()
    return ", ".join(f"{brief(key)}={brief(value)}" for key, value in values.items())


@contextlib.contextmanager
def _lines(
    done: int, total: int | None, title: str, meters: Meters | None
) -> Iterator[Callable[[], None]]:
    first, shown = done, None
    start = time.monotonic()
    due = start + _LINE_SECONDS

    def show() -> None:
        nonlocal shown, due
        now = time.monotonic()
        shown, due = done, now + _LINE_SECONDS
        announce(
            tqdm.format_meter(
                done,
                total,
                now - start,
                ncols=0,
                prefix=title,
                postfix=_status(meters),
                initial=first,
            )
        )

    def advance() -> None:
        nonlocal done
        done += 1
        if time.monotonic() >= due:
            show()

    with contextlib.suppress(GeneratorExit):
        yield advance
    if done not in (first, shown):
        show()


class _Bar(tqdm):  # type: ignore[misc]
    # tqdm's own thread and multiprocessing lock would fix the start method and hamper forks.
    monitor_interval = 0
    _lock = threading.RLock()


@contextlib.contextmanager
def _bar(
    done: int, total: int | None, title: str, meters: Meters | None
) -> Iterator[Callable[[], None]]:
    due = 0.0

    def advance() -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + _PEEK_SECONDS
            bar.set_postfix_str(_status(meters), refresh=False)
        bar.update()

    # A terminal that nobody has sized says it has no rows, where tqdm would draw nothing.
    size = {"ncols": 100, "nrows": 20}
    with contextlib.suppress(OSError):
        if all(os.get_terminal_size(sys.stderr.fileno())):
            size = {"dynamic_ncols": True}
    with (
        _Bar(desc=title, total=total, initial=done, miniters=1, leave=None, **size) as bar,
        _log_lines_above(),
    ):
        with contextlib.suppress(GeneratorExit):
            yield advance
        bar.set_postfix_str(_status(meters), refresh=False)


@contextlib.contextmanager
def _log_lines_above() -> Iterator[None]:
    """Have each console handler take the bars down while it prints."""
    process = os.getpid()

    def wrap(emit: Callable[[logging.LogRecord], None]) -> Callable[[logging.LogRecord], None]:
        def above(record: logging.LogRecord) -> None:
            # A forked worker has only a stale copy of the bar, and of its lock.
            is_ours = os.getpid() == process
            with _Bar.external_write_mode(sys.stderr) if is_ours else contextlib.nullcontext():
                emit(record)

        return above

    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    with contextlib.ExitStack() as stack:
        for handler in handlers | {logging.lastResort}:
            if handler and is_console(handler) and "emit" not in vars(handler):
                vars(handler)["emit"] = wrap(handler.emit)
                stack.callback(vars(handler).pop, "emit")
        yield
