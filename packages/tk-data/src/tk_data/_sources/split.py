"""Tells whether a restart has split or ordered its data in another way, as unseeded code does.

A dataset's columns are its sequences with an item for each sample, such as the indices of a
`Subset` or the tensors of a `TensorDataset`. A state holds checksums of a few items of each.
"""

import contextlib
import itertools
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from tk_data._base import checksums
from tk_data._base.messages import NEW_RUN
from tk_data._base.references import attributes, package
from tk_data._reading.collate import is_plain
from tk_data._reading.stored import FileDataset

_PROBES, _MOST_COLUMNS, _MOST_VALUES, _MOST_MEMBERS = 16, 32, 2000, 64
_SCANNED = 2**18  # The items of a changed column among which the saved ones are looked for.


class _Column(NamedTuple):
    item: Callable[[int], Any]
    length: int
    holds_indices: bool = False

    def checksum(self, index: int) -> str:
        item = int(self.item(index)) if self.holds_indices else self.item(index)
        exact, floats = checksums.add((0, 0), item, 2, _parts)
        return f"{exact ^ floats:08x}"

    def probes(self) -> str:
        return "".join(self.checksum(n * self.length // _PROBES) for n in range(_PROBES))

    def has_moved(self, saved: str) -> bool:
        """Tell a new order from new values, such as the paths of files that now lie elsewhere."""
        lost = set(textwrap.wrap(saved, 8)) - set(textwrap.wrap(self.probes(), 8))
        if self.holds_indices or not lost:
            return self.holds_indices and saved != self.probes()
        counts = Counter(map(self.checksum, range(min(self.length, _SCANNED))))
        return any(counts[checksum] == 1 for checksum in lost)


class Split:
    """Only columns that stay as they were at the start count. The script manages any others."""

    def __init__(self, dataset: Any) -> None:
        self._at_start = self._kept = _probes(dataset)
        self._unmatched: set[str] = set()

    def save(self, dataset: Any) -> dict[str, str]:
        now = _probes(dataset)
        return {
            p: sums for p, sums in self._kept.items() if sums == now.get(p) or p in self._unmatched
        }

    def load(self, dataset: Any, saved: Mapping[str, str]) -> None:
        self._kept, now = dict(saved), _probes(dataset)
        self._unmatched = {p for p in saved if saved[p] not in (self._at_start.get(p), now.get(p))}

    def check(self, dataset: Any) -> None:
        """Call this before reading. Until then, a script may put back indices that it has saved."""
        for path, column in _columns(dataset) if self._unmatched else ():
            if path in self._unmatched and column.has_moved(self._kept[path]):
                raise ValueError(
                    f"The data is split or ordered in another way than when the loader's state was "
                    f"saved: `{path}` differs. Held-out samples would be trained on. Make it the "
                    "same at every start: sort any listing of files, and pass seed_everything the "
                    f"seed that the first start logged. {NEW_RUN}"
                )
        self._unmatched = set()


def _probes(dataset: Any) -> dict[str, str]:
    return {path: column.probes() for path, column in _columns(dataset)}


def _columns(dataset: Any) -> list[tuple[str, _Column]]:
    columns: list[tuple[str, _Column]] = []
    queue = [("dataset", dataset, len(dataset))]
    for path, value, samples in itertools.islice(queue, _MOST_VALUES):
        # The libraries of these objects each have their own error for a length that is unknown.
        with contextlib.suppress(Exception):
            column = _as_column(value)
            if column and (column.holds_indices or column.length == samples):
                column.checksum(0)
                columns.append((f"{path}[:{column.length}]", column))
            if not column or isinstance(value, Subset) or column.length != samples:
                queue += [(path + name, one, n) for name, one, n in _members(value, samples)]
    return columns[:_MOST_COLUMNS]


def _as_column(value: Any) -> _Column | None:
    kind = type(value)
    if issubclass(kind, Subset) and getattr(value.indices, "is_cpu", True):
        return _Column(value.indices.__getitem__, len(value.indices), True)
    if package(kind.__module__) == "datasets" and getattr(value, "_indices", None):
        return _Column(lambda index: value._indices.column(0)[index].as_py(), len(value), True)
    if hasattr(kind, "iloc"):  # pandas
        return _Column(lambda index: np.ravel(value.iloc[index]).tolist(), len(value))
    if kind in (list, tuple) or issubclass(kind, np.ndarray) or is_plain(value):
        return _Column(value.__getitem__, len(value))
    return None


def _members(value: Any, samples: int) -> Iterator[tuple[str, Any, int]]:
    """Yield the name and value of each member, and the length of the dataset that holds it."""
    kind = type(value)
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else enumerate(value)
        for key, item in itertools.islice(items, _MOST_MEMBERS):
            if type(key) in (str, int):
                yield f"[{key!r}]", item, samples
    elif issubclass(kind, Subset):
        yield ".dataset", value.dataset, len(value.dataset)
    elif hasattr(kind, "__getitem__") and not issubclass(kind, FileDataset):
        for name, member in (attributes(value) or {}).items():
            yield f".{name}", member, len(value)


def _parts(value: Any) -> Any:
    if isinstance(value, PurePath):
        return [str(value)]
    return checksums.parts(value) or (attributes(value) or {}).values()
