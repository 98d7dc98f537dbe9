"""Waits that Ctrl-C can interrupt. Python runs no signal handler while torch blocks in C++."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tk_dist._common.waiting import in_thread
from tk_dist._torch import timeout_of

T = TypeVar("T")
Group = dist.ProcessGroup | None  # None is the default group.

_SLICE = timedelta(seconds=0.1)
_UNUSED_TAG = 0x746C


def on_this_gpu(function: Callable[[], T]) -> Callable[[], T]:
    """Bind `function` to the current GPU. A new thread would make a CUDA context on GPU 0."""
    if not torch.cuda.is_initialized():
        return function
    gpu = torch.cuda.current_device()

    def call() -> T:
        torch.cuda.set_device(gpu)
        return function()

    return call


def wait_for_collective(work: Any, group: Group) -> None:
    backends = dist.get_backend_config(group)
    if "nccl" in backends:
        # Not `wait(timeout)`, which aborts an NCCL communicator when the time is up.
        _poll(work.is_completed, group)
    elif "gloo" in backends:
        while not work.is_completed():
            try:
                work.wait(_SLICE)
            except RuntimeError as error:
                if not str(error).startswith("Operation timed out"):  # Only the slice is over.
                    raise
    work.wait()


def wait_for_messages(works: Iterable[Any]) -> None:
    """Wait for gloo's sends and receives, which cannot be polled and do not survive a timeout."""

    def wait() -> None:
        for work in works:
            work.wait()

    if threading.current_thread() is threading.main_thread():
        in_thread(wait).result()
    else:
        wait()


def wait_for_futures(futures: Sequence[torch.futures.Future[Any]]) -> None:
    """Wait for futures of CPU tensors, and raise the error of the first that failed."""
    for future in reversed(futures):  # They mostly end in order, so this sleeps only once.
        if not future.done():
            done = threading.Lock()
            done.acquire()
            future.add_done_callback(lambda _, done=done: done.release())
            done.acquire()
    for future in futures:
        future.wait()


def wait_for_gpu(group: Group) -> None:
    """Wait for the current stream, which may itself be waiting for another rank."""
    _poll(torch.cuda.current_stream().record_event().query, group)


def _poll(is_done: Callable[[], bool], group: Group) -> None:
    start = time.monotonic()
    while not is_done():
        waited = time.monotonic() - start
        if waited > 0.5 and waited > last_moment(group):
            raise RuntimeError("Timed out waiting for NCCL.")
        time.sleep(min(waited / 1000, 0.05))


def timeout_seconds(group: Group) -> float:
    """Return the group's timeout, or infinity for a back end other than gloo and NCCL."""
    for pair in dist.get_backend_config(group).split(","):
        device_type, backend = pair.split(":")
        if backend in ("gloo", "nccl"):
            return timeout_of(group or dist.group.WORLD, device_type).total_seconds()  # type: ignore[arg-type]
    return math.inf


def last_moment(group: Group) -> float:
    """Return when to give up under NCCL, whose watchdog aborts the process at the timeout."""
    timeout = timeout_seconds(group)
    return timeout - min(timeout / 10, 5)


def disconnect(group: Group) -> None:
    """Close a gloo group's connections, which fails everything that is pending on any of them.

    torch has no call for this, but gloo does it when a receive times out.
    """
    if "cpu:gloo" not in dist.get_backend_config(group):
        return
    for peer in set(range(dist.get_world_size(group))) - {dist.get_rank(group)}:
        with contextlib.suppress(RuntimeError):
            nothing = torch.zeros(1, device="cpu")
            work: Any = dist.irecv(nothing, group=group, tag=_UNUSED_TAG, group_src=peer)
            work.wait(timedelta(milliseconds=1))
