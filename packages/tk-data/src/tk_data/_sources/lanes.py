"""The numbers behind a shuffle by blocks, which a state holds so that its order is kept."""

from collections.abc import Mapping
from typing import Any

from tk_data._base.arguments import integer
from tk_data._base.messages import Messages
from tk_data._order.blocks import Blocks
from tk_data._reading.stored import StoredDataset
from tk_data._sources.source import Position


class Lanes:
    def __init__(self, batch_size: int) -> None:
        self.blocks: Blocks | None = None  # The dataset's, with a loaded state's lanes and window.
        self._of_dataset: Blocks | None = None
        self._batch_size = batch_size
        self._released = False  # The run began with release 0.2.0, and keeps its shuffle.
        self._resumed: dict[tuple[int, int], int] = {}

    def use(self, dataset: Any) -> bool:
        """Follow a dataset, and tell whether its blocks are others than before."""
        blocks = dataset._blocks if isinstance(dataset, StoredDataset) else None
        if blocks is self._of_dataset:
            return False
        before, self._of_dataset = self.blocks, blocks
        self.blocks = blocks.as_released() if blocks and self._released else blocks
        if before and blocks and before.counts.tobytes() == blocks.counts.tobytes():
            self.blocks = before  # The same data, opened again.
        return True

    def period(self, seed: int, epoch: int) -> int:
        """Return the global batch size with which an epoch began. Its order depends on that."""
        return self._resumed.get((seed, epoch), self._batch_size)

    def save(self, position: Position) -> dict[str, int]:
        if not self.blocks:
            return {}
        return self.blocks.save() | {"lane_period": self.period(position.seed, position.epoch)}

    def load(
        self, position: Position, state: Mapping[str, Any], released: bool, messages: Messages
    ) -> None:
        begun = bool(position.batch or (position.detail and position.detail.samples))
        if self.blocks and "lanes" in state:
            period = integer("lane_period", state["lane_period"], 1)
            self.blocks = self.blocks.as_saved(state)
            self._resumed = {(position.seed, position.epoch): period} if begun else {}
        elif "lanes" in state or (self.blocks and state.get("shuffle", True)):
            effect = f" The rest of epoch {position.epoch} will repeat and miss samples."
            messages.log(
                "Files is shuffled by blocks and other datasets by samples, and the loader's state "
                f"was saved with the other kind of order.{effect * begun} For the same results, "
                "give the Loader the same kind of dataset and the same arguments."
            )
        self._released = released
