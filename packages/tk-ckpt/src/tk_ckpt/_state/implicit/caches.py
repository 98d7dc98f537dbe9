"""Keeping activations and caches out of a checkpoint.

A tensor that a module gains in training may be state, such as an RNN's hidden one, or something
that the next forward pass makes again. Small ones are all saved. A large one is saved only on
evidence that the module needs it.
"""

import logging
from typing import Any

import torch

from tk_ckpt import _torch
from tk_ckpt._base.tree import leaves, listing
from tk_ckpt._state import baseline
from tk_ckpt._state.implicit.attributes import Change, is_simple
from tk_ckpt._state.objects import walk

logger = logging.getLogger("tk.ckpt")

_LEAST_ALLOWANCE, _SHARE_OF_WEIGHTS = 256 << 10, 128


def without_caches(model: Any, state: Any, changes: dict[str, Change]) -> dict[str, Change]:
    """Return those of a model's `changes` that are saved. `state` is its state dict."""
    grown = sorted((change.new_bytes, path) for path, change in changes.items() if change.new_bytes)
    if not grown:
        return changes
    weights = sum(t.numel() * t.itemsize for _, t in leaves(state) if isinstance(t, torch.Tensor))
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    room, dropped = max(_LEAST_ALLOWANCE, weights // _SHARE_OF_WEIGHTS // ranks), set()
    for size, path in grown:
        if (room := room - size) < 0:
            dropped.update(_cache(path, changes))
    if (start := baseline.start_of(model)) and dropped - start.facts.setdefault("caches", set()):
        start.facts["caches"] |= dropped
        logger.info(
            "Not saving %s of the %s, as activations or caches. If the next step needs one, make "
            "it a persistent buffer.",
            listing(sorted(dropped), 3),
            type(model).__name__,
        )
    return {path: change for path, change in changes.items() if path not in dropped}


def _cache(path: str, changes: dict[str, Change]) -> list[str]:
    """Return the paths to leave out for a large new attribute: none, its own, or also its key's."""
    change = changes[path]
    if change.in_graph:
        return [path]
    tensors = _tensors(change.value)
    sizes = {size for tensor in tensors for size in tensor.shape}
    # An attribute such as `cached_length` must not come back without its cache.
    beside = {
        k: c.value for k, c in changes.items() if c.owner is change.owner and c.name != "training"
    }
    keys = {k: v for k, v in beside.items() if (v in sizes if type(v) is int else _is_key(v))}
    firsts = [_first_look(tensor, keys) for tensor in tensors if not tensor.is_inference()]
    if any(writes != _torch.write_count(tensor) for tensor, writes, _ in firsts):
        return []  # It is updated in place, as a memory bank is.
    if not keys:
        return [path]
    # A counter that happens to equal a size would have moved since the last look.
    is_cache = all(then is not keys and then == keys for _, _, then in firsts) and bool(firsts)
    return [path, *keys] if is_cache and bool not in map(type, keys.values()) else []


def _is_key(value: Any) -> bool:
    kind = type(value)
    return kind in (bool, str, torch.Size, torch.dtype) or (kind is tuple and is_simple(value))


def _first_look(tensor: torch.Tensor, keys: dict[str, Any]) -> tuple[torch.Tensor, int, Any]:
    baseline.add(tensor, late=True)
    facts = baseline.start_of(tensor).facts  # type: ignore[union-attr]
    return (
        tensor,
        facts.setdefault("writes", _torch.write_count(tensor)),
        facts.setdefault("keys", keys),
    )


def keep(value: Any) -> None:
    """Have later saves keep the tensors of a restored attribute, as the last one did."""
    for tensor in _tensors(value):
        if start := baseline.add(tensor, late=True):
            start.facts["writes"] = -1


def _tensors(value: Any) -> list[torch.Tensor]:
    return [part for _, part in walk({"": value}) if isinstance(part, torch.Tensor)]
