"""Running an ordered sum. It is planned once for its buffers, and after that only replayed."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tk_dist._group import Group, as_bytes, rank_in, size_of
from tk_dist._sums.arithmetic import divide, widen
from tk_dist._sums.schedule import Term, owned, rounds
from tk_dist._sums.tree import Bounds
from tk_dist._torch import exchange_on_gpu
from tk_dist._waiting.blocking import disconnect, wait_for_messages

Step = Callable[[], object]
Messages = list[tuple[int, Tensor]]  # Each with the rank at its other end.

_TAG = 0x7470  # And up. Keeps these messages apart from any that the caller sends.
_BLOCK = 64  # Elements. Messages start at multiples of this, since unaligned ones are slower.


class Combine(Protocol):
    def __call__(self, left: Tensor, right: Tensor, /, *, out: Tensor) -> Tensor: ...


def one_each(group: Group) -> Bounds:
    """Return the bounds of a sum in which each rank has one leaf."""
    return range(size_of(group) + 1)


class Workspace:
    """Scratch memory, and the sums that were planned on it. They must run one after another.

    A plan keeps its buffers alive, so keep a workspace only for buffers that last.

    Args:
        group: The ranks that take part.
        channel: Under gloo, sums on different channels may run at once.
        bucket_bytes: Buffers of up to this size are never cut into pieces.
    """

    def __init__(self, group: Group, channel: int = 0, bucket_bytes: int = 0) -> None:
        self.group, self.channel = group, channel
        # What is exchanged at once. NCCL needs more, for the transfer to outlast the host's work.
        has_nccl = size_of(group) > 1 and "nccl" in dist.get_backend_config(group)
        self.piece_bytes = max(2**27 if has_nccl else 2**25, bucket_bytes)
        self._memory: dict[Hashable, Tensor] = {}
        self._plans: dict[object, list[Step]] = {}

    def buffer(self, name: Hashable, length: int, like: Tensor) -> Tensor:
        """Return a flat tensor, in the same memory at each call with this name."""
        key, nbytes = (name, like.device), length * like.itemsize
        if key not in self._memory or len(self._memory[key]) < nbytes:
            self._plans.clear()  # They would keep the smaller one.
            self._memory[key] = like.new_empty(nbytes, dtype=torch.uint8)
        return self._memory[key][:nbytes].view(like.dtype)

    def reduce(
        self,
        parts: Sequence[Tensor],
        bounds: Bounds,
        *,
        divisor: int = 1,
        combine: Combine = torch.add,
    ) -> Tensor:
        """Reduce the leaves of all ranks into `parts[0]`, and return that.

        `parts` has one flat tensor for each of this rank's subtrees, on a device from which the
        group can send. All of them are overwritten.
        """
        result = parts[0]
        if len(bounds) == 2:
            return divide(widen(result), divisor, out=result)
        key = *map(Tensor.data_ptr, parts), len(result), result.dtype, bounds, divisor, combine
        if (plan := self._plans.get(key)) is None:
            plan, piece = [], self.piece_bytes // result.itemsize
            for start in range(0, len(result), piece):
                pieces = [part[start : start + piece] for part in parts]
                plan += self._reduce_scatter(pieces, bounds, divisor, combine)
                plan += self._all_gather(pieces[0])
            self._plans[key] = plan
        for step in plan:
            step()
        return result

    def _reduce_scatter(
        self, parts: Sequence[Tensor], bounds: Bounds, divisor: int, combine: Combine
    ) -> Iterator[Step]:
        """Leave in `parts[0]` the result for the elements that this rank owns."""
        rank, length = rank_in(self.group), len(parts[0])
        blocks, wide = -(-length // _BLOCK), widen(parts[0][:0])
        # Partial sums of half precision are float32, also as they travel, and are rounded once.
        sums = parts
        if wide.dtype != parts[0].dtype:
            sums = [self.buffer(("sum", n), length, wide) for n in range(len(parts))]

        def place(term: Term) -> Tensor:
            return _cut((parts if term.untouched else sums)[term.part], term.start, term.stop)

        for sends, additions in rounds(bounds, rank, blocks):
            incoming = [term for pair in additions for term in pair if term.peer != rank]
            # Sums that were received in the last round are used up, so their memory is free.
            inbox = {
                term: self.buffer(("inbox", n), len(place(term)), place(term))
                for n, term in enumerate(incoming)
            }
            if sends or inbox:
                gets = [(term.peer, tensor) for term, tensor in inbox.items()]
                yield self._exchange([(term.peer, place(term)) for term in sends], gets)
            for pair in additions:
                left, right = (place(term) if term.peer == rank else inbox[term] for term in pair)
                own = pair[0] if pair[0].peer == rank else pair[1]
                out = _cut(sums[own.part], own.start, own.stop)
                add = combine if sums is parts else partial(_widened, combine)
                yield partial(add, left, right, out=out)
        span = owned(rank, range(len(bounds) - 1), blocks)
        yield partial(divide, _cut(sums[0], *span), divisor, out=_cut(parts[0], *span))

    def _all_gather(self, flat: Tensor) -> Iterator[Step]:
        """Give every rank the elements that each owns, by the messages of a sum in reverse."""
        rank, blocks = rank_in(self.group), -(-len(flat) // _BLOCK)
        for sends, additions in reversed(rounds(one_each(self.group), rank, blocks)):
            terms = [term for pair in additions for term in pair if term.peer != rank]
            gives, gets = (
                [(term.peer, _cut(flat, term.start, term.stop)) for term in side]
                for side in (terms, sends)
            )
            yield self._exchange(gives, gets)

    def _exchange(self, gives: Messages, gets: Messages) -> Step:
        gives, gets = ([(peer, as_bytes(part)) for peer, part in side] for side in (gives, gets))
        group, device = self.group or dist.group.WORLD, (gets or gives)[0][1].device
        if device.type == "cpu":
            return partial(_exchange_by_gloo, gives, gets, group, _TAG + self.channel)
        if "cuda:gloo" in dist.get_backend_config(group):
            return partial(_exchange_through_host, gives, gets, group, _TAG + self.channel)
        return partial(exchange_on_gpu, gives, gets, group, device)


def _cut(flat: Tensor, start: int, stop: int) -> Tensor:
    return flat[start * _BLOCK : stop * _BLOCK]


def _widened(combine: Combine, left: Tensor, right: Tensor, *, out: Tensor) -> None:
    combine(widen(left), widen(right), out=out)


def _exchange_by_gloo(gives: Messages, gets: Messages, group: Any, tag: int) -> None:
    try:
        works = [group.recv([tensor], peer, tag) for peer, tensor in gets]
        works += [group.send([tensor], peer, tag) for peer, tensor in gives]
        wait_for_messages(works)
    except RuntimeError:
        disconnect(group)  # Only a dead rank's partners notice. The rest would wait for this one.
        raise


def _exchange_through_host(gives: Messages, gets: Messages, group: Any, tag: int) -> None:
    inbox = [(peer, torch.empty_like(tensor, device="cpu")) for peer, tensor in gets]
    _exchange_by_gloo([(peer, tensor.cpu()) for peer, tensor in gives], inbox, group, tag)
    for (_, tensor), (_, received) in zip(gets, inbox, strict=True):
        tensor.copy_(received)
