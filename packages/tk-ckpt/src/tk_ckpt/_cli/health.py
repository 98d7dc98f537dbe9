"""Finding weights that are NaN, or unequal replicas, in a checkpoint that exists already."""

from collections.abc import Iterator
from typing import Any

from tk_ckpt import _torch
from tk_ckpt._base.tensors import memory
from tk_ckpt._base.tree import Place, children, label, leaves, listing
from tk_ckpt._common.attendance import name_ranks
from tk_ckpt._format.stages import JoinedEntry
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._read.reader import Reader
from tk_ckpt._save.guard import FINITE, INFINITE, odd_ranks, worst_value
from tk_ckpt._state.kinds.optimizers import is_standard


def examine(reader: Reader) -> dict[str, bool]:
    """Return findings in words, each with whether it is a fault: all ranks may differ by design."""
    manifest = reader.manifest
    non_finite, unequal = dict.fromkeys(manifest.non_finite or ()), {}
    notes = (note for entry in manifest.entries for note in manifest.notes(entry, 0).values())
    trained = {name for note in notes for name in note.get("names", ()) if isinstance(name, str)}
    for entry, facts in manifest.entries.items():
        is_replicated = not (facts["per_rank"] or JoinedEntry(manifest, entry).has_stages)
        for rank in range(manifest.world_size if manifest.varies(entry) else 1):
            for name, stored, is_moment in _weights(manifest.value(entry, rank), (entry,)):
                varies = manifest.tensor_varies(stored.name)
                if manifest.non_finite is None and (varies or rank == 0):  # Before version 3.
                    tensor = reader.request(stored)
                    reader.read()
                    allowed = FINITE if is_moment or name in trained else INFINITE
                    if worst_value(memory(tensor), tensor.dtype) > allowed:
                        non_finite[name] = None
                if is_replicated and varies and not (rank or is_moment or stored.record.sharding):
                    records = enumerate(manifest.tensors[stored.name])
                    odd = odd_ranks({r: one.pieces for r, one in records if one})
                    # Buffers differ on all ranks under stock DDP. Only an optimizer tells which.
                    if odd and (name in trained if trained else 2 * len(odd) < manifest.world_size):
                        unequal[name] = odd
    found = {f"NaN or infinity in {listing(non_finite)}": True} if non_finite else {}
    for odd in list(unequal.values())[:1]:
        text = f"replicas differ in {listing(unequal)} (the first on {name_ranks(odd)})"
        found[text] = 2 * len(odd) < manifest.world_size
    return found


def _weights(value: Any, place: Place) -> Iterator[tuple[str, Stored, bool]]:
    """Yield the tensors of modules and optimizers: each one's name, and whether it is a moment."""
    is_optimizer = is_standard(value)
    if is_optimizer or _torch.metadata(value) is not None:
        found = leaves(value["state"], (*place, "state")) if is_optimizer else leaves(value, place)
        yield from ((label(at), one, is_optimizer) for at, one in found if isinstance(one, Stored))
    else:
        for key, item in children(value) or ():
            yield from _weights(item, (*place, key))
