"""Tables that span files: which of the files are current, and the columns in folders' names."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import numpy as np

from tk_data._storage.paths import Listing
from tk_data._storage.reading import read, store_of
from tk_data._storage.retries import retry
from tk_data._storage.store import File

_MOST_COMMITS = 1000
_NULL, _INTEGER = "__HIVE_DEFAULT_PARTITION__", re.compile(r"-?[0-9]+")

# How to parse a partition's value, and NumPy's name for it if it is a number.
Type = tuple[Callable[[str], Any], str]
_DELTA_TYPES: dict[str, Type] = {
    "string": (str, ""),
    "boolean": (lambda text: text == "true", "bool"),
    "byte": (int, "int8"),
    "short": (int, "int16"),
    "integer": (int, "int32"),
    "long": (int, "int64"),
    "float": (lambda text: float(np.float32(text)), "float32"),
    "double": (float, "float64"),
    "decimal": (Decimal, ""),
    "date": (date.fromisoformat, ""),
    "timestamp": (lambda text: datetime.fromisoformat(text).replace(tzinfo=UTC), ""),
    "timestamp_ntz": (datetime.fromisoformat, ""),
}


def current_files(listing: Listing, files: list[File], types: dict[str, Type]) -> list[File]:
    """Leave out the files that a table no longer lists, and note the `types` of its partitions."""
    if any(file.url.endswith(".arrow") for file in files):
        for state in (file for file in listing.files if file.url.endswith("/state.json")):
            files = _saved_dataset(state, files)
    urls = [file.url for file in files if file.url.endswith(".parquet")]
    if not urls or urls[0].startswith("http"):
        return files
    root = re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", os.path.commonprefix(urls))  # noqa: RUF071
    marks = [f for f in listing.files if re.search(r"/metadata/[^/]*\.metadata\.json$", f.url)]
    tables = {f.url.partition("/_delta_log/")[0] for f in listing.files if "/_delta_log/" in f.url}
    if marks := marks or _under(f"{root}/.hoodie"):
        raise _unreadable(listing.name, f"an Iceberg or Hudi table, by {marks[0].url}")
    for table in tables or [root]:
        if log := _under(f"{table}/_delta_log"):
            current = _delta(table, log, types)
            files = [f for f in files if f.url in current or not f.url.startswith(f"{table}/")]
    return files


def _under(folder: str) -> list[File]:
    with contextlib.suppress(PermissionError):  # A bucket may allow listing one prefix only.
        return retry(store := store_of(folder), folder, lambda: store.walk(folder))
    return []


def _saved_dataset(state: File, files: list[File]) -> list[File]:
    """A second `save_to_disk` leaves the shards of the first, if their number differs."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Another tool's state.json.
        folder, entries = state.url.rpartition("/")[0], json.loads(read(state, 0, state.size))
        current = {f"{folder}/{entry['filename']}" for entry in entries["_data_files"]}
        return [f for f in files if f.url in current or f.url.rpartition("/")[0] != folder]
    return files


def _delta(table: str, log: list[File], types: dict[str, Type]) -> set[str]:
    """Return the files of a Delta table, by replaying its log."""
    name = re.compile(re.escape(table) + r"/_delta_log/\d{20}\.json")
    commits = sorted(file for file in log if name.fullmatch(file.url))
    if not (0 < len(commits) <= _MOST_COMMITS and int(commits[-1].url[-25:-5]) < len(commits)):
        raise _unreadable(table, "a Delta table with a long or pruned log")
    current: set[str] = set()
    for commit in commits:
        text = read(commit, 0, commit.size)
        if re.search(rb'"deletionVector": *\{|"delta.columnMapping.mode": *"(name|id)"', text):
            raise _unreadable(table, "a Delta table with deletion vectors or mapped columns")
        try:
            actions = [json.loads(line) for line in text.splitlines() if line.strip()]
            current -= {action["remove"]["path"] for action in actions if action.get("remove")}
            current |= {action["add"]["path"] for action in actions if action.get("add")}
            for metadata in filter(None, (action.get("metaData") for action in actions)):
                for field in json.loads(metadata["schemaString"])["fields"]:
                    if field["name"] in metadata["partitionColumns"]:
                        types[field["name"]] = _DELTA_TYPES[field["type"].partition("(")[0]]
        except (ValueError, KeyError) as error:
            raise _unreadable(table, f"a Delta table with {error!r} in {commit.url}") from error
    return {f"{table}/{unquote(path)}" for path in current}


def _unreadable(name: str, kind: str) -> ValueError:
    return ValueError(
        f"{name} is {kind}, so its files may hold rows that were deleted. Export it as Parquet. If "
        "it has no deleted rows, you can instead give the list of its current files."
    )


def partitions(
    urls: list[str], given: frozenset[str], types: dict[str, Type]
) -> dict[str, list[Any]]:
    """Return, for each `key=value` folder that is not `given`, its value for each file.

    What `types` lacks is added, as pyarrow's Hive partitioning infers it.
    """
    columns: dict[str, list[Any]] = {}
    for number, url in enumerate(urls):
        for folder in url.split("/")[:-1] if "=" in url else ():
            key, equals, value = map(unquote, folder.partition("="))
            if equals and folder not in given:
                column = columns.get(key) or columns.setdefault(key, [None] * len(urls))
                column[number] = None if value == _NULL else value
    for key, column in columns.items():
        values = {value for value in column if value is not None}
        is_int = all(_INTEGER.fullmatch(v) and -(2**31) <= int(v) < 2**31 for v in values)
        parse, _ = types.setdefault(key, _DELTA_TYPES["integer" if is_int else "string"])
        column[:] = [value and parse(value) for value in column]
    return columns
