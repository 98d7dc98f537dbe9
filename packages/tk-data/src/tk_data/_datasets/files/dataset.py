"""The public dataset over shards."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tk_data._common.s3_credentials import Handover
from tk_data._datasets.files.catalog import Catalog
from tk_data._datasets.files.rows import Rows
from tk_data._order.blocks import BUDGET
from tk_data._order.hashing import Indices
from tk_data._reading.stored import FileDataset
from tk_data._reading.wrappers import inherits
from tk_data._storage.cache import open_caches
from tk_data._storage.kept import KeptIndexes
from tk_data._storage.paths import Paths


class Files(FileDataset):
    """A map-style dataset over WebDataset tar, Parquet, Arrow or JSON files, read as they are.

    A tar sample is `{"__key__": str, extension: bytes, ...}`, and the others are a dict of the
    row. Each file is read once in full, to check and index it, and the index is cached. Ranks
    share that work, but this is no collective. `Loader(shuffle=True)` permutes up to 8 GiB in
    full, and shuffles more by blocks, so that each rank reads only its part of the files.

    Args:
        paths: A file, a folder, a glob or a brace range such as `train-{000..127}.tar`, in sorted
            order, or a list of these, in its own order. Each is local, `s3://` or another URL that
            fsspec opens. Tar and JSON Lines may be compressed with gzip or Zstandard.
        transform: Is called on each sample. Under a `Loader`, its random draws are seeded.
            Without one, a batch has each column as a tensor of the file's type, or else as a list.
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
        self._credentials = Handover()  # For spawned workers.
        catalog = Catalog(paths, _column_names(columns), open_caches(cache), KeptIndexes(indexes))
        self._urls, self._checksums = tuple(file.url for file in catalog.files), catalog.checksums
        self._blocks = catalog.blocks.within(BUDGET)
        self._rows = Rows(catalog)
        in_use = BUDGET * self._rows.length // max(int(catalog.blocks.charges().sum()), BUDGET)
        self._horizon = in_use // 4 + 1

    def __len__(self) -> int:
        return self._rows.length

    def __getitem__(self, index: int) -> Any:
        sample = self._rows.get(index)
        return sample if self.transform is None else self.transform(sample)

    @property
    def _column_types(self) -> Mapping[str, str] | None:  # type: ignore[override]
        is_plain = self.transform is None and inherits(self, Files, "__getitem__", "__len__")
        return self._rows.types if is_plain and not hasattr(self, "__getitems__") else None

    def _read_many(self, indices: Indices) -> list[Any]:
        return self._rows.get_many(indices)

    def _read_ahead(self, indices: Indices) -> None:
        self._rows.read_ahead(indices)

    def _stop_reading_ahead(self) -> None:
        self._rows.fetches.stop()


def _column_names(columns: Iterable[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of names, such as ['text'], not {columns!r}.")
    return list(dict.fromkeys(names))
