"""Reading any iterable ahead, in a thread."""

import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple, TypeVar

import torch

from tk_data._base.ahead import Abandoned, Channel
from tk_data._base.arguments import integer
from tk_data._device.transfer import Transfer, resolve_device

T = TypeVar("T")

# How long leaving waits for a source that is in the middle of an item.
_GRACE_SECONDS = 1.0


class _End(NamedTuple):
    error: BaseException | None


def prefetch(
    iterable: Iterable[T], depth: int = 2, *, device: torch.device | str | int | None = None
) -> Generator[T, None, None]:
    """Yield the items of `iterable`, which a thread reads ahead from the first `next` on.

    An exception of the source is raised after the items before it. The thread stops when the
    iterator is closed or dropped.

    A `Loader` in the source, even inside a generator, keeps the position of the item that the
    caller has. One without workers reads only while the caller waits, since it needs the global
    generators. Other code in the source must not draw from them if resume is to be exact.

    Args:
        iterable: The source.
        depth: How many items may be read before the caller asks for them.
        device: Move each item there, as `to_device` does; to a GPU, on a side stream.

    Examples:
        >>> list(prefetch(word.upper() for word in ["a", "b"]))
        ['A', 'B']
    """
    return _consume(iterable, Channel(integer("depth", depth, 1)), resolve_device(device))


def _consume(
    iterable: Iterable[T], channel: Channel, device: torch.device | None
) -> Generator[T, None, None]:
    transfer = Transfer(device)
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    thread = threading.Thread(
        target=_produce,
        args=(iterable, channel, transfer, stream, torch.is_grad_enabled()),
        name="tk-prefetch",
        daemon=True,
    )
    thread.start()
    # Also runs at exit, where a thread that is still inside torch would abort the interpreter.
    stop = Finalize(None, _stop, (channel, thread), exitpriority=20)
    try:
        while not isinstance(item := channel.take(), _End):
            yield transfer.finish(item)
        if item.error is not None:
            raise item.error
    finally:
        stop()


def _stop(channel: Channel, thread: threading.Thread) -> None:
    channel.close()
    if thread is not threading.current_thread():  # The garbage collector runs in any thread.
        thread.join(_GRACE_SECONDS)


def _produce(
    iterable: Iterable[Any],
    channel: Channel,
    transfer: Transfer,
    stream: torch.cuda.Stream | None,
    grad_enabled: bool,
) -> None:
    channel.adopt_thread()
    source: Iterator[Any] | None = None
    try:
        # These belong to the thread, and a new thread would work on the first GPU.
        torch.set_grad_enabled(grad_enabled)
        if stream is not None:
            torch.cuda.set_stream(stream)
        source = iter(iterable)
        for item in source:
            channel.put(transfer.start(item))
            transfer.drain()  # The source may write its next item to the same pinned memory.
            channel.wait_for_room()
        channel.put(_End(None))
    except Abandoned:
        if isinstance(source, Generator):
            with contextlib.suppress(Abandoned):
                source.close()
    except BaseException as error:
        channel.put(_End(error))
    finally:
        transfer.drain()
