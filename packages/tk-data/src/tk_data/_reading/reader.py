"""Turns a rank's share of a global batch into the batch, in a worker or in the training process."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from tk_data._base.search import Scanned
from tk_data._common.waiting import Wait
from tk_data._order.hashing import Indices
from tk_data._order.plan import Piece, Plan
from tk_data._reading.collate import (
    Allocate,
    Collator,
    allocate_private,
    collate_rows,
    is_plain,
    merge_types,
    stock_stacking,
)
from tk_data._reading.global_generators import GlobalSeeder, borrowed_globals
from tk_data._reading.own_generators import OwnGenerators
from tk_data._reading.stored import Lookahead, MixedDataset, StoredDataset
from tk_data._reading.wrappers import inherits, innermost, is_plain_concatenation, is_plain_subset

# A reader's progress is the index that it is reading plus 1, or one of these.
_BETWEEN_SAMPLES, _COLLATING = 0, -1
# A batch is read again if that made a new generator, which was therefore not seeded.
_MOST_READINGS = 4


class Reader:
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any] | None,
        plan: Plan,
        workers: int,
        scanned: Scanned | None = None,
    ) -> None:
        self.dataset, self._plan, self._workers = dataset, plan, workers
        self.collate_fn = collate_fn
        self._collate = None if collate_fn is default_collate else collate_fn
        if collate_fn is None and None not in (types := _column_types(dataset)):
            self._collate = functools.partial(collate_rows, types=merge_types(types))
        fetches = isinstance(dataset, StoredDataset) and (dataset._horizon or dataset._prefetches)
        self._lookahead = Lookahead(dataset, plan, max(1, workers)) if fetches else None
        self._subsets: list[Subset[Any]] = []
        while is_plain_subset(dataset):
            self._subsets.append(dataset)
            dataset = dataset.dataset
        # Every Subset has __getitems__, so what counts is the dataset under it.
        self._batched = callable(getattr(dataset, "__getitems__", None)) and not inherits(
            dataset, Subset, "__getitems__"
        )
        self._batches_draw = False
        self._columns = None if self._collate or self._batched else _columns(dataset)
        self._globals = GlobalSeeder()
        self.own = OwnGenerators(self.dataset, is_plain_concatenation(dataset), collate_fn, scanned)
        self._progress: Any = [_BETWEEN_SAMPLES]

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.dataset, self.collate_fn, self._plan, self._workers)

    @contextlib.contextmanager
    def read_here(self, batches: Iterable[int]) -> Iterator[Iterator[Any]]:
        """Give an iterator that reads in the training process, and leaves its generators alone."""
        if self._columns is not None:  # No code of the user's runs.
            yield (self.read(batch, allocate_private, self._progress) for batch in batches)
            return

        def read(batch: int) -> Any:
            with borrowed_globals(), self.own.borrowed():
                return read_watched(self, batch)

        try:
            # Not `map`, which would take a dataset's StopIteration for the epoch's end.
            yield (read(batch) for batch in batches)
        finally:
            if self._lookahead:
                self._lookahead.stop()

    def read(self, batch: int, allocate: Allocate, progress: Any) -> Any:
        """Return the share of global batch number `batch`. This may reseed the generators.

        It keeps a number in `progress[0]`, from which `describe` tells where it is.
        """
        self._progress = progress
        if self._lookahead:
            self._lookahead.reading(batch)
        for _ in range(_MOST_READINGS):
            pieces = [self._read_piece(piece, allocate) for piece in self._plan.share(batch)]
            if self._columns is not None or not self.own.refresh():
                break
        progress[0] = _BETWEEN_SAMPLES
        return pieces if self._plan.layout.micro_batch_size else pieces[0]

    def describe(self, batch: int, progress: int) -> str:
        """Name the samples of a batch, and the one at which reading stands."""
        indices = np.concatenate([piece.indices for piece in self._plan.share(batch)])
        samples = f"{self._name_samples(indices)} of epoch {self._plan.epoch}"
        if progress == _COLLATING:
            return f"{samples} (it is collating them)"
        if progress - 1 in indices:
            return f"{samples} (it is at sample {self._name(progress - 1)})"
        return samples

    def _name(self, index: int) -> str:
        found = self.dataset._identify(index) if isinstance(self.dataset, StoredDataset) else index
        return "{}[{}]".format(*found) if isinstance(found, tuple) else str(found)

    def _name_samples(self, indices: Indices) -> str:
        names = ", ".join(map(self._name, indices[:256].tolist()))
        return f"samples [{names}]{' and more' if len(indices) > 256 else ''}"

    def _read_piece(self, piece: Piece, allocate: Allocate) -> Any:
        if self._columns is not None:
            return self._select_rows(self._columns, piece.indices, allocate)
        collator = Collator(len(piece.indices), allocate)
        self._progress[0], samples = _BETWEEN_SAMPLES, None
        if self._batched:
            samples = self._read_together(piece)
        elif isinstance(self.dataset, StoredDataset):
            samples = self.dataset._read_unseeded(piece.indices)
        if samples is None:
            fresh = self._read_each(piece, self.dataset.__getitem__)
            samples = list(fresh if self._collate else map(collator.absorb, fresh))
        self._progress[0] = _COLLATING
        self._globals.seed(key := self._plan.collate_key(piece))
        self.own.seed_collate_fn(key)
        try:
            return (self._collate or collator.collate)(samples)
        except Exception as error:
            add_context(error, f"collating {self._name_samples(piece.indices)}")
            raise

    def _read_each(self, piece: Piece, read: Callable[[int], Any]) -> Iterator[Any]:
        keys = self._globals.seed_each(self._plan.sample_keys(piece))
        progress, has_generators = self._progress, bool(self.own.of_dataset.members)
        for index, key in zip(piece.indices.tolist(), keys, strict=True):
            progress[0] = index + 1
            try:
                if has_generators:
                    self.own.seed_sample(index, key)
                yield read(index)
            except Exception as error:
                add_context(error, f"reading sample {self._name(index)}")
                raise

    def _read_together(self, piece: Piece) -> Any:
        """Call `__getitems__` once, or once a sample if it draws, so that each has its seeds."""
        read = self.dataset.__getitems__
        if not self._batches_draw:
            self._globals.seed(key := int(self._plan.sample_keys(piece)[0]))
            self.own.seed_sample(int(piece.indices[0]), key)
            before = self._fingerprint()
            try:
                samples = read(piece.indices.tolist())
            except Exception as error:
                add_context(error, f"reading {self._name_samples(piece.indices)}")
                raise
            if self._fingerprint() == before or not _is_list(samples, len(piece.indices)):
                return samples
        singles = list(self._read_each(piece, lambda index: read([index])))
        if not self._batches_draw and not all(_is_list(single, 1) for single in singles):
            return samples  # A list of columns, which was as long as the batch by chance.
        self._batches_draw = True
        return [single[0] for single in singles]

    def _fingerprint(self) -> object:
        return self._globals.fingerprint(), self.own.of_dataset.fingerprint()

    def _select_rows(
        self, columns: Sequence[torch.Tensor], indices: Indices, allocate: Allocate
    ) -> list[torch.Tensor]:
        for subset in self._subsets:
            chosen = subset.indices
            if isinstance(chosen, np.ndarray | torch.Tensor):
                indices = np.array(chosen[indices].tolist())
            else:
                indices = np.array([int(chosen[index]) for index in indices.tolist()])
        if self._subsets:
            length = len(columns[0])
            if len(bad := indices[(indices < -length) | (indices >= length)]):
                raise IndexError(f"A Subset asks for sample {bad[0]} of a dataset of {length}.")
            indices = indices % length
        rows = torch.from_numpy(indices)
        return [
            torch.index_select(c, 0, rows, out=allocate((len(indices), *c.shape[1:]), c.dtype))
            for c in columns
        ]


def read_watched(reader: Any, batch: int) -> Any:
    """Read a batch in the training process, and log it if that takes long."""
    progress = [_BETWEEN_SAMPLES]
    with Wait(lambda: f"the loader to read {reader.describe(batch, progress[0])}").watched():
        return reader.read(batch, allocate_private, progress)


def _column_types(dataset: Any) -> list[Any]:
    if isinstance(dataset, MixedDataset) and dataset._is_plain:
        dataset = dataset._joined
    return [d._column_types if isinstance(d, StoredDataset) else None for d in innermost(dataset)]


def _is_list(samples: Any, length: int) -> bool:
    return isinstance(samples, list | tuple) and len(samples) == length


def _columns(dataset: Any) -> Sequence[torch.Tensor] | None:
    """Return the tensors of a `TensorDataset`, if selecting rows equals reading and collating."""
    if not (inherits(dataset, TensorDataset, "__getitem__") and stock_stacking()):
        return None
    columns: Sequence[torch.Tensor] = dataset.tensors
    if all(is_plain(column) and len(column) == len(columns[0]) for column in columns):
        with contextlib.suppress(RuntimeError):  # index_select lacks some rare dtypes.
            for column in columns:
                column.index_select(0, torch.from_numpy(np.arange(1)))
            return columns
    return None


def add_context(error: Exception, doing: str) -> None:
    """Say in the error's message what was being done, and keep its type and traceback."""
    note, args = f"while {doing}", error.args
    if isinstance(error, OSError) and error.strerror:
        error.strerror += f" ({note})"
        error.args = (error.errno, error.strerror)
    else:
        error.args = (f"{error} ({note})",)
    with contextlib.suppress(Exception):
        if note in str(error):
            return
    error.args = args  # This type builds its message in its own way.
    error.add_note(f"Raised {note}.")
