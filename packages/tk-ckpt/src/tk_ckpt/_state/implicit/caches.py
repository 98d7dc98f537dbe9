"""Keeping activations and caches out of a checkpoint.

A tensor that a module gains in training may be state, such as an RNN's hidden one, or something
that the next forward pass makes again. Small ones are all saved. A large one is saved if it is
updated in place, or if the module's other attributes might not work without it.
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

_SMALL_BYTES, _SHARE_OF_WEIGHTS = 256 << 10, 128


def without_caches(
    model: Any, state: Any, changes: dict[str, Change], steps: int
) -> dict[str, Change]:
    """Return the `changes` to save, given the model's state dict and the optimizer steps so far."""
    grown = sorted((change.new_bytes, path) for path, change in changes.items() if change.new_bytes)
    if not grown:
        return changes
    weights = sum(t.numel() * t.itemsize for _, t in leaves(state) if isinstance(t, torch.Tensor))
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    room, dropped = max(_SMALL_BYTES, weights // _SHARE_OF_WEIGHTS // ranks), set()
    first_seen = baseline.facts(model).setdefault("large", {})
    for size, path in grown:
        if (room := room - size) < 0:
            is_new = first_seen.setdefault(path, steps) == steps
            dropped.update(_left_out(path, changes, steps, is_new))
    if not dropped <= (told := baseline.facts(model).setdefault("caches", set())):
        told |= dropped
        logger.info(
            "Not saving %s of the %s, as activations or caches. If the next step needs one, make "
            "it a persistent buffer.",
            listing(sorted(dropped), 3),
            type(model).__name__,
        )
    return {path: change for path, change in changes.items() if path not in dropped}


def _left_out(path: str, changes: dict[str, Change], steps: int, is_new: bool) -> list[str]:
    """Return what to leave out for a large attribute: nothing, it, or also its description."""
    change = changes[path]
    if change.in_graph:
        return [path]
    tensors = [tensor for tensor in _tensors(change.value) if not tensor.is_inference()]
    sizes = {size for tensor in tensors for size in tensor.shape}

    def describes(value: Any) -> bool:
        return value in sizes if type(value) is int else isinstance(value, tuple | torch.dtype)

    def is_near(key: str, other: Change) -> bool:
        """A module's parent may keep the flag or the length for it."""
        in_parent = key.split(".")[:-1] == path.split(".")[:-2]
        is_key = type(other.value) is bool or describes(other.value)
        return other.owner is change.owner or (in_parent and is_key)

    others = {
        key: other.value
        for key, other in changes.items()
        if is_simple(other.value) or isinstance(other.value, torch.Size | torch.dtype)
        if other.name != "training" and is_near(key, other)
    }
    seen = [_first_sight(tensor, steps=steps, others=others) for tensor in tensors]
    if any(then["writes"] != _torch.write_count(t) for then, t in zip(seen, tensors, strict=True)):
        return []  # It is updated in place, as a memory bank is.
    outlived = [then["steps"] < steps for then in seen]
    if outlived and all(outlived):
        # It has outlived a step, so it is a cache. Its `cached_length` must not return without it.
        constant = [k for k, v in others.items() if all(t["others"].get(k) == v for t in seen)]
        return [path, *constant] if all(describes(others[key]) for key in constant) else []
    # A queue keeps some of its tensors, or grows from an empty one by `torch.cat`.
    may_be_bank = any(outlived) or change.was_tensor or (is_new and any(t["writes"] for t in seen))
    may_be_cache = any(describes(v) or type(v) in (bool, str) for v in others.values())
    return [] if may_be_bank or may_be_cache else [path]


def _first_sight(tensor: torch.Tensor, **facts: Any) -> dict[str, Any]:
    """Return these facts, and the count of writes, as they were when a tensor was first seen."""
    baseline.add(tensor, late=True)
    first = facts | {"writes": _torch.write_count(tensor)}
    return baseline.facts(tensor).setdefault("first", first)  # type: ignore[no-any-return]


def keep(value: Any) -> None:
    """Have later saves keep the tensors of a restored attribute, as the last one did."""
    for tensor in _tensors(value):
        if start := baseline.add(tensor, late=True):
            start.facts["first"] = {"writes": -1}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [part for _, part in walk({"": value}) if isinstance(part, torch.Tensor)]
