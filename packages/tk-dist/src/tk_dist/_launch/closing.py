"""Closing the process group at exit, without waiting for a peer that will never come."""

import atexit
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from tk_dist._sums.overlap import thread_lanes

_GRACE = 5.0  # Seconds for the peers to finish a collective that this rank has finished.
_TAG = 0x746B


def close_at_exit() -> None:
    atexit.register(_close_if_ours, os.getpid(), weakref.ref(dist.group.WORLD))


def _close_if_ours(pid: int, group: Callable[[], object]) -> None:
    if os.getpid() == pid and dist.is_initialized() and dist.group.WORLD is group():
        # Python sets this when it prints the traceback of an uncaught exception.
        close(failing=hasattr(sys, "last_value"))


def close(*, failing: bool) -> None:
    if dist.get_backend() == "gloo":
        deadline = time.monotonic() + (0 if failing else _GRACE)
        for group in [dist.group.WORLD, *(lane.group for lane in thread_lanes.values())]:
            _say_goodbye(group, deadline)
        _finishes(dist.destroy_process_group)
    elif failing or not _finishes(dist.destroy_process_group):
        # NCCL's orderly shutdown waits for collectives that may never end.
        _finishes(dist.distributed_c10d._abort_process_group)


def _say_goodbye(group: dist.ProcessGroup | None, deadline: float) -> None:
    """Wait until all peers are leaving too, or else break the connections.

    A peer's last collective can fail if this rank's sockets close first. Tagged messages, unlike a
    barrier, cannot be mistaken for a collective that the peer is still in. When one times out gloo
    fails all that is pending in the group, so that nothing is left for its destructor to wait for.
    """
    with contextlib.suppress(RuntimeError, ValueError):  # A peer or the group is gone already.
        peers = [r for r in dist.get_process_group_ranks(group) if r != dist.get_rank()]
        works = []
        for peer in peers:
            for post in dist.isend, dist.irecv:
                # One dead peer must not stop this rank from hanging up on the others.
                with contextlib.suppress(RuntimeError):
                    works.append(post(torch.zeros(1, device="cpu"), peer, group, _TAG))
        for work in filter(None, works):
            with contextlib.suppress(RuntimeError):
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))


def _finishes(function: Callable[[], object]) -> bool:
    """Call `function`, but do not wait long for it."""
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def call() -> None:
        with torch.cuda.device(gpu):  # A new thread would start on GPU 0.
            function()

    thread = threading.Thread(target=call, name="tk-dist-close", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Some releases of Python 3.12 start no thread at exit.
        function()
        return True
    thread.join(4 * _GRACE)
    return not thread.is_alive()
