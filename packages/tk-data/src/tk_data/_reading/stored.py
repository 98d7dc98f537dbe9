"""What a `Loader` knows of tk's own datasets beyond their length, and reading ahead."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from tk_data._order.blocks import Blocks
from tk_data._order.hashing import Indices
from tk_data._order.mixing import MixSource
from tk_data._order.plan import Plan

# Every batch is looked at this long before it is due, or up to `_AT_ONCE` batches earlier.
_NEAR_BATCHES, _AT_ONCE = 12, 5
# A process prefetches at most this many of its own batches, and stops at about this many samples.
_OWN_BATCHES, _OWN_SAMPLES = 8, 256


class StoredDataset(Dataset[Any]):
    """The base of tk's own datasets. Each default means that there is nothing to know."""

    _blocks: Blocks | None = None  # With these, `shuffle=True` shuffles by blocks.
    _horizon = 0  # How many samples of the order, over all ranks, it is worth looking ahead.
    _prefetches = False  # Has a use for `_prefetch`.
    _column_types: Mapping[str, str] | None = None  # Only if its samples are untouched rows.

    def _prefetch(self, indices: Indices) -> None:
        """Start to fetch samples that this very process is about to read."""

    def _identify(self, index: int) -> Any:
        """Return what `Loader.indices` shows for a sample."""
        return index

    def _check(self) -> None:
        """Raise if an iteration cannot start."""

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
    _arguments = ""  # Those that decide how the files are cut into samples.

    def _check_unchanged(self) -> None:
        """Raise if a file has changed since it was opened. This is called before each save."""


class MixedDataset(StoredDataset):
    """A mix. A loader draws from its sources itself, so that they go on across epochs."""

    _sources: tuple[MixSource, ...]
    _joined: StoredDataset  # The sources, end to end.

    def __len__(self) -> int:
        raise NotImplementedError

    @property
    def _is_plain(self) -> bool:
        """Tell whether a sample is that of a source, which a subclass could change."""
        raise NotImplementedError


class Lookahead:
    """Tells a dataset which samples this rank is going to read."""

    def __init__(self, dataset: StoredDataset, plan: Plan, stride: int) -> None:
        """Each process reads every `stride`-th batch."""
        self._dataset, self._plan, self._stride = dataset, plan, stride
        share = max(1, plan.layout.batch_size // plan.layout.world_size)
        self._own_batches, self._own = min(_OWN_BATCHES, max(1, _OWN_SAMPLES // share)), 0
        self._far_batches = dataset._horizon // plan.layout.batch_size
        self._near = self._far = 0  # The first batches that have not been looked at.

    def reading(self, batch: int) -> None:
        if self._dataset._prefetches:
            first, self._own = max(batch, self._own), batch + (self._own_batches + 1) * self._stride
            if len(indices := self._shares(range(first, self._own, self._stride))):
                self._dataset._prefetch(indices)
        if not self._dataset._horizon:
            return
        if batch >= self._near:  # The batch that is due goes first.
            self._announce([batch], soon=True)
        # Several at once, since a call costs as much for each source of a mix.
        if batch + _NEAR_BATCHES > self._near:
            first, self._near = max(batch + 1, self._near), batch + _NEAR_BATCHES + _AT_ONCE
            self._announce(range(first, self._near), soon=True)
        # A large block takes long to fetch, but is in use for as long, so a few looks find it.
        if self._far_batches > _NEAR_BATCHES and batch + self._far_batches >= self._far:
            self._announce([batch + self._far_batches], soon=False)
            self._far = batch + self._far_batches + (self._far_batches // 32 | 1)

    def stop(self) -> None:
        self._dataset._stop_reading_ahead()

    def _announce(self, batches: Iterable[int], soon: bool) -> None:
        if len(indices := self._shares(batches)):
            self._dataset._read_ahead(indices, soon)

    def _shares(self, batches: Iterable[int]) -> Indices:
        shares = (self._plan.share(batch) for batch in batches if batch < self._plan.count)
        return np.concatenate([np.arange(0), *(p.indices for share in shares for p in share)])
