"""The files of a dataset, their formats, and the blocks that indexing has found in them."""

import contextlib
import functools
import json
import marshal
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tk_data._datasets.choosing import notice, report_copies, report_empty
from tk_data._datasets.files import layouts
from tk_data._datasets.files.arrow import Arrow
from tk_data._datasets.files.format import Block, Format, Index
from tk_data._datasets.files.limits import LimitError
from tk_data._datasets.files.lines import Lines
from tk_data._datasets.files.parquet import Parquet
from tk_data._datasets.files.records import Packer
from tk_data._datasets.files.tables import partitions
from tk_data._datasets.files.tar import Tar
from tk_data._reading.collate import merge_types
from tk_data._storage.cache import BusyError, Caches, Writer, entry_name
from tk_data._storage.kept import KeptIndexes
from tk_data._storage.paths import Paths, expand
from tk_data._storage.sharing import Tick, index_once
from tk_data._storage.store import DataError, File

Decode = Callable[[Any], dict[str, Any]]

# Part of every entry's name. Raise it when indexes or records change their form.
_CACHE_VERSION = 3


class Place(NamedTuple):
    file: File
    format: Format
    block: Block
    name: str  # In the cache.
    decode: Decode


class Catalog:
    """Indexes the files. Blocks are numbered through all of them."""

    def __init__(
        self, paths: Paths, columns: list[str] | None, caches: Caches, kept: KeptIndexes
    ) -> None:
        self._columns, self.caches, self._kept = columns, caches, kept
        self.files, given = expand(paths, layouts.choose)
        names = [self._index_name(file) for file in self.files]
        texts = index_once(self.files, names, caches.indexes, self._fetch_or_index)
        self._kinds, blocks, notices, types = zip(*map(json.loads, texts), strict=True)

        tables = [np.array(rows, "<i8").reshape(-1, len(Block._fields)) for rows in blocks]
        self._table, self._first_blocks = np.concatenate(tables), np.cumsum([0, *map(len, tables)])
        self.counts, self.sizes = self._table[:, 0].copy(), self._table[:, 2].copy()
        chosen = zlib.crc32(json.dumps(columns and sorted(columns)).encode())
        self.checksums = "".join(f"{zlib.crc32(t[:, :2].tobytes(), chosen):08x}" for t in tables)

        urls = [f.url * (kind != "tar") for f, kind in zip(self.files, self._kinds, strict=True)]
        self._partitions = {
            name: values
            for name, values in partitions(urls, frozenset() if columns else given).items()
            if columns is None or name in columns
        }
        seen = {name for table in (*types, self._partitions) for name in table}
        if len(self._table) + len(seen) and (unseen := sorted(set(columns or ()) - seen)):
            raise ValueError(
                f"No sample has {unseen}, which columns= asks for. They have {sorted(seen)[:20]}."
                + " In a tar, a name is split at its first dot." * ("tar" in self._kinds)
            )
        stated = merge_types({n: t for n, t in table.items() if t != "null"} for table in types)
        self.types = dict.fromkeys(self._partitions, "int32") | stated

        for message in {k: text for some in notices[::-1] for k, text in some.items()}.values():
            notice(message)
        report_empty(self.files)
        filled = [(f.url, table) for f, table in zip(self.files, tables, strict=True) if len(table)]
        # An unpacked file has other blocks than its archive, so only the names tell.
        if not report_copies((url, layouts.without_compression(url)) for url, _ in filled):
            report_copies((url, (t[:, :3].tobytes(), _folders(url))) for url, t in filled)

    def locate(self, number: int) -> Place:
        owner = int(self._first_blocks.searchsorted(number, "right")) - 1
        file, form = self.files[owner], self._format(self._kinds[owner])
        name = self._name(file, number - int(self._first_blocks[owner]))
        decode: Decode = form.decode
        if values := {key: column[owner] for key, column in self._partitions.items()}:
            decode = functools.partial(_decode_with_partition, decode, values)
        return Place(file, form, Block(*self._table[number].tolist()), name, decode)

    def forget_index(self, file: File) -> None:
        self.caches.indexes.remove(self._index_name(file))
        self._kept.remove(self._name(file, "index"))

    def _format(self, kind: str) -> Format:
        if kind == "Parquet":
            return Parquet(self._columns, self.caches.blocks)
        return (Tar if kind == "tar" else Arrow if kind == "Arrow" else Lines)(self._columns)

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
        @contextlib.contextmanager
        def keep(number: int, is_plain: bool) -> Iterator[Packer]:
            with contextlib.ExitStack() as stack:
                writer = None
                with contextlib.suppress(BusyError):
                    entry = Writer(self.caches.blocks, self._name(file, number), optional=True)
                    writer = stack.enter_context(entry)
                yield Packer(writer, in_place=is_plain and not file.is_remote)

        index, kind = Index(), layouts.format_by_name(file.url)
        if file.size:
            if not (kind := kind or layouts.format_by_contents(file)):
                raise ValueError(f"{file.url} shows no known format: {layouts.KNOWN}.")
            try:
                index = self._format(kind).index(file, keep, tick)
            except DataError as error:
                if not file.is_remote or isinstance(error, LimitError):
                    raise
                # The bytes may have been damaged on their way.
                index = self._format(kind).index(file, keep, tick)
        is_json = layouts.without_compression(file.url).lower().endswith(".json")
        if is_json and sum(block.samples for block in index.blocks) == 1:
            index.notices["one object"] = (
                f"{file.url} is one JSON object, and so one sample. If it holds many, write them "
                'as a list, as pandas does with to_json(orient="records").'
            )
        return json.dumps([kind, index.blocks, index.notices, index.types]).encode()


def _decode_with_partition(decode: Decode, values: dict[str, Any], record: Any) -> dict[str, Any]:
    row = decode(record)
    return row | {name: value for name, value in values.items() if row.get(name) is None}


def _folders(url: str) -> tuple[str, ...]:
    """Equal files in different partitions hold different rows."""
    return tuple(name for name in url.split("/")[:-1] if "=" in name)
