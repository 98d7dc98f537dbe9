"""Ordered means that run beside the backward pass.

A mean is several exchanges with sums between them. Starting each from a callback of the last would
not work: gloo runs callbacks on several threads, so the ranks would disagree on the order. Instead
the buckets queue up in a "lane", threads or a CUDA stream, which averages them in order.
"""

import functools
import queue
import threading
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from tk_dist._common.waiting import in_thread
from tk_dist._sums.ordered import sparse_mean
from tk_dist._sums.workspace import Workspace, one_each
from tk_dist._torch import timeout_of
from tk_dist._waiting.blocking import on_this_gpu


def _mean(gradients: Tensor, workspace: Workspace) -> Tensor:
    bounds = one_each(workspace.group)
    with torch.no_grad():
        if gradients.is_sparse:
            return sparse_mean([gradients], bounds, workspace.group).to(gradients.dtype)
        return workspace.reduce([gradients], bounds, divisor=bounds[-1])


class StreamLane:
    """A CUDA stream. The caller's thread issues the collectives, just where stock DDP would."""

    channels = 1

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def mean(self, gradients: Tensor, workspace: Workspace) -> Future[Tensor]:
        device = gradients.device
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        if not gradients.is_sparse:
            # If backward fails, the bucket may be freed before DDP has waited for this stream.
            gradients.record_stream(stream)
        future: Future[Tensor] = Future(devices=[device])
        with torch.cuda.stream(stream):
            # This records an event on the stream, for which DDP's stream later waits.
            future.set_result(_mean(gradients, workspace))
        return future


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class ThreadLane:
    """Threads with their own process group, so that the caller can run collectives meanwhile."""

    channels = 2  # One bucket travels while another is added, or waits for a partner.

    def __init__(self, group: dist.ProcessGroup) -> None:
        connect = functools.partial(
            dist.new_group,
            dist.get_process_group_ranks(group),
            timeout=timeout_of(group, "cpu"),  # new_group would fall back to 30 minutes.
            backend="gloo",
            # Only the members of a subgroup call parallelize with it.
            use_local_synchronization=group.size() < dist.get_world_size(),
        )
        self.group: dist.ProcessGroup = in_thread(on_this_gpu(connect)).result()  # type: ignore[assignment]
        self._queues: list[_Jobs] = [queue.SimpleQueue() for _ in range(self.channels)]
        for jobs in self._queues:
            # Not an executor, which Python waits for at exit even if a peer will never answer.
            threading.Thread(target=_serve, args=(jobs,), name="tk-dist", daemon=True).start()
            weakref.finalize(self, jobs.put, None).atexit = False

    def mean(self, gradients: Tensor, workspace: Workspace) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        self._queues[workspace.channel].put((gradients, workspace, future))
        # DDP sees an error only if a callback raised it.
        return future.then(lambda done: done.wait())


_Jobs = queue.SimpleQueue[tuple[Tensor, Workspace, Future[Tensor]] | None]


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        gradients, workspace, future = job
        try:
            future.set_result(_mean(gradients, workspace))
        except Exception as error:
            future.set_exception(error)  # type: ignore[arg-type]
        del job, gradients, workspace, future  # Hold no bucket while idle.


Lane = StreamLane | ThreadLane
thread_lanes: weakref.WeakKeyDictionary[dist.ProcessGroup, ThreadLane] = weakref.WeakKeyDictionary()


def lane_for(group: dist.ProcessGroup, device: torch.device) -> Lane:
    """Return the lane for a model on `device`. The first call for a group is collective."""
    if device.type == "cuda":
        return StreamLane(group)
    if device.type != "cpu":
        raise ValueError(
            f"Ordered sums run on the CPU and on CUDA, but the model is on {device}. "
            "ordered=False runs there, but from three ranks up a restart then changes the bits."
        )
    if group not in thread_lanes:
        thread_lanes[group] = ThreadLane(group)
    return thread_lanes[group]
