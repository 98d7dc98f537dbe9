"""Turns a rank's share of a global batch into the batch, in a worker or in the training process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from tk_data._order.hashing import Indices
from tk_data._order.plan import Piece, Plan
from tk_data._reading.collate import Allocate, Collator, allocate_private, is_plain, stock_stacking
from tk_data._reading.global_generators import Streams, borrowed_globals


class Reader:
    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any] | None, plan: Plan) -> None:
        self._dataset, self._plan = dataset, plan
        self._collate_fn = None if collate_fn is default_collate else collate_fn
        self._streams = Streams()
        self._subsets: list[Subset[Any]] = []
        while _inherits(dataset, Subset, "__getitem__", "__getitems__"):
            self._subsets.append(dataset)
            dataset = dataset.dataset
        # Every Subset has __getitems__, so what counts is the dataset under it.
        self._batched = callable(getattr(dataset, "__getitems__", None)) and not _inherits(
            dataset, Subset, "__getitems__"
        )
        self._batches_draw = False
        self._columns = None if self._collate_fn or self._batched else _columns(dataset)

    def read_here(self, batch: int) -> Any:
        """Do `read` in the training process, whose generators must not be disturbed."""
        with borrowed_globals() if self._columns is None else contextlib.nullcontext():
            return self.read(batch, allocate_private)

    def read(self, batch: int, allocate: Allocate) -> Any:
        """Return the share of global batch number `batch`. This may reseed the generators."""
        pieces = [self._read_piece(piece, allocate) for piece in self._plan.share(batch)]
        return pieces if self._plan.layout.micro_batch_size else pieces[0]

    def _read_piece(self, piece: Piece, allocate: Allocate) -> Any:
        if self._columns is not None:
            return self._select_rows(self._columns, piece.indices, allocate)
        collator = Collator(len(piece.indices), allocate)
        if self._batched:
            samples = self._read_together(piece)
        else:
            fresh = self._read_each(piece, self._dataset.__getitem__)
            samples = list(fresh if self._collate_fn else map(collator.absorb, fresh))
        self._streams.follow(self._plan.collate_key(piece))
        try:
            return (self._collate_fn or collator.collate)(samples)
        except Exception as error:
            _blame(error, f"collating {name_samples(piece.indices)}")
            raise

    def _read_each(self, piece: Piece, read: Callable[[int], Any]) -> Iterator[Any]:
        streams = self._streams.follow_each(self._plan.sample_keys(piece))
        for index, _ in zip(piece.indices.tolist(), streams, strict=True):
            try:
                yield read(index)
            except Exception as error:
                _blame(error, f"reading sample {index}")
                raise

    def _read_together(self, piece: Piece) -> Any:
        """Call `__getitems__` once, or once a sample if it draws, so that each has its stream."""
        read = self._dataset.__getitems__
        if not self._batches_draw:
            self._streams.follow(int(self._plan.sample_keys(piece)[0]))
            before = self._streams.fingerprint()
            try:
                samples = read(piece.indices.tolist())
            except Exception as error:
                _blame(error, f"reading {name_samples(piece.indices)}")
                raise
            if self._streams.fingerprint() == before or not _is_list(samples, len(piece.indices)):
                return samples
        singles = list(self._read_each(piece, lambda index: read([index])))
        if not self._batches_draw and not all(_is_list(single, 1) for single in singles):
            return samples  # A list of columns, which was as long as the batch by chance.
        self._batches_draw = True
        return [single[0] for single in singles]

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


def name_samples(indices: Indices) -> str:
    return f"samples {indices[:256].tolist()}{' and more' if len(indices) > 256 else ''}"


def _inherits(dataset: Any, base: type, *methods: str) -> bool:
    return isinstance(dataset, base) and all(
        getattr(type(dataset), name) is getattr(base, name) for name in methods
    )


def _is_list(samples: Any, length: int) -> bool:
    return isinstance(samples, list | tuple) and len(samples) == length


def _columns(dataset: Any) -> Sequence[torch.Tensor] | None:
    """Return the tensors of a `TensorDataset`, if selecting rows equals reading and collating."""
    if not (_inherits(dataset, TensorDataset, "__getitem__") and stock_stacking()):
        return None
    columns: Sequence[torch.Tensor] = dataset.tensors
    if all(is_plain(column) and len(column) == len(columns[0]) for column in columns):
        with contextlib.suppress(RuntimeError):  # index_select lacks some rare dtypes.
            for column in columns:
                column.index_select(0, torch.from_numpy(np.arange(1)))
            return columns
    return None


def _blame(error: Exception, doing: str) -> None:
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
