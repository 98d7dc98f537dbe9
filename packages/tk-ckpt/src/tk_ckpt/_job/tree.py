"""The ranks as a tree of small gloo groups, since one group of all would be a full mesh of sockets.

A rank talks only to its parent and its children. Each subtree is a run of ranks, led by its first.
"""

import contextlib
import itertools
from collections.abc import Callable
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
        self._unanswered: dict[int, list[Any]] = {}  # Sends by peer, which must stay alive.
        _open.add(self)

    def post(self, peer: int, tensor: torch.Tensor) -> None:
        """Start a send. The peer must have taken it before it next sends to this rank.

        Nothing waits for a send, since gloo never ends one that meets a closing socket.
        """
        work = self.gloo.send([tensor], self.members.index(peer), 0)
        self._unanswered.setdefault(peer, []).append(work)

    def expect(self, peer: int, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start a receive, and return what waits for it."""
        work = self.gloo.recv([tensor], self.members.index(peer), 0)

        def wait() -> torch.Tensor:
            work.wait()
            self._unanswered.pop(peer, None)
            return tensor

        return wait

    def send(self, peer: int, text: str) -> None:
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        self.post(peer, torch.tensor([len(data)], device="cpu"))
        self.post(peer, data)

    def receive(self, peer: int) -> str:
        size = self.expect(peer, torch.empty(1, dtype=torch.int64, device="cpu"))()
        data = self.expect(peer, torch.empty(int(size), dtype=torch.uint8, device="cpu"))()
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
        children = [branch[0] for branch in self.branches]
        try:
            for wait in [self.down.expect(child, torch.empty_like(values)) for child in children]:
                torch.maximum(values, wait(), out=values)
            if self.up:
                # Listening first lets the parent's answer leave at once, even as its process ends.
                mine, wait = values.clone(), self.up.expect(self.parent, values)
                self.up.post(self.parent, mine)
                wait()
            for child in children:
                self.down.post(child, values)
        except RuntimeError:
            self.hang_up()  # Others are waiting for this rank to pass the values on.
            raise

    def hang_up(self) -> None:
        for group in self.groups:
            group.hang_up()
