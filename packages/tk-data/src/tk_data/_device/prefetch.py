"""Reading any iterable ahead, in a thread."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch

from tk_data._base.ahead import Abandoned, Channel, wait_for_caller
from tk_data._base.arguments import integer
from tk_data._base.search import Search
from tk_data._device.transfer import Transfer, resolve_device
from tk_data._reading.global_generators import fingerprint

T = TypeVar("T")

# How long closing waits for a source that is in the middle of an item.
_GRACE_SECONDS = 1.0


def prefetch(
    iterable: Iterable[T], depth: int = 2, *, device: torch.device | str | int | None = None
) -> Generator[T, None, None]:
    """Yield the items of `iterable`, which a thread reads ahead from the first `next` on.

    An exception of the source is raised after the items before it. The thread stops when the
    iterator is closed or dropped.

    A `Loader` in the source, even inside a generator, keeps the position of the item that the
    caller has. Three kinds of source are read only when the caller asks for an item, since reading
    ahead would change what a resumed run gets: a `Loader` without workers, another iterable with a
    `state_dict`, and code that draws from the global random generators for its first two items.

    Args:
        iterable: The source.
        depth: How many items may be read before the caller asks for them.
        device: Move each item there, as `to_device` does; to a GPU, on a side stream.

    Examples:
        >>> list(prefetch(word.upper() for word in ["a", "b"]))
        ['A', 'B']
    """
    return _consume(iterable, integer("depth", depth, 1), Transfer(resolve_device(device)))


def _consume(iterable: Iterable[T], depth: int, transfer: Transfer) -> Generator[T, None, None]:
    channel, grad_enabled = Channel(), torch.is_grad_enabled()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def produce() -> None:
        """Put what `Transfer.start` returns for each item, and then an error or None."""
        channel.adopt_thread()
        source: Iterator[Any] | None = None
        try:
            # Both are set for each thread. A new thread would otherwise work on the first GPU.
            torch.set_grad_enabled(grad_enabled)
            if stream is not None:
                torch.cuda.set_stream(stream)
            source = iter(iterable)
            for item, may_read_ahead in _check_reading_ahead(iterable, source):
                channel.put(transfer.start(item))
                transfer.drain()  # The source may write its next item to the same pinned memory.
                if may_read_ahead:
                    channel.wait_until_ahead_below(depth)
                else:
                    wait_for_caller()
            channel.put(None)
        except Abandoned:
            if isinstance(source, Generator):
                with contextlib.suppress(Abandoned):
                    source.close()
        except BaseException as error:
            channel.put(error)

    thread = threading.Thread(target=produce, name="tk-prefetch", daemon=True)
    # This also runs at exit, where a thread that is still inside torch would abort Python.
    stop = Finalize(None, _stop, (channel, thread), exitpriority=20)
    try:
        try:
            thread.start()
            while (finish := channel.take()) is not None:
                if isinstance(finish, BaseException):
                    raise finish
                yield finish()
        finally:
            channel.close()  # `stop` does it too, but Ctrl-C could come before that.
    finally:
        stop()


def _stop(channel: Channel, thread: threading.Thread) -> None:
    channel.close()
    # The garbage collector may call this in any thread, and Ctrl-C before the thread has started.
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(_GRACE_SECONDS)


def _check_reading_ahead(iterable: Any, source: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each item, and whether the next may be read before the caller asks for it.

    The caller is waiting while the first item is made, so any draw in that time is the source's. A
    `DataLoader` draws for its first item only, so the second one decides.
    """
    before, may_read_ahead, is_decided = fingerprint(), False, False
    for number, item in enumerate(source):
        if not is_decided:
            drew = fingerprint() != before
            is_stateful = Search((iterable, source), "source", _is_stateful_iterable).found
            may_read_ahead, is_decided = not (drew or is_stateful), bool(number) or not drew
        yield item, may_read_ahead
        before = before if is_decided else fingerprint()


def _is_stateful_iterable(kind: type) -> bool:
    """The search does not look at tk's own classes, so this never sees a `Loader`."""
    return (
        hasattr(kind, "state_dict")
        and hasattr(kind, "load_state_dict")
        and (hasattr(kind, "__iter__") or hasattr(kind, "__next__"))
        and not issubclass(kind, torch.nn.Module | Mapping)
    )
