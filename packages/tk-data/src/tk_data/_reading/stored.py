"""What a `Loader` knows of tk's own datasets beyond their length, and reading ahead."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from tk_data._order.blocks import Blocks
from tk_data._order.hashing import Indices
from tk_data._order.plan import Plan

# Every batch is looked at this long before it is due.
_NEAR_BATCHES = 16


class StoredDataset(Dataset[Any]):
    """The base of tk's own datasets. Each default means that there is nothing to know."""

    _blocks: Blocks | None = None  # With these, `shuffle=True` shuffles by blocks.
    _horizon = 0  # How many samples of the order, over all ranks, it is worth looking ahead.

    def _read_ahead(self, indices: Indices, soon: bool) -> None:
        """Start to fetch these samples in the background. Those needed `soon` go first."""

    def _stop_reading_ahead(self) -> None:
        pass

    def _read_unseeded(self, indices: Indices) -> list[Any] | None:
        """Return the samples if reading them runs no code of the user's, and so needs no seeds."""
        return None


class FileDataset(StoredDataset):
    """A dataset that reads files itself. A state holds their checksums, however it is wrapped."""

    _urls: Sequence[str]
    _checksums: str  # Of the contents of each of `_urls`, in 8 hex digits.


class Lookahead:
    """Tells a dataset which samples this rank is going to read."""

    def __init__(self, dataset: StoredDataset, plan: Plan) -> None:
        self._dataset, self._plan = dataset, plan
        self._far_batches = dataset._horizon // plan.layout.batch_size
        self._near = self._far = 0  # The first batches that have not been looked at.

    def reading(self, batch: int) -> None:
        for near in range(max(batch, self._near), batch + _NEAR_BATCHES + 1):
            self._announce(near, soon=True)
        self._near = batch + _NEAR_BATCHES + 1
        # A large block takes long to fetch, but is in use for as long, so a few looks find it.
        if self._far_batches > _NEAR_BATCHES and batch + self._far_batches >= self._far:
            self._announce(batch + self._far_batches, soon=False)
            self._far = batch + self._far_batches + self._far_batches // 32

    def stop(self) -> None:
        self._dataset._stop_reading_ahead()

    def _announce(self, batch: int, soon: bool) -> None:
        if batch < self._plan.count and (pieces := self._plan.share(batch)):
            self._dataset._read_ahead(np.concatenate([piece.indices for piece in pieces]), soon)
