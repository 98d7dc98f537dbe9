"""Turns a rank's share of a global batch into the batch, in a worker or in the training process."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from tk_data._base.messages import add_context, error_context
from tk_data._base.search import Scanned
from tk_data._common.waiting import Wait
from tk_data._order.hashing import Indices
from tk_data._order.plan import Piece, Plan
from tk_data._reading import collate
from tk_data._reading.collate import Allocate, allocate_private
from tk_data._reading.global_generators import borrowed_globals, fingerprint
from tk_data._reading.own_generators import Generators
from tk_data._reading.stored import Lookahead, MixedDataset, StoredDataset
from tk_data._reading.wrappers import inherits, innermost, is_concatenation, is_subset, member_at

# A batch is read again if that made a new generator, which was therefore not seeded.
_MOST_READINGS = 4

Collate = Callable[[Any], Any] | None


class Reader:
    def __init__(
        self, dataset: Any, collate_fn: Collate, plan: Plan, workers: int, scanned: Scanned
    ) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self._plan, self._workers = plan, workers
        self._collate = None if collate_fn is default_collate else collate_fn
        if collate_fn is None and None not in (types := _column_types(dataset)):
            merged = collate.merge_types(types)
            self._collate = functools.partial(collate.collate_rows, types=merged)
        fetches = isinstance(dataset, StoredDataset) and dataset._reads_ahead
        self._lookahead = Lookahead(dataset, plan, max(1, workers)) if fetches else None
        self._subsets: list[Any] = []
        while is_subset(dataset):
            self._subsets.append(dataset.indices)
            dataset = dataset.dataset
        # Every Subset has __getitems__, so what counts is the dataset under it.
        is_own = not inherits(dataset, Subset, "__getitems__")
        self._batched = is_own and callable(getattr(dataset, "__getitems__", None))
        self._batches_draw = False
        self._columns = None if self._collate or self._batched else _columns(dataset)
        self._of_dataset = Generators(self.dataset, "dataset", scanned)
        self._of_collate_fn = Generators(collate_fn, "collate_fn")
        # Of a thousand concatenated datasets, only the one that is read needs seeding.
        self._of_member: dict[int, Generators] | None = {} if is_concatenation(dataset) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.dataset, self.collate_fn, self._plan, self._workers, {})

    @contextlib.contextmanager
    def read_here(self, batches: Iterable[int]) -> Iterator[Iterator[Any]]:
        """Give an iterator that reads in the training process, and leaves its generators alone."""
        try:
            # Not `map`, which would take a dataset's StopIteration for the epoch's end.
            if self._columns:  # No code of the user's runs.
                yield (self.read(batch, allocate_private, [0]) for batch in batches)
            else:
                yield (read_in_this_process(self, batch) for batch in batches)
        finally:
            if self._lookahead:
                self._lookahead.stop()

    def read(self, batch: int, allocate: Allocate, progress: Any) -> Any:
        """Return the share of global batch number `batch`. This may reseed the generators.

        `progress[0]` is kept at the index that is being read plus 1, or else at 0.
        """
        self._progress = progress
        if self._lookahead:
            self._lookahead.reading(batch)
        for _ in range(_MOST_READINGS):
            pieces = [self._read_piece(piece, allocate) for piece in self._plan.share(batch)]
            if self._columns or not self._of_dataset.refresh() | self._of_collate_fn.refresh():
                break
            self._of_member = self._of_member and {}
        return pieces if self._plan.layout.micro_batch_size else pieces[0]

    def describe(self, batch: int, progress: int) -> str:
        """Name the samples of a batch, and the one at which reading stands."""
        indices = self._plan.indices(batch)
        at = f" (it is at sample {self._name(progress - 1)})" if progress - 1 in indices else ""
        return f"{self._name_samples(indices)} of epoch {self._plan.epoch}{at}"

    def _name(self, index: int) -> str:
        found = identify(self.dataset, index)
        return "{}[{}]".format(*found) if isinstance(found, tuple) else str(found)

    def _name_samples(self, indices: Indices) -> str:
        names = ", ".join(map(self._name, indices[:256].tolist()))
        return f"samples [{names}]{' and more' if len(indices) > 256 else ''}"

    def _read_piece(self, piece: Piece, allocate: Allocate) -> Any:
        if self._columns is not None:
            return self._select_rows(self._columns, piece.indices, allocate)
        collator, samples = collate.Collator(len(piece.indices), allocate), None
        if self._batched:
            samples = self._read_together(piece)
        elif isinstance(self.dataset, StoredDataset) and not self.dataset._needs_seeds():
            samples = self.dataset._read_many(piece.indices)
        if samples is None:
            fresh = self._read_each(piece, self.dataset.__getitem__)
            samples = list(fresh if self._collate else map(collator.absorb, fresh))
        self._progress[0] = 0
        self._of_collate_fn.seed(self._plan.collate_key(piece))
        with error_context(lambda: f"collating {self._name_samples(piece.indices)}"):
            return (self._collate or collator.collate)(samples)

    def _read_each(self, piece: Piece, read: Callable[[int], Any]) -> Iterator[Any]:
        for index, key in zip(piece.indices.tolist(), self._plan.sample_keys(piece), strict=True):
            self._progress[0] = index + 1
            try:
                self._generators_at(index).seed(key)
                yield read(index)
            except Exception as error:
                add_context(error, f"reading sample {self._name(index)}")
                raise

    def _read_together(self, piece: Piece) -> Any:
        """Call `__getitems__` once, or once a sample if it draws, so that each has its seeds."""
        read, indices = self.dataset.__getitems__, piece.indices.tolist()
        if not self._batches_draw:
            self._of_dataset.seed(self._plan.sample_keys(piece)[0])
            before = fingerprint(), self._of_dataset.fingerprints()
            with error_context(lambda: f"reading {self._name_samples(piece.indices)}"):
                samples = read(indices)
            drew = before != (fingerprint(), self._of_dataset.fingerprints())
            if not (drew and _is_list(samples, len(indices))):
                return samples
        singles = list(self._read_each(piece, lambda index: read([index])))
        if not self._batches_draw and not all(_is_list(single, 1) for single in singles):
            return samples  # A list of columns, which was as long as the batch by chance.
        self._batches_draw = True
        return [single[0] for single in singles]

    def _generators_at(self, index: int) -> Generators:
        if self._of_member is None or not self._of_dataset.members:
            return self._of_dataset
        if id(member := member_at(self.dataset, index)) not in self._of_member:
            self._of_member[id(member)] = Generators(member, "dataset")
        return self._of_member[id(member)]

    def _select_rows(
        self, columns: Sequence[torch.Tensor], indices: Indices, allocate: Allocate
    ) -> list[torch.Tensor]:
        for chosen in self._subsets:
            is_array = isinstance(chosen, np.ndarray | torch.Tensor)
            picked = chosen[indices].tolist() if is_array else [chosen[n] for n in indices.tolist()]
            indices = np.array(picked, np.int64)
        length = len(columns[0])
        if self._subsets and len(bad := indices[(indices < -length) | (indices >= length)]):
            raise IndexError(f"A Subset asks for sample {bad[0]} of a dataset of {length}.")
        rows = torch.from_numpy(indices % length if self._subsets else indices)
        return [
            torch.index_select(c, 0, rows, out=allocate((len(indices), *c.shape[1:]), c.dtype))
            for c in columns
        ]


def read_in_this_process(reader: Any, batch: int) -> Any:
    """Read a batch with borrowed global generators, and log it if that takes long."""
    progress = [0]
    with (
        borrowed_globals(),
        Wait(lambda: f"the loader to read {reader.describe(batch, progress[0])}").watched(),
    ):
        return reader.read(batch, allocate_private, progress)


def identify(dataset: Any, index: int) -> Any:
    """Return what `Loader.indices` shows for a sample."""
    return dataset._identify(index) if isinstance(dataset, StoredDataset) else index


def _column_types(dataset: Any) -> list[Any]:
    if isinstance(dataset, MixedDataset) and dataset._is_plain:
        dataset = dataset._joined
    return [d._column_types if isinstance(d, StoredDataset) else None for d in innermost(dataset)]


def _is_list(samples: Any, length: int) -> bool:
    return isinstance(samples, list | tuple) and len(samples) == length


def _columns(dataset: Any) -> Sequence[torch.Tensor] | None:
    """Return the tensors of a `TensorDataset`, if selecting rows equals reading and collating."""
    if not (inherits(dataset, TensorDataset, "__getitem__") and collate.stock_stacking()):
        return None
    columns: Sequence[torch.Tensor] = dataset.tensors
    if all(collate.is_plain(column) and len(column) == len(columns[0]) for column in columns):
        with contextlib.suppress(RuntimeError):  # index_select lacks some rare dtypes.
            for column in columns:
                column.index_select(0, torch.from_numpy(np.arange(1)))
            return columns
    return None
