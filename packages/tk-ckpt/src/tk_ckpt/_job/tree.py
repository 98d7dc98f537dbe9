"""The ranks as a tree of small gloo groups, since one group of all would be a full mesh of sockets.

A rank talks only to its parent and its children. Each subtree is a run of ranks, led by its first.
"""

import contextlib
import itertools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tk_ckpt._base.tensors import memory

FAN_OUT = 8
_GLOO_TIMEOUT = timedelta(days=20)  # Our own waits end first, and can name the ranks.

# A forked child must never collect a group: it would wait for threads that the child lacks.
_open: set["Group"] = set()


class Group:
    """A gloo group of some ranks, which the others need not know of. gloo raises RuntimeError."""

    def __init__(self, store: Any, members: list[int], rank: int) -> None:
        self.members, self._rank = members, rank
        own_keys = dist.PrefixStore(str(members[0]), store)  # type: ignore[attr-defined]
        place = members.index(rank), len(members)
        self.gloo: Any = dist.ProcessGroupGloo(own_keys, *place, _GLOO_TIMEOUT)  # type: ignore[attr-defined]
        _open.add(self)

    def start_send(self, peer: int, tensor: torch.Tensor) -> Any:
        return self.gloo.send([tensor], self.members.index(peer), 0)

    def start_receive(self, peer: int, tensor: torch.Tensor) -> Any:
        return self.gloo.recv([tensor], self.members.index(peer), 0)

    def send(self, peer: int, text: str) -> None:
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self.start_send(peer, torch.tensor([len(data)], device="cpu")).wait()
        self.start_send(peer, data).wait()

    def receive(self, peer: int) -> str:
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        self.start_receive(peer, size).wait()
        data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        self.start_receive(peer, data).wait()
        return str(memory(data), "utf-8")

    def broadcast(self, sender: int, tensor: torch.Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = self.members.index(sender)
        self.gloo.broadcast([tensor], options).wait()

    def hang_up(self) -> None:
        # gloo has no abort, but it closes all of a group's connections when a wait times out.
        for index, peer in enumerate(self.members):
            if peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    never_sent = self.gloo.recv([torch.empty(1, device="cpu")], index, 1)
                    never_sent.wait(timedelta(milliseconds=1))

    def release(self) -> None:
        _open.discard(self)


def branches(subtree: range) -> list[range]:
    """Return the subtrees of the children of a subtree's first rank."""
    rest = subtree[1:]
    cuts = (len(rest) * index // FAN_OUT for index in range(FAN_OUT + 1))
    return [rest[begin:end] for begin, end in itertools.pairwise(cuts) if end > begin]


def _family(subtree: range) -> list[int]:
    return [subtree[0], *(branch[0] for branch in branches(subtree))]


class Tree:
    """One rank's links. Making one connects them, and waits for the ranks at their other ends."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        above = own = range(size)
        while own[0] != rank:
            above, own = own, next(branch for branch in branches(own) if rank in branch)
        self.parent, self.branches = above[0], branches(own)
        self.up: Any = Group(store, _family(above), rank) if rank else None
        self.down: Any = Group(store, _family(own), rank) if self.branches else None
        self.groups: list[Group] = [group for group in (self.up, self.down) if group]
        self.is_flat = size <= FAN_OUT + 1  # All ranks are in one group.

    def maximum(self, values: torch.Tensor) -> None:
        """Give `values` the greatest of all ranks', in one hop up and one down for each level."""
        try:
            theirs = [(branch[0], torch.empty_like(values)) for branch in self.branches]
            for work in [self.down.start_receive(*pair) for pair in theirs]:
                work.wait()
            for _, other in theirs:
                torch.maximum(values, other, out=values)
            if self.up:
                mine = values.clone()
                # The answer is awaited first: gloo may never end a send to a rank that hangs up.
                answer = self.up.start_receive(self.parent, values)
                sent = self.up.start_send(self.parent, mine)
                answer.wait()
                sent.wait()
            for work in [self.down.start_send(child, values) for child, _ in theirs]:
                work.wait()
        except RuntimeError:
            self.hang_up()  # Others are waiting for this rank to pass the values on.
            raise

    def hang_up(self) -> None:
        for group in self.groups:
            group.hang_up()
