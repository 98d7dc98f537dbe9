"""Ordered means that run beside the backward pass.

A mean is two exchanges with a sum between them. Starting the second from a callback of the first
would not work: gloo runs callbacks on several threads, so the ranks would disagree on the order.
Instead the buckets queue up in a "lane", a thread or a CUDA stream, which averages them in order.
"""

import functools
import queue
import threading
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from tk_dist._sums.ordered import reduce_flat, sparse_mean
from tk_dist._torch import timeout_of
from tk_dist._waiting.blocking import in_thread, on_this_gpu


def _mean(gradients: Tensor, group: dist.ProcessGroup) -> Tensor:
    size = group.size()
    with torch.no_grad():
        if gradients.is_sparse:
            return sparse_mean([gradients], size, group).to(gradients.dtype)
        return reduce_flat([gradients], size, group, divisor=size)


class StreamLane:
    """A CUDA stream. The caller's thread issues the collectives, just where stock DDP would."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def mean(self, gradients: Tensor) -> Future[Tensor]:
        device = gradients.device
        stream = _side_stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        if not gradients.is_sparse:
            # If backward fails, the bucket may be freed before DDP has waited for this stream.
            gradients.record_stream(stream)
        future: Future[Tensor] = Future(devices=[device])
        with torch.cuda.stream(stream):
            # This records an event on the stream, for which DDP's stream later waits.
            future.set_result(_mean(gradients, self.group))
        return future


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class ThreadLane:
    """A thread. It has its own process group, so the caller can run collectives meanwhile."""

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
        self._jobs: _Jobs = queue.SimpleQueue()
        # Not an executor, which Python waits for at exit even if a peer will never answer.
        threading.Thread(target=_serve, args=(self._jobs,), name="tk-dist", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def mean(self, gradients: Tensor) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        self._jobs.put((gradients, self.group, future))
        # DDP sees an error only if a callback raised it.
        return future.then(lambda done: done.wait())


_Jobs = queue.SimpleQueue[tuple[Tensor, dist.ProcessGroup, Future[Tensor]] | None]


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        gradients, group, future = job
        try:
            future.set_result(_mean(gradients, group))
        except Exception as error:
            future.set_exception(error)  # type: ignore[arg-type]
        del job, gradients, group, future  # Hold no bucket while idle.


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
