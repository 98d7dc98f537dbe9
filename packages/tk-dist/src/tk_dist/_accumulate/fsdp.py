"""The gradient sums of one FSDP2 unit, with the same bits on any number of ranks where possible.

When a unit's backward pass ends, its gradients are taken before FSDP2 can reduce them. Each rank
gets every rank's copy of its own shard, which is the traffic of a reduce-scatter, and adds them.

The tree of `_sums/tree.py` cannot serve here. It first adds the micro-batches of one rank, so a
rank would hold one partial sum of its shard for each rank: as much as the whole model's gradient.
"""

import abc
import math
import sys
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tk_dist._group import all_reduce_in, as_bytes, plain_tensors
from tk_dist._meshes.dtensors import shard_of
from tk_dist._sums.arithmetic import widen
from tk_dist._sums.exact import ExactSum
from tk_dist._torch import FsdpUnit, chunk_cat, write_count
from tk_dist._waiting.blocking import wait_for_collective
from tk_dist._waiting.ranks import BACKWARD, waiting

_UNSYNCED = "a micro-batch ran several backward passes and ended with FSDP2's gradient sync off"


class Shared:
    """What the units of a step have in common."""

    def __init__(self, share: int, weighted: bool) -> None:
        self.share, self.weighted = share, weighted  # `share` counts this rank's micro-batches.
        self.weight = 1.0  # Of the micro-batch that is running.
        self.caveat = ""
        # For units with the same process groups, a checksum of the order in which they have run.
        self.routes: dict[Any, int] = defaultdict(int)
        self.in_flight: tuple[list[Any], Any] | None = None  # Buffers, and an event for them.

    def wait_for_exchange(self) -> None:
        """Order this stream after the last exchange, so that its buffers may be reused."""
        if self.in_flight is not None:
            buffers, event = self.in_flight
            torch.get_device_module(buffers[0].device).current_stream().wait_event(event)
            self.in_flight = None


class UnitSums(abc.ABC):
    """Follows a unit's passes, and notes which of its parameters they use."""

    def __init__(self, shared: Shared, unit: FsdpUnit, number: int) -> None:
        self._shared, self.unit, self._number = shared, unit, number
        self._parameters = [p for p in unit.parameters if p.sharded.requires_grad]
        self.used = [p.has_unreduced_gradient for p in self._parameters]
        self._has_run = False

    def start(self) -> None:
        """Runs before each micro-batch."""
        self._has_run = False
        self.unit.hook(self._before_forward, self._before_reduce)

    @abc.abstractmethod
    def collect(self) -> None:
        """Runs after each micro-batch."""

    def finish(self, used: list[bool]) -> None:
        """Set the gradients. `used` tells which parameters any rank has used."""
        for one, mean, is_used in zip(self._parameters, self._means(), used, strict=True):
            one.sharded.grad = mean if is_used else None

    def drop(self) -> None:
        for one in self._parameters:
            one.held_gradient = None
            if one.gathered is not None:
                one.gathered.grad = None

    @abc.abstractmethod
    def _take(self, gathered: list[nn.Parameter]) -> None:
        """Runs when a backward pass has left its gradients in `gathered`."""

    @abc.abstractmethod
    def _means(self) -> Sequence[Tensor | None]: ...

    def _before_forward(self) -> None:
        self._has_run = True
        routes, groups = self._shared.routes, self.unit.groups
        routes[groups] = zlib.crc32(self._number.to_bytes(4), routes[groups])

    @plain_tensors()
    def _before_reduce(self) -> None:
        gathered = [p.gathered for p in self._parameters if p.gathered is not None]
        if not gathered or not (self._has_run or any(p.grad is not None for p in gathered)):
            return
        for index, parameter in enumerate(gathered):
            if self._shared.weight == 0:
                parameter.grad = None  # Multiplying would keep a NaN.
            self.used[index] |= parameter.grad is not None
        self._take(gathered)


class ExactUnit(UnitSums):
    """Adds the gradients as integers."""

    def __init__(self, shared: Shared, unit: FsdpUnit, number: int) -> None:
        super().__init__(shared, unit, number)
        self._shards, self._replicas = (1 if g is None else g.size() for g in unit.groups)
        self._held: list[Tensor] = []  # The micro-batch's gradients, until they are sent.
        self._passes: list[bool] = []  # Whether each backward pass so far has added to them.
        self._marked: nn.Parameter | None = None
        self._sum: ExactSum | None = None

    def collect(self) -> None:
        """Give each rank its shard of the gradients that are held, if there are any."""
        if not self._passes:
            self._check_mark()
            return
        factor, shared, size = None, self._shared, self._shards
        if (marked := self._marked) is not None and marked.grad is not None:
            # An empty shard gives 0, but then this rank's part of the unit is only padding.
            factor = shard_of(marked, marked.grad).flatten()[:1].sum()
            marked.grad = None
        elif sum(self._passes) > 1:
            shared.caveat = _UNSYNCED  # With sync on, each pass would be a term of its own.
        shared.wait_for_exchange()
        # With its shards along the first dimension, which is what `chunk_cat` cuts.
        self._held = [
            torch.cat(grad.chunk(size, one.shard_dim)) if one.shard_dim and size > 1 else grad
            for one, grad in zip(self._parameters, self._held, strict=True)
        ]
        rows = chunk_cat(self._held, size)
        self._held, self._passes, self._marked = [], [], None
        self._exchange(widen(rows).mul_(shared.weight) if shared.weighted else rows, factor)

    def drop(self) -> None:
        self._sum, self._held = None, []
        super().drop()

    def _take(self, gathered: list[nn.Parameter]) -> None:
        if self._marked is not None and not (self._passes and self.unit.reduces):
            self.collect()  # Another backward pass, or run of a pipeline schedule, has begun.
        self._hold(gathered)
        if self.unit.reduces and len(self._passes) == 1:
            self.collect()
            if "torch.distributed.pipelining" in sys.modules:
                self._mark()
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

    def _check_mark(self) -> None:
        """Refuse a schedule that divides `.grad` after the gradients have been sent."""
        marked, self._marked = self._marked, None
        if marked is not None and (grad := marked.grad) is not None:
            marked.grad = None
            if write_count(grad):
                raise RuntimeError(
                    "FSDP2's gradients were scaled inside the accumulate loop, after they had been "
                    "added up. Call fully_shard on the very module that its PipelineStage is "
                    "given, and clip or unscale after the loop."
                )

    def _exchange(self, rows: Tensor, factor: Tensor | None) -> None:
        group, backend = self.unit.groups.shards, torch.get_device_module(rows.device)
        received = torch.empty_like(rows) if self._shards > 1 else rows
        stream = self.unit.reduce_stream  # So that it overlaps the rest of the backward pass.
        stream.wait_stream(backend.current_stream())
        with backend.stream(stream):
            if received is not rows:
                with waiting(BACKWARD, group):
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
                self._shared.in_flight = [rows, received, factor], stream.record_event()

    def _means(self) -> Sequence[Tensor | None]:
        total, self._sum = self._sum, None
        if total is None:
            return [None] * len(self._parameters)
        if self._replicas > 1:
            replicas = self.unit.groups.replicas
            total.merge(
                self._replicas,
                maximum=lambda tensor: all_reduce_in(replicas, tensor, dist.ReduceOp.MAX),
                add=lambda tensor: all_reduce_in(replicas, tensor, dist.ReduceOp.SUM),
            )
        ranks = self.unit.divide_factor or self._shards * self._replicas
        first = cast(Any, self._parameters[0].sharded).to_local()  # On the CPU if offloaded.
        flat = total.quotient(self._shared.share * ranks).to(first)
        pieces = flat.split([one.padded_length for one in self._parameters])
        return [
            one.as_dtensor(piece[: one.shard_shape.numel()].view(one.shard_shape))
            for one, piece in zip(self._parameters, pieces, strict=True)
        ]


class StockUnit(UnitSums):
    """Weighs the gradients, and lets FSDP2 average them over the ranks."""

    def __init__(self, shared: Shared, unit: FsdpUnit, number: int) -> None:
        super().__init__(shared, unit, number)
        self._totals: list[Tensor | None] = [None] * len(self._parameters)
        # What is unreduced so far is no part of the mean, so undo the division that is to come.
        for one in self._parameters:
            if one.held_gradient is not None:
                one.held_gradient.mul_(shared.share)
            if one.gathered is not None:
                one.hold_gradient(shared.share)

    def collect(self) -> None:
        if self.unit.waits_for_gradients:
            self._move_aside()

    def drop(self) -> None:
        self._totals.clear()
        super().drop()

    def _take(self, gathered: list[nn.Parameter]) -> None:
        for one, parameter in zip(self._parameters, gathered, strict=True):
            one.hold_gradient(self._shared.weight)
            if self.unit.reduces and one.held_gradient is None:
                # FSDP2 would skip an unused gradient, and shift the rest on this rank.
                one.held_gradient = torch.zeros_like(parameter, dtype=one.reduce_dtype)
            if self.unit.reduces:
                one.release_gradient()

    def _move_aside(self) -> None:
        """A pipeline schedule divides whatever it finds in `.grad`."""
        for index, one in enumerate(self._parameters):
            if (grad := one.sharded.grad) is not None:
                earlier, one.sharded.grad = self._totals[index], None
                self._totals[index] = grad if earlier is None else earlier.add_(grad)

    def _means(self) -> Sequence[Tensor | None]:
        self._move_aside()
        for one in self._parameters:
            one.release_gradient()
        share = self._shared.share
        return [None if total is None else total.div_(share) for total in self._totals]
