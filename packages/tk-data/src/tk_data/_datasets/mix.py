"""Several datasets in fixed proportions."""

import bisect
import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset

from tk_data._base.arguments import dataset_length, integer, place_of
from tk_data._order.blocks import share_budget
from tk_data._order.hashing import Indices
from tk_data._order.mixing import MixSource, Turns, group_by
from tk_data._reading.stored import MixedDataset, StoredDataset

_USAGE = 'sources must map names to a map-style dataset and a weight, as in {"web": (web, 0.7)}'


class Mix(MixedDataset):
    """Draws from several map-style datasets in proportion to their weights, in constant memory.

    Under a `Loader`, each global batch holds the sources in proportion, to within a sample or two.
    Each source is drawn without replacement and goes on across the mix's epochs. With
    `shuffle=True`, it is shuffled anew whenever it is used up. Indexing a mix gives the first epoch
    of the unshuffled order.

    Args:
        sources: Maps each name to `(dataset, weight)`. Weights count samples, and need not sum to
            1. A source's name seeds its shuffle, and the order of the names does not matter.
        length: The samples in an epoch. The default is the sum of the sources' lengths.

    Examples:
        >>> list(Mix({"digits": (range(10), 2), "letters": ("ab", 1)}, length=9))
        [0, 'a', 1, 2, 'b', 3, 4, 'a', 5]
    """

    def __init__(self, sources: Mapping[str, tuple[Any, float]], *, length: int | None = None):
        leaves = sorted(_leaves(sources), key=lambda leaf: leaf[0])
        if len({name for name, _, _ in leaves}) < len(leaves):
            raise ValueError(f"Two sources have one name among {[leaf[0] for leaf in leaves]}.")
        stored = [d._blocks if isinstance(d, StoredDataset) else None for _, d, _ in leaves]
        shuffles = share_budget(stored, [weight for _, _, weight in leaves])
        self._sources = tuple(
            MixSource(name, len(dataset), weight, blocks)
            for (name, dataset, weight), blocks in zip(leaves, shuffles, strict=True)
        )
        self._joined: _Joined = _Joined([dataset for _, dataset, _ in leaves], self._sources)
        self._turns = Turns([source.weight for source in self._sources])
        total = sum(len(dataset) for dataset, _ in sources.values())
        self._length = total if length is None else integer("length", length, 1)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        source, index = self._locate(index)
        return self._joined.datasets[source][index]

    def _locate(self, index: int) -> tuple[int, int]:
        [source], [draw] = self._turns.at(np.array([place_of(index, self._length)]))
        return source, int(draw) % self._sources[source].length

    def _identify(self, index: int) -> Any:
        if not self._is_plain:
            return index
        source, index = self._locate(index)
        return self._sources[source].name, index

    @property
    def _is_plain(self) -> bool:
        return type(self).__getitem__ is Mix.__getitem__ and not hasattr(self, "__getitems__")


class _Joined(ConcatDataset[Any], StoredDataset):
    """The sources end to end, which is what a loader reads."""

    def __init__(self, datasets: list[Any], sources: tuple[MixSource, ...]) -> None:
        super().__init__(datasets)
        self._sources = sources
        pairs = zip(datasets, sources, strict=True)
        stored = [(member, source) for member, source in pairs if isinstance(member, StoredDataset)]
        self._reads_ahead = any(member._reads_ahead for member, _ in stored)
        self._runs_user_code = sum(not m._needs_seeds() for m, _ in stored) < len(datasets)
        # The sources share one budget, which each fills at the rate of its weight.
        rate = math.fsum(source.weight / m._horizon for m, source in stored if m._horizon)
        self._horizon = math.ceil(1 / rate) if rate else 0

    def _needs_seeds(self) -> bool:
        return self._runs_user_code

    def _identify(self, index: int) -> tuple[str, int]:
        number = bisect.bisect_right(self.cumulative_sizes, index)
        source = self._sources[number]
        return source.name, index - self.cumulative_sizes[number] + source.length

    def _check(self) -> None:
        for dataset, source in zip(self.datasets, self._sources, strict=True):
            if (length := dataset_length(dataset)) != source.length:
                raise ValueError(
                    f"The length of source {source.name!r} went from {source.length} to {length}, "
                    "but the sources of a Mix must stay as they are."
                )

    def _read_ahead(self, indices: Indices) -> None:
        for number, places in group_by(np.searchsorted(self.cumulative_sizes, indices, "right")):
            if isinstance(member := self.datasets[number], StoredDataset):
                start = self.cumulative_sizes[number] - self._sources[number].length
                member._read_ahead(indices[places] - start)

    def _stop_reading_ahead(self) -> None:
        for member in self.datasets:
            if isinstance(member, StoredDataset):
                member._stop_reading_ahead()


def _leaves(sources: Any) -> Iterator[tuple[str, Any, float]]:
    """Check the sources, and yield them with weights that sum to 1. An inner mix is opened."""
    if not isinstance(sources, Mapping) or not sources:
        raise TypeError(f"{_USAGE}, but is {reprlib.repr(sources)}.")
    for name, source in sources.items():
        _check_source(name, source)
    if not (total := math.fsum(weight for _, weight in sources.values())):
        raise ValueError(f"All {len(sources)} weights are zero; at least one must be positive.")
    for name, (dataset, weight) in sources.items():
        share = float(weight) / total
        if isinstance(dataset, Mix) and dataset._is_plain:
            for member, inner in zip(dataset._joined.datasets, dataset._sources, strict=True):
                yield f"{name}/{inner.name}", member, share * inner.weight
        else:
            yield name, dataset, share


def _check_source(name: Any, source: Any) -> None:
    is_pair = isinstance(source, tuple | list) and len(source) == 2
    dataset, weight = source if is_pair else ((), None)
    is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not (isinstance(name, str) and is_indexed and isinstance(weight, numbers.Real)):
        raise TypeError(
            f"{_USAGE}, but has {reprlib.repr({name: source})}. To mix streams, make one Stream "
            "whose `make` draws from all of them."
        )
    if not len(dataset):
        raise ValueError(f"Source {name!r} is empty.")
    if not 0 <= float(weight) < math.inf:
        raise ValueError(f"The weight of {name!r} must be finite and not negative, not {weight}.")
