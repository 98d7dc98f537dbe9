"""Which rank writes what. Equal data is written once, and the work is spread evenly.

Each rank cuts its tensors into parts, and offers a claim for each: an id that is the same on two
ranks only if they hold the same bits. Rank 0 then assigns each claim to one of its holders.
A part that no other rank can hold, such as a shard under FSDP2, is not offered but just written.
"""

import functools
import heapq
import itertools
from typing import Any, NamedTuple

import torch

from tk_ckpt._base.tensors import Box, LocalBoxes, is_dtensor, local, memory
from tk_ckpt._base.threads import cores, run_all
from tk_ckpt._format.manifest import checksum
from tk_ckpt._job.messages import joined_table

_SLAB = 8 << 20  # A large tensor is cut into slabs of at least this size, for several to write.
# Small parts go to one writer in lots, or each rank of a restore would open a file for each.
_SMALL, _LOT = 64 << 10, 1 << 20
_WORDS = 1 << 21


class Part(NamedTuple):
    """A rectangular part of a tensor that this rank holds, and may be asked to write."""

    name: str
    key: str  # Its name in a data file.
    box: Box
    data: torch.Tensor
    unique: bool  # No other rank holds it.
    gridded: bool = False  # The manifest gives it by a grid, and not as a piece.


def cut(tensors: dict[str, Any], world_size: int) -> list[Part]:
    """Return all parts that this rank holds. Empty tensors have none."""
    parts, boxes = [], LocalBoxes()
    for name, tensor in tensors.items():
        data = local(tensor)
        if data.is_conj() or data.is_neg():
            data = data.resolve_conj().resolve_neg()
        if is_dtensor(tensor):
            box = boxes.get(name, tensor.shape, tensor.device_mesh, tensor.placements)
            if box.shape != data.shape and 0 not in box.shape:
                raise ValueError(
                    f"Cannot save '{name}': this rank's shard has shape {tuple(data.shape)}, but "
                    f"its placements call for {box.shape}. Give DTensor.from_local the whole shape."
                )
            gridded = is_gridded(tensor, world_size)
            parts.append(Part(name, name, box, data, gridded or world_size == 1, gridded))
        elif world_size == 1 or data.nbytes < 2 * _SLAB:
            parts.append(Part(name, name, Box.whole(data.shape), data, world_size == 1))
        else:
            row = 0
            for slab in data.tensor_split(min(world_size, data.nbytes // _SLAB)):
                key = f"{name}[{row}:{row + len(slab)}]"
                while key in tensors:
                    key += "~"
                box = Box((row,) + (0,) * (data.ndim - 1), tuple(slab.shape))
                parts.append(Part(name, key, box, slab, False))
                row += len(slab)
    return [part for part in parts if 0 not in part.box.shape]


def is_gridded(dtensor: Any, world_size: int) -> bool:
    """Tell whether a DTensor is split among all of several ranks, with no replicas."""
    split = not any(placement.is_replicate() for placement in dtensor.placements)
    return bool(split and dtensor.device_mesh.size() == world_size > 1 and all(dtensor.shape))


def split_dims(facts: dict[str, Any]) -> list[int]:
    return sorted(set(facts["sharding"]))


def claims(parts: list[Part], rank: int) -> list[str]:
    """Return an id for each part. Two ranks get the same one only for the same name and bits."""
    marks: dict[int, object] = {}
    shared = [index for index, part in enumerate(parts) if not part.unique]
    on_host = [index for index in shared if parts[index].data.is_cpu]

    def hash_on_host(index: int) -> None:
        data = parts[index].data.contiguous()
        marks[index] = checksum(memory(data))

    # The GPUs' sums are queued first, so that they run while the host hashes.
    sums = {i: device_sums(parts[i].data) for i in shared if not parts[i].data.is_cpu}
    large = sum(parts[index].data.nbytes for index in on_host) > len(on_host) * 65536
    run_all(hash_on_host, on_host, cores() if large else 1)
    for device in {parts[index].data.device for index in sums}:
        here = [index for index in sums if parts[index].data.device == device]
        values = iter(torch.stack([total for index in here for total in sums[index]]).tolist())
        marks |= {index: list(itertools.islice(values, len(sums[index]))) for index in here}
    return [
        f"{rank}:{index}"
        if part.unique
        else checksum(repr((part.key, part.box, part.data.dtype, marks[index])).encode())
        for index, part in enumerate(parts)
    ]


def device_sums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Fingerprint a tensor on its device: sums of its 32-bit words times fixed random ones.

    Integer sums do not depend on their order. Two different tensors get the same ones with a
    chance of 2**-32 at worst, and about 2**-64 as a rule.
    """
    data = tensor.contiguous().view(-1)
    # Viewing by bytes needs a stride of 1, which a single element need not have.
    words = data.as_strided(data.shape, (1,)).view(torch.uint8)
    if len(words) % 4 == 0:
        words = (words.clone() if words.storage_offset() % 4 else words).view(torch.int32)
    factors = _factors(tensor.device)
    return [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(_WORDS)]


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    factors = torch.empty(_WORDS, dtype=torch.int64, device="cpu")
    return factors.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(device)


def assign(offers: list[Any]) -> list[list[str]]:
    """Given each rank's `Description.offer`, return the claims that each rank writes."""
    sizes: dict[str, int] = {}
    by_holders: dict[tuple[int, ...], list[str]] = {}
    for held in joined_table(offers, "claims").values():
        holders: dict[str, list[int]] = {}
        for offer, ranks in held:
            sizes |= offer
            for claim in offer:
                holders.setdefault(claim, []).extend(ranks)
        for claim, ranks in holders.items():
            by_holders.setdefault(tuple(sorted(ranks)), []).append(claim)
    loads = [offer["load"] for offer in offers]
    shares: list[list[str]] = [[] for _ in offers]
    # What few ranks can write goes first, and then the largest, each to the least loaded rank.
    for team in sorted(by_holders, key=len):
        writers = sorted((loads[rank], rank) for rank in team)
        for claim in sorted(by_holders[team], key=lambda claim: -sizes[claim]):
            load_before, writer = writers[0]
            loads[writer] += sizes[claim]
            shares[writer].append(claim)
            if sizes[claim] >= _SMALL or loads[writer] - load_before >= _LOT:
                heapq.heapreplace(writers, (loads[writer], writer))
    return shares
