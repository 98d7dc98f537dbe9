"""Seeing through torch's `Subset` and `ConcatDataset`, unless a subclass changes the samples."""

import bisect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def inherits(dataset: Any, base: type, *methods: str) -> bool:
    """Tell whether `dataset` is a `base` that overrides none of `methods`."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name) is getattr(base, name) for name in methods
    )


def is_subset(dataset: Any) -> bool:
    return inherits(dataset, Subset, "__getitem__", "__getitems__")


def is_concatenation(dataset: Any) -> bool:
    return inherits(dataset, ConcatDataset, "__getitem__") and not hasattr(dataset, "__getitems__")


def innermost(dataset: Any) -> Iterator[Any]:
    """Yield the datasets that the samples come from."""
    if is_subset(dataset):
        yield from innermost(dataset.dataset)
    elif is_concatenation(dataset):
        for member in dataset.datasets:
            yield from innermost(member)
    else:
        yield dataset


def member_at(dataset: Any, index: int) -> Any:
    """Return the innermost dataset that sample `index` comes from."""
    while True:
        if is_subset(dataset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif is_concatenation(dataset):
            sizes = dataset.cumulative_sizes
            index %= sizes[-1]
            number = bisect.bisect_right(sizes, index)
            dataset, index = dataset.datasets[number], index - (sizes[number - 1] if number else 0)
        else:
            return dataset
