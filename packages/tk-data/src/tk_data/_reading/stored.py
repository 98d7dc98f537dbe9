"""What a `Loader` knows of tk's own datasets beyond their length, and reading ahead."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from tk_data._order.blocks import Blocks
from tk_data._order.hashing import Indices
from tk_data._order.mixing import MixSource
from tk_data._order.plan import Plan

# A process reads ahead by this many of its own batches, or fewer if they have so many samples.
_NEAR_BATCHES, _NEAR_SAMPLES = 16, 1024


class StoredDataset(Dataset[Any]):
    """The base of tk's own datasets. Each default means that there is nothing to know."""

    _blocks: Blocks | None = None  # With these, `shuffle=True` shuffles by blocks.
    _reads_ahead = False
    _horizon = 0  # How far it is worth looking for blocks, in samples of the order over all ranks.
    _column_types: Mapping[str, str] | None = None  # Only if its samples are untouched rows.

    def _needs_seeds(self) -> bool:
        """Tell whether reading a sample may run code of the user's."""
        return self._column_types is None

    def _identify(self, index: int) -> Any:
        """Return what `Loader.indices` shows for a sample."""
        return index

    def _check(self) -> None:
        """Raise if an iteration cannot start."""

    def _read_ahead(self, indices: Indices) -> None:
        """Start to fetch samples that this very process is going to read."""

    def _stop_reading_ahead(self) -> None:
        pass

    def _read_many(self, indices: Indices) -> list[Any]:
        """Return samples that need no seeds."""
        return list(map(self.__getitem__, indices.tolist()))


class FileDataset(StoredDataset):
    """A dataset that reads files itself. A state holds their checksums, however it is wrapped."""

    _reads_ahead = True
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
    """Tells a dataset which samples this process is going to read: every `stride`-th batch."""

    def __init__(self, dataset: StoredDataset, plan: Plan, stride: int) -> None:
        self._dataset, self._plan, self._stride = dataset, plan, stride
        self.stop = dataset._stop_reading_ahead
        share = max(1, plan.layout.batch_size // plan.layout.world_size)
        self._near = min(_NEAR_BATCHES, max(2, _NEAR_SAMPLES // share)) * stride
        self._far = dataset._horizon // plan.layout.batch_size // stride * stride
        self._next_near = self._next_far = 0  # The first batches that have not been looked at.

    def reading(self, batch: int) -> None:
        if batch >= self._next_near:  # The batch that is due goes first.
            self._announce([batch])
        # Several at once, since a call costs as much for each source of a mix.
        if batch + self._near * 3 // 4 >= self._next_near:
            first = max(batch + self._stride, self._next_near)
            self._next_near = batch + self._near + self._stride
            self._announce(range(first, self._next_near, self._stride))
        # A large block takes long to fetch, but is in use for as long, so a few looks find it.
        if self._far > self._near and batch >= self._next_far:
            self._announce([batch + self._far])
            self._next_far = batch + (self._far // 32 | 1)

    def _announce(self, batches: Iterable[int]) -> None:
        shares = (self._plan.share(batch) for batch in batches if batch < self._plan.count)
        if pieces := [piece.indices for share in shares for piece in share]:
            self._dataset._read_ahead(np.concatenate(pieces))
