"""State that differs by rank and has no reshard function, when the world size has changed."""

from typing import Any

import torch

from tk_ckpt._base.tree import Place, label, listing
from tk_ckpt._format.manifest import ABSENT
from tk_ckpt._format.tensor_info import Stored
from tk_ckpt._state import metrics, modules
from tk_ckpt._state.compare import differences
from tk_ckpt._state.targets import AttributesTarget, ModuleTarget, Target


def differing_places(values: list[Any]) -> list[Place]:
    """Return where the ranks' saved values differ from the first one's."""

    def compare(a: Stored, b: Stored) -> str | None:
        return None if a.record.pieces == b.record.pieces else "values"

    first, *others = values
    return list({at: 0 for other in others for at, _ in differences(first, other, (), compare)})


def is_buffer(target: Target, places: list[Place]) -> list[bool]:
    """Tell which places of a module's state, or of an object's such as an EMA, are buffers."""
    if isinstance(target, ModuleTarget):
        keys = modules.buffer_keys(target.obj)
        return [bool(at) and at[0] in keys for at in places]
    held = getattr(target.obj, "__dict__", {}).values() if target.can_fail else ()
    keys = {key for m in held if isinstance(m, torch.nn.Module) for key in modules.buffer_keys(m)}
    return [bool(at) and at[-1] in keys for at in places]


class Attributes:
    """One object's attributes. A metric's sums move to the new ranks; others stay with theirs."""

    def __init__(
        self, target: AttributesTarget, by_rank: list[dict[str, Any]], rank: int, size: int
    ) -> None:
        self._target, self._rank, self._size = target, rank, size
        self.saved: dict[str, Any] = {}  # What must be read.
        self._merged, unmoved = [], []
        for path in dict.fromkeys(path for one in by_rank for path in one):
            values = [one.get(path, ABSENT) for one in by_rank]
            owner, name = target.owner_of(path)
            metric = owner.obj if owner and metrics.is_metric(owner.obj) else None
            is_sum = metric is not None and name in metrics.state_names(metric)
            if is_sum and metrics.can_merge(metric, name) and all(v is not ABSENT for v in values):
                self._merged.append(path)
                self.saved[path] = values
            elif not differing_places(values):
                self.saved[path] = values[0]
            else:
                unmoved.append(path)
                if rank < len(values) and values[rank] is not ABSENT:
                    self.saved[path] = values[rank]
        if unmoved:
            target.warnings.append(
                f"{listing(unmoved, 3)} of '{label(target.place[:-1])}' differed by rank, and the "
                f"world size has changed from {len(by_rank)} to {size}. Each old rank keeps its "
                f"own, and new ranks start afresh. For an exact resume, use {len(by_rank)} ranks."
            )

    def merge(self, read: dict[str, Any]) -> None:
        """Once `saved` has been read: replace each metric's list by rank with this rank's share."""
        for path in self._merged:
            owner, name = self._target.owner_of(path)
            assert owner is not None
            if path in read:
                read[path] = metrics.merged(owner.obj, name, read[path], self._rank, self._size)
