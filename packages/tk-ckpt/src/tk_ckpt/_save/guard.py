"""What must not become a checkpoint: NaN in the weights, and replicas that are not equal."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Optimizer

from tk_ckpt._base.tensors import is_dtensor, local
from tk_ckpt._base.tree import leaves, listing
from tk_ckpt._common import logger
from tk_ckpt._common.attendance import name_ranks
from tk_ckpt._job.ranks import world_size
from tk_ckpt._save.weights import Sampler, Weights, address, evenly, fingerprints
from tk_ckpt._state.per_rank import PerRank

FINITE, INFINITE, NAN = range(3)
_BATCH_NORM = ("running_mean", "running_var")  # No placeholders, though `to_empty` may leave NaN.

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


class Roles(NamedTuple):
    """What the guard asks of this rank's saved tensors, by their names."""

    allowed: dict[str, int]  # The worst value, for those that may not be NaN.
    in_ddp: list[tuple[list[int], list[str]]]  # Each DDP's ranks and parameters.
    outside_ddp: dict[str, list[str]]  # An entry's first fingerprint, then its trained parameters.
    non_finite: list[str]  # Entries whose state dicts hold copies of such parameters.

    def report(self, worst: dict[str, int]) -> dict[str, Any]:
        """Return the findings, given `worst_value` of the tensors that this rank has written."""
        bad = [name for name, allowed in self.allowed.items() if worst.get(name, 0) > allowed]
        bad += self.non_finite
        return {"non_finite": bad, "in_ddp": self.in_ddp, "outside_ddp": self.outside_ddp}


class Guard:
    """Remembers what the weights were like before training, or as they were restored."""

    def __init__(self, weights: Weights) -> None:
        self._was_nan: dict[tuple[int, str], bool] = {}  # For each buffer: a placeholder may be.
        self.note_start(weights)

    def note_start(self, weights: Weights) -> None:
        for _, holder, key in weights.buffers:
            buffer = holder[key]
            can_be = address(buffer) and buffer.is_floating_point() and buffer.itemsize > 1
            is_nan = can_be and key not in _BATCH_NORM and local(buffer).max().isnan()
            self._was_nan[id(holder), key] = bool(is_nan or self._was_nan.get((id(holder), key)))
        sampled = evenly(weights.trained(), 256) if world_size() > 1 else []
        self._fingerprints = fingerprints(Sampler(sampled, spread=True).take())

    def roles(
        self, tensors: Mapping[str, torch.Tensor], weights: Weights, stepped: Iterable[Optimizer]
    ) -> Roles:
        """It goes by addresses, since state dicts may rename tensors."""
        named = {name: at for name, tensor in tensors.items() if (at := address(tensor))}
        trained = {address(holder[key]): entry for entry, holder, key in weights.trained()}
        allowed = {
            address(holder[key]): INFINITE  # A mask may hold -inf.
            for _, holder, key in weights.buffers
            if not self._was_nan.get((id(holder), key), key not in _BATCH_NORM)
        } | dict.fromkeys(trained, FINITE)
        for optimizer in {*weights.optimizers, *stepped}:
            for own in getattr(optimizer, "state", {}).values():
                allowed |= dict.fromkeys(map(address, _tensors_in(own)), FINITE)
        by_name = {name: allowed[at] for name, at in named.items() if at in allowed}
        copied = trained.keys() - {0, *named.values()}
        roles = Roles(by_name, [], {}, _non_finite_copies(weights, copied))
        marked = {name for name, value in weights.state.items() if isinstance(value, PerRank)}
        for entry, ddp in weights.replicated:
            parameters = ddp.module.named_parameters()
            own = {address(one) for key, one in parameters if key not in ddp.parameters_to_ignore}
            names = [name for name, at in named.items() if at in own and entry not in marked]
            roles.in_ddp.append((dist.get_process_group_ranks(ddp.process_group), names))
            trained = {at: entry for at, entry in trained.items() if at not in own}
        for name, at in named.items() if self._fingerprints else ():
            entry = "" if is_dtensor(tensors[name]) else trained.get(at, "")
            if entry in self._fingerprints and entry not in marked:
                roles.outside_ddp.setdefault(entry, [self._fingerprints[entry]]).append(name)
        return roles


def _non_finite_copies(weights: Weights, copied: set[int]) -> list[str]:
    """A state dict that clones or casts a parameter hides it from the scan, so look at it now."""
    return [
        entry
        for entry, holder, key in (weights.trained() if copied else ())
        if address(holder[key]) in copied
        and not type(weights.state[entry]).__module__.startswith("tk_")  # An EMA saves no model.
        and not local(holder[key]).isfinite().all()
    ]


def _tensors_in(value: Any) -> Iterable[Any]:
    if type(value) is dict and all(isinstance(item, torch.Tensor) for item in value.values()):
        return value.values()
    return (leaf for _, leaf in leaves(value))


def non_finite_error(step: int, names: list[str], last_good: int | None) -> FloatingPointError:
    good = f"The last good step is {last_good}" if last_good is not None else "No step is saved"
    return FloatingPointError(
        f"Step {step} was not saved, since it has NaN or infinity in {listing(names)}. {good}, "
        "and nothing was deleted. A restart would meet the same NaN: to find the batch and skip "
        "it, see docs/recipes.md#skipping-a-bad-batch. To save such values, pass allow_nan=True."
    )


def odd_ranks(versions: Mapping[int, Hashable]) -> list[int]:
    """Given what each rank holds, return the ranks that disagree with the largest group."""
    groups: dict[Hashable, list[int]] = {}
    for rank, version in sorted(versions.items()):
        groups.setdefault(version, []).append(rank)
    return sorted(versions.keys() - set(max(groups.values(), key=len, default=())))


def check_replicas(step: int, reports: list[Any], tensors: dict[str, list[Any]]) -> None:
    """On rank 0: raise if DDP's replicas differ."""

    def odd(name: str, ranks: Iterable[int]) -> list[int]:
        records = tensors[name]  # Equal bits are stored once, so they have the same pieces.
        held = (rank for rank in ranks if records[rank]) if len(records) > 1 else ()
        return odd_ranks({rank: repr(records[rank].get("pieces")) for rank in held})

    for groups in {id(report["in_ddp"]): report["in_ddp"] for report in reports}.values():
        for ranks, names in groups:
            if unequal := [name for name in names if odd(name, ranks)]:
                raise RuntimeError(
                    f"Step {step} was not saved, as DDP's replicas differ in {listing(unequal)}: "
                    f"the first has other bits on {name_ranks(odd(unequal[0], ranks))}. Either a "
                    "device is faulty, or the script has changed weights on only some ranks. "
                    "Nothing was deleted, so a restart goes on from the last checkpoint. If they "
                    "are meant to differ, as in local SGD, mark the model with PerRank."
                )


def tell_of_drift(reports: list[Any], tensors: dict[str, list[Any]]) -> bool:
    """On rank 0: log a notice if replicas outside DDP have drifted, and tell whether they have."""
    for entry, own in reports[0]["outside_ddp"].items():
        began_equal = all(report["outside_ddp"].get(entry) == own for report in reports)
        if began_equal and (drifted := [name for name in own[1:] if len(tensors[name]) > 1]):
            logger.warning(
                "%s began equal on all ranks, and now differ: no DDP in `state` averages their "
                "gradients. Move them into the model that DDP wraps, or mark '%s' with PerRank if "
                "each rank is to train its own.",
                listing(drifted),
                entry,
            )
            return True
    return False
