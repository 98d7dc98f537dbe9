"""What one rank goes by while it matches the live state with a source."""

from typing import Any, Literal

from tk_ckpt._base.tree import Place
from tk_ckpt._job.ranks import Ranks
from tk_ckpt._restore.reading.sources import Saved, Source
from tk_ckpt._state.capture import Inventory

# "resume" reads the run's own checkpoint. The others start a run from another's.
Purpose = Literal["resume", "fallback", "fork"]


class Context:
    """It must not refer to the plan. In a cycle, the plan's tensors would outlive the restore."""

    def __init__(self, inventory: Inventory, source: Source, ranks: Ranks, purpose: Purpose):
        self.inventory, self.source, self.saved = inventory, source, Saved(source)
        self.rank, self.size, self.purpose = ranks.rank, ranks.size, purpose
        self.resized = source.world_size != ranks.size
        self.old_rank = 0 if self.resized else ranks.rank  # Whose saved values this rank takes.
        self.moved: set[Place] = set()  # The objects whose state comes from other pipeline stages.
        self.holders: set[Place] = set()  # The places with a stateful object at or below them.
        self.writable: set[Place] = set()  # See `Merger`.
        self.warnings: list[str] = []

    def value(self, place: Place) -> Any:
        return self.saved.value(place, self.old_rank)

    def by_rank(self, place: Place) -> list[Any]:
        """Return what each old rank saved at a place, or ABSENT."""
        return [self.saved.value(place, rank) for rank in range(self.source.world_size)]

    def note(self, place: Place) -> dict[str, Any]:
        note = self.saved.note(place, self.old_rank)
        return note | {"options": []} if place in self.moved else note  # Its groups differ.
