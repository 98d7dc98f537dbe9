"""Closing the process group at exit, without waiting for a peer that will never come."""

import atexit
import concurrent.futures
import contextlib
import os
import sys
import time
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from tk_dist._common import logger
from tk_dist._common.waiting import in_thread
from tk_dist._sums.overlap import thread_lanes
from tk_dist._torch import abort_all_groups
from tk_dist._waiting.blocking import on_this_gpu

_GRACE = 5.0  # Seconds for the peers to finish a collective that this rank has finished.
_CLOSE_SECONDS = 20.0
_TAG = 0x746B


def close_at_exit() -> None:
    atexit.register(_close_if_ours, os.getpid(), weakref.ref(dist.group.WORLD))


def _close_if_ours(pid: int, group: Callable[[], object]) -> None:
    if os.getpid() == pid and dist.is_initialized() and dist.group.WORLD is group():
        # Python sets this when it prints the traceback of an uncaught exception.
        close(failing=hasattr(sys, "last_value"))


def close(*, failing: bool) -> None:
    rank = dist.get_rank()
    if dist.get_backend() == "gloo":
        deadline = time.monotonic() + (0 if failing else _GRACE)
        for group in [dist.group.WORLD, *(lane.group for lane in thread_lanes.values())]:
            _say_goodbye(group, deadline)
        _finishes(dist.destroy_process_group, rank)
    elif failing or not _finishes(dist.destroy_process_group, rank):
        # NCCL's orderly shutdown waits for collectives that may never end.
        _finishes(abort_all_groups, rank)


def _say_goodbye(group: dist.ProcessGroup | None, deadline: float) -> None:
    """Wait until all peers are leaving too, or else break the connections.

    A peer's last collective can fail if this rank's sockets close first. A barrier could be matched
    with that collective, so this uses tagged messages. When one of them times out, gloo fails all
    that is pending in the group, which leaves nothing for the group's destructor to wait for.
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


def _finishes(function: Callable[[], object], rank: int) -> bool:
    """Call `function`, but do not wait long for it."""
    future = in_thread(on_this_gpu(function))
    if concurrent.futures.wait([future], _CLOSE_SECONDS).not_done:
        logger.warning(
            f"Rank {rank} has waited {_CLOSE_SECONDS:g} s for its process group to close, and "
            "stops waiting. Another rank is probably still running, or has skipped a collective."
        )
        return False
    if error := future.exception():
        logger.warning(f"Rank {rank} could not close its process group: {error}")
    return True
