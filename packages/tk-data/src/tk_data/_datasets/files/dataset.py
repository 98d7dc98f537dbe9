"""The public dataset over shards."""

import bisect
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tk_data._base.arguments import place_of, rank_and_world_size
from tk_data._base.messages import Messages
from tk_data._datasets.files.catalog import Catalog
from tk_data._datasets.files.fetcher import Fetcher
from tk_data._datasets.files.shelf import Shelf
from tk_data._order.blocks import Blocks
from tk_data._order.hashing import Indices
from tk_data._reading.stored import FileDataset
from tk_data._reading.wrappers import inherits
from tk_data._storage.cache import open_caches
from tk_data._storage.kept import KeptIndexes
from tk_data._storage.paths import Paths

_MOST_LANES, _LONGEST_WINDOW = 64, 8
# With large blocks the window shrinks, and then the lanes, so that the blocks in use fit the cache.
_WINDOWS_BYTES, _LANES_BYTES = 5 * 2**30, 2**33
# Threads hide a store's latency. Each may hold a block, so large blocks get fewer.
_LOCAL_THREADS, _REMOTE_THREADS, _THREADS_BYTES = 1, 16, 2**28


class Files(FileDataset):
    """A map-style dataset over WebDataset tar, Parquet or JSON Lines files, read as they are.

    A tar sample is `{"__key__": str, extension: bytes, ...}`, and the others are a dict of the
    row. Each file is read once in full, to check and index it, and the index is cached. Ranks
    share that work, but this is no collective. `Loader(shuffle=True)` shuffles by blocks, so that
    each rank reads only its part of the files, and resumes exactly as with any dataset.

    Args:
        paths: A file, a folder, a glob or a brace range such as `train-{000..127}.tar`, in sorted
            order, or a list of these, in its own order. Each is local, `s3://` or another URL that
            fsspec opens. Tar and JSON Lines may be compressed with gzip or Zstandard.
        transform: Is called on each sample. Under a `Loader`, its random draws are seeded.
        columns: The columns, JSON keys or tar extensions to keep. Parquet reads no others.
        cache: The folder for indexes and blocks; `~/.cache/tk/data` by default. It holds at most
            32 GB, or as many as the variable `TK_DATA_CACHE_GB` says, and may be deleted.
        indexes: An `s3://` prefix where the indexes are kept too, so that a job that has lost its
            machine does not read all files again before its first step.

    Raises:
        FileNotFoundError: If one of `paths` matches nothing.
        ValueError: If a file is truncated or corrupt, or past a limit. It names the place.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "a.jsonl").write_text('{"x": 1}\\n{"x": 2}\\n')
        ...     rows = Files(f"{folder}/*.jsonl", cache=f"{folder}/cache")
        ...     len(rows), rows[1]
        (2, {'x': 2})
    """

    def __init__(
        self,
        paths: Paths,
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        columns: Iterable[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        indexes: str | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a sample, not {transform!r}.")
        self.transform = transform
        catalog = Catalog(paths, _column_names(columns), open_caches(cache), KeptIndexes(indexes))
        messages = Messages(rank_and_world_size(None, None)[0])
        for warning in catalog.warnings:
            messages.log(warning)
        self._urls, self._checksums = tuple(file.url for file in catalog.files), catalog.checksums

        # The size of the block that a typical byte lies in.
        sizes = catalog.sizes.tolist()
        size = sum(size * size for size in sizes) // max(sum(sizes), 1) + 1
        lanes = min(_MOST_LANES, 2 ** max(0, (_LANES_BYTES // size).bit_length() - 1))
        window = min(_LONGEST_WINDOW, max(1, _WINDOWS_BYTES // (lanes * size)))
        self._blocks = Blocks(catalog.counts, catalog.sizes).as_released()
        working_set = lanes * window * int(catalog.counts.sum()) // max(len(sizes), 1)
        self._horizon = working_set // 4 + 1
        threads = _LOCAL_THREADS
        if any(file.is_remote for file in catalog.files):
            threads = min(_REMOTE_THREADS, max(2, _THREADS_BYTES // size))
        self._rows = _Rows(catalog, working_set, threads)

    def __len__(self) -> int:
        return self._rows.length

    def __getitem__(self, index: int) -> Any:
        sample = self._rows.get(index)
        return sample if self.transform is None else self.transform(sample)

    def _read_unseeded(self, indices: Indices) -> list[Any] | None:
        is_plain = self.transform is None and inherits(self, Files, "__getitem__", "__len__")
        return self._rows.get_many(indices) if is_plain else None

    def _read_ahead(self, indices: Indices, soon: bool) -> None:
        self._rows.read_ahead(indices, soon)

    def _stop_reading_ahead(self) -> None:
        self._rows.fetcher().stop()


class _Rows:
    """All that belongs to one process, so that a copy of a `Files` starts afresh."""

    def __init__(self, catalog: Catalog, working_set: int, threads: int) -> None:
        self._arguments = catalog, working_set, threads
        self._edges = np.concatenate([[0], np.cumsum(catalog.counts)])
        self._edges_view: Any = self._edges.data  # Indexing it gives Python's integers.
        self.length = int(self._edges[-1])
        self._shelf = Shelf(catalog, working_set)
        self._fetcher, self._pid = Fetcher(self._shelf, threads), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rows, self._arguments

    def get(self, index: int) -> dict[str, Any]:
        place = place_of(index, self.length)
        number = bisect.bisect_right(self._edges_view, place) - 1
        return self._shelf.samples([number], [place - self._edges_view[number]], self._wait)[0]

    def get_many(self, indices: Indices) -> list[dict[str, Any]]:
        numbers = np.searchsorted(self._edges, indices, "right") - 1
        rows = indices - self._edges[numbers]
        return self._shelf.samples(numbers.tolist(), rows.tolist(), self._wait)

    def read_ahead(self, indices: Indices, soon: bool) -> None:
        numbers = np.searchsorted(self._edges, indices, "right") - 1
        self.fetcher().request(dict.fromkeys(numbers.tolist()), soon)

    def fetcher(self) -> Fetcher:
        if self._pid != os.getpid():  # Threads do not survive a fork.
            self._fetcher, self._pid = Fetcher(self._shelf, self._arguments[2]), os.getpid()
        return self._fetcher

    def _wait(self, number: int) -> None:
        self.fetcher().wait(number)


def _column_names(columns: Iterable[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, such as ['text'], not {columns!r}.")
    return list(dict.fromkeys(names))
