"""The files of a dataset, their formats, and the blocks that indexing has found in them."""

import contextlib
import json
import marshal
import re
import zlib
from collections.abc import Iterator

import numpy as np

from tk_data._datasets.choosing import describe_copies, describe_empty, refuse_splits
from tk_data._datasets.files.format import Block, Format, Index
from tk_data._datasets.files.limits import LimitError
from tk_data._datasets.files.lines import Lines
from tk_data._datasets.files.parquet import Parquet
from tk_data._datasets.files.records import Packer
from tk_data._datasets.files.tar import Tar
from tk_data._order.hashing import Indices
from tk_data._storage.cache import BusyError, Caches, Writer, entry_name
from tk_data._storage.kept import KeptIndexes
from tk_data._storage.paths import Paths, expand
from tk_data._storage.sharing import Tick, index_once
from tk_data._storage.store import DataError, File

# Part of every entry's name. Raise it when indexes or records change their form.
_CACHE_VERSION = 2
# Also with a compression that is not read, so that such a file is refused and not passed over.
_SUFFIX = re.compile(
    r"\.(tar|tgz|tzst|jsonl?|ndjson|parquet|pq)"
    r"(\.(?:gz|gzip|zstd?|snappy|bz2|xz|lz4|zip))?(?:-\d+-of-\d+)?$",
    re.I,
)
_FORMATS = {"tar": "tar", "tgz": "tar", "tzst": "tar", "parquet": "Parquet", "pq": "Parquet"}
_KNOWN = "Files reads .parquet, .tar and .jsonl, and the last two with .gz or .zst"


class Catalog:
    """Indexes the files. Blocks are numbered through all of them."""

    def __init__(
        self, paths: Paths, columns: list[str] | None, caches: Caches, kept: KeptIndexes
    ) -> None:
        self._kept = kept
        self.files, self._columns, self.caches = expand(paths, _choose), columns, caches
        formats: dict[str, Format] = {"tar": Tar(columns), "JSON Lines": Lines(columns)}
        formats["Parquet"] = Parquet(columns, caches.blocks)
        for file in self.files:
            if not _kind(file):
                raise ValueError(f"The name {file.url} shows no known format: {_KNOWN}.")
        self._formats = {file: formats[_kind(file)] for file in self.files}

        found: dict[str, str] = {}
        unseen, tables = set(columns or ()), []
        names = [self._index_name(file) for file in self.files]
        for text in index_once(self.files, names, caches.indexes, self._fetch_or_index):
            blocks, warnings, seen = json.loads(text)
            tables.append(np.array(blocks, "<i8").reshape(-1, len(Block._fields)))
            found = warnings | found
            unseen.difference_update(seen)
        self._table = np.concatenate(tables)
        if unseen and len(self._table):
            raise ValueError(f"No sample has {sorted(unseen)}, which columns= asks for.")
        self.counts, self.sizes = self._table[:, 0].copy(), self._table[:, 2]
        self.checksums = "".join(f"{self._checksum(table):08x}" for table in tables)
        self._first_blocks = np.cumsum([0, *map(len, tables)])
        filled = [(f.url, table) for f, table in zip(self.files, tables, strict=True) if len(table)]
        copies = describe_copies((url, table[:, :3].tobytes()) for url, table in filled)
        # An unpacked file has other blocks than its archive, so only the names tell.
        copies += describe_copies((url, _without_compression(url)) for url, _ in filled)
        self.warnings = [*found.values(), *copies[:1]]

    def locate(self, number: int) -> tuple[File, Format, Block, str]:
        """Return a block with its file, its format and its name in the cache."""
        owner = int(np.searchsorted(self._first_blocks, number, "right")) - 1
        file = self.files[owner]
        name = self._name(file, number - int(self._first_blocks[owner]))
        return file, self._formats[file], Block(*self._table[number].tolist()), name

    def forget_index(self, file: File) -> None:
        self.caches.indexes.remove(self._index_name(file))
        self._kept.remove(self._name(file, "index"))

    def _index_name(self, file: File) -> str:
        # An index that was cached before `indexes=` was given would never reach the bucket.
        return self._name(file, f"index{self._kept.prefix or ''}")

    def _name(self, file: File, part: int | str) -> str:
        return entry_name(_CACHE_VERSION, marshal.version, *file, self._columns, part)

    def _checksum(self, table: Indices) -> int:
        columns = json.dumps(self._columns and sorted(self._columns)).encode()
        return zlib.crc32(table[:, :2].tobytes(), zlib.crc32(columns))

    def _fetch_or_index(self, file: File, tick: Tick) -> bytes:
        if not file.version:  # Nothing would show that a kept index is out of date.
            return self._index(file, tick)
        if (text := self._kept.get(name := self._name(file, "index"))) is None:
            self._kept.put(name, text := self._index(file, tick))
        return text

    def _index(self, file: File, tick: Tick) -> bytes:
        @contextlib.contextmanager
        def keep(number: int, is_plain: bool) -> Iterator[Packer]:
            with contextlib.ExitStack() as stack:
                writer = None
                with contextlib.suppress(BusyError):
                    entry = Writer(self.caches.blocks, self._name(file, number), optional=True)
                    writer = stack.enter_context(entry)
                yield Packer(writer, in_place=is_plain and not file.is_remote)

        index = Index(warnings={"empty": describe_empty(file)})
        if file.size:
            try:
                index = self._formats[file].index(file, keep, tick)
            except DataError as error:
                if not file.is_remote or isinstance(error, LimitError):
                    raise
                # The bytes may have been damaged on their way.
                index = self._formats[file].index(file, keep, tick)
        is_json = _without_compression(file.url).lower().endswith(".json")
        if is_json and sum(block.samples for block in index.blocks) == 1:
            index.warnings["one object"] = (
                f"{file.url} is one JSON object, and so one sample. If it holds many, write a line "
                'for each, as pandas does with to_json(orient="records", lines=True).'
            )
        return json.dumps([index.blocks, index.warnings, sorted(index.columns)]).encode()


def _kind(file: File) -> str:
    name = file.url.partition("?")[0] if file.url.startswith("http") else file.url
    if not (match := _SUFFIX.search(name)):
        return ""
    return _FORMATS.get(match[1].lower(), "JSON Lines")


def _without_compression(url: str) -> str:
    return _SUFFIX.sub(lambda match: match[0].replace(match[2] or "", ""), url)


def _choose(folder: str, files: list[File]) -> list[File]:
    """Pick the data among the files under a folder."""
    known = [file for file in files if _kind(file)]
    # Beside other data, a plain .json file is metadata, such as dataset_info.json.
    known = [file for file in known if not file.url.lower().endswith(".json")] or known
    if not known:
        raise FileNotFoundError(f"None of the {len(files)} files in {folder} is data: {_KNOWN}.")
    if len(examples := {_kind(file): file.url for file in known}) > 1:
        raise ValueError(
            f"{folder} holds files of several formats, such as {' and '.join(examples.values())}. "
            "Choose with a glob."
        )
    refuse_splits(folder, known)
    return known
