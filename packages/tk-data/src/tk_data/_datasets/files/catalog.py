"""The files of a dataset, their formats, and the blocks that indexing has found in them."""

import bisect
import functools
import json
import marshal
import zlib
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from tk_data._datasets.choosing import notice, report_copies, report_empty
from tk_data._datasets.files import layouts
from tk_data._datasets.files.arrow import Arrow
from tk_data._datasets.files.format import Block, Format, Index
from tk_data._datasets.files.lines import Lines
from tk_data._datasets.files.parquet import Parquet
from tk_data._datasets.files.tables import Type, partitions
from tk_data._datasets.files.tar import Tar
from tk_data._order.blocks import Blocks
from tk_data._reading.collate import merge_types
from tk_data._storage.cache import Cache, Writer, entry_name
from tk_data._storage.kept import KeptIndexes
from tk_data._storage.paths import Paths, expand
from tk_data._storage.sharing import Tick, index_once
from tk_data._storage.store import DataError, File

Decode = Callable[[Any], dict[str, Any]]

# Part of every entry's name. Raise it when indexes or records change their form.
_CACHE_VERSION = 4
_FORMATS: dict[str, Any] = {"tar": Tar, "JSON Lines": Lines, "Parquet": Parquet, "Arrow": Arrow}


class Place(NamedTuple):
    file: File
    format: Format
    block: Block
    name: str  # In the cache.
    decode: Decode


class Catalog:
    """Indexes the files. Blocks are numbered through all of them."""

    def __init__(
        self, paths: Paths, columns: list[str] | None, caches: tuple[Cache, ...], kept: KeptIndexes
    ) -> None:
        self._columns, (self._indexes, self.cache), self._kept = columns, caches, kept
        self._formats = {kind: make(columns, self.cache) for kind, make in _FORMATS.items()}
        folder_types: dict[str, Type] = {}
        self.files, given = expand(paths, functools.partial(layouts.choose, folder_types))
        names = [self._index_name(file) for file in self.files]
        texts = index_once(self.files, names, self._indexes, self._fetch_or_index)
        self._kinds, blocks, notices, types = zip(*map(json.loads, texts), strict=True)

        tables = [np.array(rows, "<i8").reshape(-1, len(Block._fields)) for rows in blocks]
        self._table, self._first_blocks = np.concatenate(tables), [0, *accumulate(map(len, tables))]
        self.blocks = Blocks(self._table[:, 0].copy(), self._table[:, 2].copy())
        chosen = zlib.crc32(json.dumps(columns and sorted(columns)).encode())
        self.checksums = "".join(f"{zlib.crc32(t[:, :2].tobytes(), chosen):08x}" for t in tables)

        # Only tables have partitions.
        urls = ["" if k == "tar" else f.url for f, k in zip(self.files, self._kinds, strict=True)]
        found = partitions(urls, frozenset() if columns else given, folder_types)
        self._partitions = {name: found[name] for name in columns or found if name in found}
        seen = {name for table in (*types, self._partitions) for name in table}
        if len(self._table) + len(seen) and (unseen := sorted(set(columns or ()) - seen)):
            raise ValueError(f"No sample has {unseen} of columns=. They have {sorted(seen)[:20]}.")
        stated = merge_types({n: t for n, t in table.items() if t != "null"} for table in types)
        self.types = {name: folder_types[name][1] for name in self._partitions} | stated

        for message in {k: text for some in notices[::-1] for k, text in some.items()}.values():
            notice(message)
        report_empty(self.files)
        filled = [(f.url, table) for f, table in zip(self.files, tables, strict=True) if len(table)]
        # An unpacked file has other blocks than its archive, so only the names tell. Equal files in
        # different partitions hold different rows.
        if not report_copies((url, layouts.without_compression(url)) for url, _ in filled):
            report_copies(
                (u, (t[:, :3].tobytes(), str(partitions([u], frozenset(), {})))) for u, t in filled
            )

    def locate(self, number: int) -> Place:
        owner = bisect.bisect_right(self._first_blocks, number) - 1
        file, form = self.files[owner], self._formats[self._kinds[owner]]
        name = self._name(file, number - self._first_blocks[owner])
        decode: Decode = form.decode
        if values := {key: column[owner] for key, column in self._partitions.items()}:
            decode = functools.partial(_decode_with_partition, decode, values)
        return Place(file, form, Block(*self._table[number].tolist()), name, decode)

    def forget_index(self, file: File) -> None:
        self._indexes.remove(self._index_name(file))
        self._kept.remove(self._name(file, "index"))

    def _index_name(self, file: File) -> str:
        # An index that was cached before `indexes=` was given would never reach the bucket.
        return self._name(file, f"index{self._kept.prefix or ''}")

    def _name(self, file: File, part: int | str) -> str:
        return entry_name(_CACHE_VERSION, marshal.version, *file, self._columns, part)

    def _fetch_or_index(self, file: File, tick: Tick) -> bytes:
        if not file.version:  # Nothing would show that a kept index is out of date.
            return self._index(file, tick)
        if (text := self._kept.get(name := self._name(file, "index"))) is None:
            self._kept.put(name, text := self._index(file, tick))
        return text

    def _index(self, file: File, tick: Tick) -> bytes:
        def keep(number: int) -> Writer:
            return Writer(self.cache, self._name(file, number), optional=True)

        index, kind = Index(), layouts.format_by_name(file.url)
        if file.size:
            if not (kind := kind or layouts.format_by_contents(file)):
                raise ValueError(f"{file.url} shows no known format: {layouts.KNOWN}.")
            try:
                index = self._formats[kind].index(file, keep, tick)
            except DataError:
                if not file.is_remote:
                    raise
                # The bytes may have been damaged on their way.
                index = self._formats[kind].index(file, keep, tick)
        is_json = layouts.without_compression(file.url).lower().endswith(".json")
        if is_json and sum(block.samples for block in index.blocks) == 1:
            index.notices["one object"] = (
                f"{file.url} holds one JSON object, and so one sample. If that stands for many, "
                'write them as a list, as pandas does with to_json(orient="records").'
            )
        return json.dumps([kind, index.blocks, index.notices, index.types]).encode()


def _decode_with_partition(decode: Decode, values: dict[str, Any], record: Any) -> dict[str, Any]:
    row = decode(record)
    return row | {name: value for name, value in values.items() if row.get(name) is None}
