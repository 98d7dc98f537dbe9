"""Tensors that all ranks of a node need, as under DDP: one rank reads each, and passes it on."""

import socket
from collections.abc import Iterator
from typing import Any

import torch

from tk_ckpt._base.tensors import Box
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._job.messages import Sections
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._job.tree import Group
from tk_ckpt._read.reader import Reader

_LARGEST_TEAM = 32  # Its ranks are a full mesh of sockets, for as long as the restore takes.
_WORTH_SHARING = 256 << 10  # Fewer bytes than this, each rank reads for itself.
_MESSAGE = 16 << 20  # Small tensors are joined into messages of this size, and large ones cut.


class SharedReading:
    """Stands between a plan and the reader. Whole tensors wait until the ranks have met."""

    def __init__(self, reader: Reader, ranks: Ranks) -> None:
        self._reader, self._ranks = reader, ranks
        self._waiting: dict[str, tuple[Stored, torch.Tensor]] = {}
        self._team: list[int] = []
        self._shares: dict[int, list[torch.Tensor]] = {}  # By the rank that reads them.

    def request(self, stored: Stored, box: Box | None = None) -> torch.Tensor:
        if (
            self._ranks.size == 1
            or (box is not None and box.shape != stored.shape)
            or stored.name in self._waiting
            or not stored.record.nbytes
            # Each rank's own, unless all need rank 0's on another world size.
            or (stored.rank and self._reader.manifest.tensor_varies(stored.name))
        ):
            return self._reader.request(stored, box)
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self._waiting[stored.name] = stored, tensor
        self._reader.note_request(stored)
        return tensor

    def report(self) -> dict[str, Any]:
        wanted = {name: tensor.nbytes for name, (_, tensor) in self._waiting.items()}
        return {"node": socket.gethostname(), "wanted": wanted}

    def read(self, team: list[int], common: list[str]) -> None:
        """Read all that this rank has to, given its part of what `form_teams` returned."""
        shared = [self._waiting.pop(name) for name in common]
        # In the order of the files, so that each rank opens few and reads them front to back.
        shared.sort(key=lambda pair: pair[0].record.pieces[0][:2])
        total, done = sum(tensor.nbytes for _, tensor in shared), 0
        mine = list(self._waiting.values())
        for stored, tensor in shared:
            member = team[(done + tensor.nbytes // 2) * len(team) // total]
            done += tensor.nbytes
            self._shares.setdefault(member, []).append(tensor)
            if member == self._ranks.rank:
                mine.append((stored, tensor))
        self._team, self._waiting = team, {}
        for stored, tensor in mine:
            self._reader.request(stored, into=tensor)
        self._reader.read()

    def pass_on(self) -> None:
        """As a meeting's work, once all ranks have read and verified their shares."""
        shares, self._shares = self._shares, {}

        def exchange(group: Group) -> None:
            for member, tensors in shares.items():
                for parts in _messages(tensors):
                    message = torch.cat(parts) if parts[1:] else parts[0]
                    group.broadcast(member, message)
                    if parts[1:] and member != self._ranks.rank:
                        torch.split_with_sizes_copy(message, [*map(len, parts)], out=parts)

        if shares:
            self._ranks.among(self._team, exchange)


def form_teams(reports: list[Sections]) -> list[tuple[list[int], list[str]]]:
    """On rank 0: return each rank's team, and the tensors that all its members want."""
    nodes: dict[str, list[int]] = {}
    for rank, report in enumerate(reports):
        nodes.setdefault(report["node"], []).append(rank)
    known: dict[frozenset[int], list[str]] = {}
    teams: dict[int, tuple[list[int], list[str]]] = {}
    for ranks in nodes.values():
        for first in range(0, len(ranks), _LARGEST_TEAM):
            team = ranks[first : first + _LARGEST_TEAM]
            wishes = {id(reports[rank]["wanted"]): reports[rank]["wanted"] for rank in team}
            if (key := frozenset(wishes)) not in known:
                sizes, *others = wishes.values()
                common = sorted(set(sizes).intersection(*others))
                known[key] = common if sum(map(sizes.get, common)) >= _WORTH_SHARING else []
            teams |= dict.fromkeys(team, (team, known[key] if len(team) > 1 else []))
    return [teams[rank] for rank in range(len(reports))]


def _messages(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yield the tensors' bytes as lists of views, each of at most `_MESSAGE` bytes in all."""
    parts: list[torch.Tensor] = []
    room = _MESSAGE
    for tensor in tensors:
        for part in tensor.view(-1).view(torch.uint8).split(_MESSAGE):
            if part.nbytes > room:
                yield parts
                parts, room = [], _MESSAGE
            parts.append(part)
            room -= part.nbytes
    yield parts
