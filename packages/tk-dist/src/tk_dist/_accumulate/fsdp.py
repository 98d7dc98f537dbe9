"""FSDP2's gradients during one step of `accumulate`, with the same bits on any number of ranks.

When a unit's backward pass ends, its gradients are taken before FSDP2 can reduce them. Each rank
gets every rank's copy of its own shard, which is the traffic of a reduce-scatter, and adds them.

The tree of `_sums/tree.py` cannot serve here. It first adds the micro-batches of one rank, so a
rank would hold one partial sum of its shard for each rank: as much as the whole model's gradient.
"""

import math
import zlib
from collections import defaultdict
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tk_dist._group import as_bytes, plain_tensors
from tk_dist._sums.dtensors import shard_of
from tk_dist._sums.exact import ExactSum
from tk_dist._sums.ordered import widen
from tk_dist._torch import FsdpParameter, FsdpUnit, chunk_cat
from tk_dist._waiting.blocking import wait_for_collective
from tk_dist._waiting.ranks import waiting

_BACKWARD = "the gradient sums of backward()"
_STOCK = (
    "FSDP2 adds this model's gradients itself, as it has an all-reduce hook, complex weights, or "
    "unreduced gradients from before the loop"
)
_UNSYNCED = "a micro-batch ran several backward passes and ended with FSDP2's gradient sync off"


def _size(group: dist.ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup | None, op: Any) -> None:
    if _size(group) > 1:
        wait_for_collective(dist.all_reduce(tensor, op, group, async_op=True), group)


class FsdpSums:
    """The gradient sums of all of a model's units."""

    def __init__(self, units: list[FsdpUnit], weighted: bool) -> None:
        self.weight, self.weighted = 1.0, weighted
        self.caveat = ""  # Why this step's bits depend on the number of ranks, if they do.
        self.in_flight: tuple[list[Any], Any] | None = None  # Buffers, and an event for them.
        self._units = [_UnitSums(self, unit, number) for number, unit in enumerate(units)]
        # Units with the same process groups, and a checksum of the order in which they have run.
        self._alike: dict[Any, list[_UnitSums]] = defaultdict(list)
        self.routes: dict[Any, int] = defaultdict(int)
        for sums in self._units:
            self._alike[sums.groups].append(sums)

    def start(self, weight: float) -> None:
        """Start a micro-batch whose gradient counts `weight` times."""
        self.weight = weight
        for sums in self._units:
            sums.start()

    def collect(self) -> None:
        for sums in self._units:
            sums.send()
            if sums.is_stock and sums.unit.waits_for_gradients:
                sums.take_stock_means()

    def finish(self, share: int) -> None:
        """Set each sharded gradient to its mean over `share` micro-batches on its unit's ranks."""
        self._stop()
        for groups, units in self._alike.items():
            route, device = self.routes[groups], units[0].unit.device
            used = [int(flag) for sums in units for flag in sums.used]
            votes = torch.tensor([route, -route, *used]).to(device, non_blocking=True)
            for group in groups:
                _all_reduce(votes, group, dist.ReduceOp.MAX)
            highest, lowest, *used = votes.tolist()
            if highest != -lowest:
                raise RuntimeError(
                    "The ranks ran different FSDP2 modules, or ran them in another order, so FSDP2 "
                    "has mixed their weights. Experts that only some ranks use need one unit: call "
                    "fully_shard on the layer that holds them, and not on each."
                )
            flags = iter(used)
            for sums in units:
                sums.finish(share, [bool(next(flags)) for _ in sums.used])

    def drop(self) -> None:
        self._stop()
        for sums in self._units:
            sums.drop()

    def wait_for_exchange(self) -> None:
        """Order this stream after the last exchange, so that its buffers may be reused."""
        if self.in_flight is not None:
            buffers, event = self.in_flight
            torch.get_device_module(buffers[0].device).current_stream().wait_event(event)
            self.in_flight = None

    def _stop(self) -> None:
        for sums in self._units:
            sums.unit.unhook()
        self.wait_for_exchange()


class _UnitSums:
    def __init__(self, step: FsdpSums, unit: FsdpUnit, number: int) -> None:
        self._step, self.unit, self._number = step, unit, number
        self._parameters = [p for p in unit.parameters if p.sharded.requires_grad]
        self.groups = unit.shard_group, unit.replica_group
        self.used = [False] * len(self._parameters)
        self._has_run = False
        # The script has asked FSDP2 for a reduction of its own, which is then left to FSDP2.
        self.is_stock = unit.has_all_reduce_hook or any(
            p.sharded.is_complex() or p.held_gradient is not None for p in self._parameters
        )
        if self.is_stock:
            step.caveat = _STOCK
        self._held: list[Tensor] = []  # The micro-batch's gradients, until they are sent.
        self._passes: list[bool] = []  # Whether each backward pass so far has added to them.
        self._marked: nn.Parameter | None = None
        self._sum: ExactSum | None = None
        self._stock_means: dict[nn.Parameter, Tensor] = {}

    def start(self) -> None:
        self._has_run = False
        self.unit.hook(self._before_forward, self._before_reduce)

    def _before_forward(self) -> None:
        self._has_run = True
        routes = self._step.routes
        routes[self.groups] = zlib.crc32(self._number.to_bytes(4), routes[self.groups])

    @plain_tensors()
    def _before_reduce(self) -> None:
        gathered = [p.gathered for p in self._parameters if p.gathered is not None]
        if not gathered or not (self._has_run or any(p.grad is not None for p in gathered)):
            return
        for index, parameter in enumerate(gathered):
            if self._step.weight == 0:
                parameter.grad = None  # Multiplying would keep a NaN.
            self.used[index] |= parameter.grad is not None
        if self.is_stock:
            for one, parameter in zip(self._parameters, gathered, strict=True):
                self._leave_to_fsdp(one, parameter)
            return
        if self._marked is not None and not self.unit.reduces:
            self.send()  # A second run of a pipeline schedule has begun.
        self._hold(gathered)
        if self.unit.reduces and len(self._passes) == 1:
            self.send()
        elif self.unit.reduces and self._marked is None:
            self._mark()

    def _hold(self, gathered: list[nn.Parameter]) -> None:
        """Take the gradients from FSDP2. An unused one is zero."""
        adds = any(parameter.grad is not None for parameter in gathered)
        for index, (one, parameter) in enumerate(zip(self._parameters, gathered, strict=True)):
            grad = None if parameter.grad is None else one.plain_gradient()
            parameter.grad = None
            if not self._passes:
                if grad is None:
                    grad = torch.zeros_like(shard_of(parameter, parameter))
                self._held.append(grad)
                continue
            dtype = torch.promote_types(parameter.dtype, one.reduce_dtype or parameter.dtype)
            held = self._held[index].to(dtype)
            self._held[index] = held if grad is None else held + grad
        self._passes.append(adds)

    def _mark(self) -> None:
        """Leave a gradient of ones, to learn the factor of a pipeline schedule.

        A schedule turns gradient sync on after its last backward pass, and then divides whatever
        it finds in `.grad` by its number of passes.
        """
        one = min(self._parameters, key=lambda one: one.shard_shape.numel() or math.inf)
        self._marked = one.sharded
        one.sharded.grad = one.as_dtensor(torch.ones_like(shard_of(one.sharded, one.sharded)))

    def send(self) -> None:
        """Give each rank its shard of the gradients that are held, if there are any."""
        if not self._passes:
            return
        factor = None
        if (marked := self._marked) is not None and marked.grad is not None:
            # An empty shard gives 0, but then this rank's part of the unit is only padding.
            factor = shard_of(marked, marked.grad).flatten()[:1].sum()
            marked.grad = None
        elif sum(self._passes) > 1:
            self._step.caveat = _UNSYNCED  # With sync on, each pass would be a term of its own.
        self._step.wait_for_exchange()
        size = _size(self.unit.shard_group)
        # With its shards along the first dimension, which is what `chunk_cat` cuts.
        self._held = [
            torch.cat(grad.chunk(size, one.shard_dim)) if one.shard_dim and size > 1 else grad
            for one, grad in zip(self._parameters, self._held, strict=True)
        ]
        rows = chunk_cat(self._held, size)
        self._held, self._passes, self._marked = [], [], None
        self._exchange(widen(rows).mul_(self._step.weight) if self._step.weighted else rows, factor)

    def _exchange(self, rows: Tensor, factor: Tensor | None) -> None:
        group, backend = self.unit.shard_group, torch.get_device_module(rows.device)
        received = torch.empty_like(rows) if _size(group) > 1 else rows
        stream = self.unit.reduce_stream  # So that it overlaps the rest of the backward pass.
        stream.wait_stream(backend.current_stream())
        with backend.stream(stream):
            if received is not rows:
                with waiting(_BACKWARD, group):
                    work: Any = dist.all_to_all_single(
                        as_bytes(received), as_bytes(rows), group=group, async_op=True
                    )
                    if rows.is_cpu:
                        wait_for_collective(work, group)
                    else:
                        work.wait()  # Only the stream waits.
            if self._sum is None:
                dtype = torch.promote_types(rows.dtype, torch.float32)
                self._sum = ExactSum(rows.shape[1], dtype, rows.device)
            self._sum.add(received if factor is None else widen(received).mul_(factor))
            if not rows.is_cpu:
                self._step.in_flight = [rows, received, factor], stream.record_event()

    def _leave_to_fsdp(self, one: FsdpParameter, gathered: Tensor) -> None:
        """Weigh a gradient. FSDP2 would skip an unused one, and shift the rest on this rank."""
        grad, gathered.grad = gathered.grad, None
        dtype = one.reduce_dtype or gathered.dtype
        if grad is not None:
            grad = grad.to(dtype) * self._step.weight if self._step.weighted else grad.to(dtype)
            one.held_gradient = grad if one.held_gradient is None else one.held_gradient.add_(grad)
        elif self.unit.reduces and one.held_gradient is None:
            one.held_gradient = torch.zeros_like(gathered, dtype=dtype)

    def take_stock_means(self) -> None:
        """Move them aside: a pipeline schedule divides whatever it finds in `.grad`."""
        for parameter in (one.sharded for one in self._parameters):
            if (grad := parameter.grad) is not None:
                earlier, parameter.grad = self._stock_means.get(parameter), None
                self._stock_means[parameter] = grad if earlier is None else earlier.add_(grad)

    def finish(self, share: int, used: list[bool]) -> None:
        self.take_stock_means()
        shards = self._mean_shards(share)
        for index, one in enumerate(self._parameters):
            grad = one.as_dtensor(shards[index]) if shards else None
            if (stock := self._stock_means.pop(one.sharded, None)) is not None:
                stock.div_(share)
                grad = stock if grad is None else grad.add_(stock)
            one.sharded.grad = grad if used[index] else None

    def _mean_shards(self, share: int) -> list[Tensor]:
        total, self._sum = self._sum, None
        if total is None:
            return []
        shards, replicas = self.groups
        if _size(replicas) > 1:
            total.merge(
                _size(replicas),
                maximum=lambda tensor: _all_reduce(tensor, replicas, dist.ReduceOp.MAX),
                add=lambda tensor: _all_reduce(tensor, replicas, dist.ReduceOp.SUM),
            )
        ranks = self.unit.divide_factor or _size(shards) * _size(replicas)
        first = cast(Any, self._parameters[0].sharded).to_local()  # On the CPU if offloaded.
        flat = total.quotient(share * ranks).to(first)
        pieces = flat.split([one.padded_length for one in self._parameters])
        return [
            piece[: one.shard_shape.numel()].view(one.shard_shape)
            for one, piece in zip(self._parameters, pieces, strict=True)
        ]

    def drop(self) -> None:
        self._sum, self._held = None, []
        self._stock_means.clear()
        for one in self._parameters:
            one.held_gradient = None
            if one.gathered is not None:
                one.gathered.grad = None
