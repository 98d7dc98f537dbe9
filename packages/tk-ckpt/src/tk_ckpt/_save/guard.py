"""What must not become a checkpoint: NaN in the weights, and replicas that are not equal."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from tk_ckpt._base.tensors import is_dtensor, local
from tk_ckpt._base.tree import leaves, listing
from tk_ckpt._common.attendance import name_ranks
from tk_ckpt._job.ranks import world_size
from tk_ckpt._save.weights import Sampler, Weights, address, evenly, fingerprints
from tk_ckpt._state.per_rank import PerRank

FINITE, INFINITE, NAN = range(3)

# The bytes of one real number, and the bits of infinity. Greater bits are NaN.
_INFINITY = {
    torch.float8_e5m2: (1, 0x7C),
    torch.bfloat16: (2, 0x7F80),
    **dict.fromkeys((torch.float16, torch.complex32), (2, 0x7C00)),
    **dict.fromkeys((torch.float32, torch.complex64), (4, 0x7F8 << 20)),
    **dict.fromkeys((torch.float64, torch.complex128), (8, 0x7FF << 52)),
}


def worst_value(data: memoryview, dtype: torch.dtype) -> int:
    """Return FINITE, INFINITE or NAN. Integer maxima are fast in any precision."""
    if dtype not in _INFINITY or not data:
        return FINITE
    width, infinity = _INFINITY[dtype]
    positive = int(np.frombuffer(data, f"i{width}").max())
    negative = int(np.frombuffer(data, f"u{width}").max()) - (1 << 8 * width - 1)
    return (max(positive, negative) >= infinity) + (max(positive, negative) > infinity)


class Start:
    """What the weights were like before training, or as they were restored."""

    def __init__(self) -> None:
        self.was_nan: dict[tuple[int, str], bool] = {}  # For each buffer: a placeholder may be.
        self.fingerprints: dict[str, str] = {}

    def note(self, weights: Weights) -> None:
        for _, holder, key in weights.buffers:
            buffer = holder[key]
            is_nan = address(buffer) and buffer.is_floating_point() and buffer.itemsize > 1
            is_nan = is_nan and bool(local(buffer).max().isnan())
            self.was_nan[id(holder), key] = is_nan or self.was_nan.get((id(holder), key), False)
        if world_size() > 1:
            sampler = Sampler(evenly(weights.trained(), 256), spread=True)
            self.fingerprints = fingerprints(sampler.take())


class Guard:
    """Knows each saved tensor's role. It goes by addresses, as state dicts may rename tensors."""

    def __init__(
        self,
        state: Mapping[str, Any],
        tensors: Mapping[str, torch.Tensor],
        weights: Weights,
        stepped: Iterable[Optimizer],
        start: Start,
    ) -> None:
        self._addresses = {name: address(tensor) for name, tensor in tensors.items()}
        self._fingerprints = start.fingerprints
        self._trained = {address(held[key]): entry for entry, held, key in weights.trained()}
        self._moments = {
            address(value)
            for optimizer in {*weights.optimizers, *stepped}
            for own in getattr(optimizer, "state", {}).values()
            for value in _tensors_in(own)
        }
        self._buffers = {
            address(holder[key])
            for _, holder, key in weights.buffers
            if not start.was_nan.get((id(holder), key), True)
            or key in ("running_mean", "running_var")
        }
        self._marked = {name for name, value in state.items() if isinstance(value, PerRank)}
        self._replicas = [
            (dist.get_process_group_ranks(ddp.process_group), _synchronized(ddp))
            for entry, ddp in weights.replicated
            if entry not in self._marked
        ]
        self._sharded = {name for name, tensor in tensors.items() if is_dtensor(tensor)}

    def report(self, worst: dict[str, int]) -> dict[str, Any]:
        """Return this rank's findings, given `worst_value` of the tensors that it has written."""
        named = [(name, at) for name, at in self._addresses.items() if at]
        in_ddp = set().union(*(addresses for _, addresses in self._replicas))
        outside_ddp: dict[str, list[Any]] = {}
        for name, at in named if self._fingerprints else ():
            entry = self._trained.get(at, "")
            plain = at not in in_ddp and name not in self._sharded and entry not in self._marked
            if plain and entry in self._fingerprints:
                outside_ddp.setdefault(entry, [self._fingerprints[entry]]).append(name)
        return {
            "non_finite": [name for name, at in named if worst.get(name, 0) > self._allowed(at)],
            "in_ddp": [
                [ranks, [n for n, at in named if at in own]] for ranks, own in self._replicas
            ],
            "outside_ddp": outside_ddp,
        }

    def _allowed(self, at: int) -> int:
        if at in self._trained or at in self._moments:
            return FINITE
        return INFINITE if at in self._buffers else NAN  # A mask may hold -inf.


def _tensors_in(value: Any) -> Iterable[Any]:
    if type(value) is dict and all(isinstance(item, torch.Tensor) for item in value.values()):
        return value.values()
    return (leaf for _, leaf in leaves(value))


def _synchronized(ddp: Any) -> set[int]:
    named = ddp.module.named_parameters()
    return {address(tensor) for name, tensor in named if name not in ddp.parameters_to_ignore}


def non_finite_error(step: int, names: list[str], last_good: int | None) -> FloatingPointError:
    good = f"The last good step is {last_good}" if last_good is not None else "No step is saved"
    return FloatingPointError(
        f"Step {step} is not saved, since it has NaN or infinity in {listing(names)}. {good}, and "
        "nothing was deleted. A restart would meet the same NaN: to find the batch and skip it, "
        "see docs/recipes.md#skipping-a-bad-batch. To save such values, pass allow_nan=True."
    )


def odd_ranks(versions: Mapping[int, Hashable]) -> list[int]:
    """Given what each rank holds, return the ranks that disagree with the largest group."""
    groups: dict[Hashable, list[int]] = {}
    for rank, version in sorted(versions.items()):
        groups.setdefault(version, []).append(rank)
    return sorted(versions.keys() - set(max(groups.values(), key=len, default=())))


def check_replicas(step: int, reports: list[Any], tensors: dict[str, list[Any]]) -> str | None:
    """On rank 0: raise if DDP's replicas differ. Return a notice if other replicas have drifted."""

    def odd(name: str, ranks: Iterable[int]) -> list[int]:
        records = tensors[name]  # Equal bits are stored once, so they have the same pieces.
        held = (rank for rank in ranks if records[rank]) if len(records) > 1 else ()
        return odd_ranks({rank: repr(records[rank].get("pieces")) for rank in held})

    for groups in {id(report["in_ddp"]): report["in_ddp"] for report in reports}.values():
        for ranks, names in groups:
            if unequal := [name for name in names if odd(name, ranks)]:
                raise RuntimeError(
                    f"Step {step} is not saved, since DDP's replicas differ in {listing(unequal)}: "
                    f"the first has other bits on {name_ranks(odd(unequal[0], ranks))}. Either a "
                    "device is faulty, or the script has changed weights on only some ranks. "
                    "Nothing was deleted, so a restart goes on from the last checkpoint. If they "
                    "are meant to differ, as in local SGD, mark the model with PerRank."
                )
    for entry, (_, *names) in reports[0]["outside_ddp"].items():
        first = reports[0]["outside_ddp"][entry]
        began_equal = all(report["outside_ddp"].get(entry) == first for report in reports)
        if began_equal and (drifted := [name for name in names if len(tensors[name]) > 1]):
            return (
                f"{listing(drifted)} began equal on all ranks, and now differ: no DDP in `state` "
                "averages their gradients. Move them into the model that DDP wraps, or mark "
                f"'{entry}' with PerRank if each rank is to train its own."
            )
    return None
