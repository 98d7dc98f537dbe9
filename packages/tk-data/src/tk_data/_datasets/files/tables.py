"""Tables that span files: which of the files are current, and the columns in folders' names."""

import contextlib
import json
import os
import re
from typing import Any
from urllib.parse import unquote

from tk_data._storage.paths import Listing
from tk_data._storage.reading import read, retried, store_of
from tk_data._storage.store import DataError, File

_MOST_COMMITS = 1000
_NULL, _INTEGER = "__HIVE_DEFAULT_PARTITION__", re.compile(r"-?[0-9]+")


def current_files(listing: Listing, files: list[File]) -> list[File]:
    """Leave out the files that a table's own records no longer list."""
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
            current = _delta(table, log)
            files = [f for f in files if f.url in current or not f.url.startswith(f"{table}/")]
    return files


def _under(folder: str) -> list[File]:
    with contextlib.suppress(PermissionError):  # A bucket may allow listing one prefix only.
        return retried(folder, lambda: store_of(folder).walk(folder))
    return []


def _saved_dataset(state: File, files: list[File]) -> list[File]:
    """A second `save_to_disk` leaves the shards of the first, if their number differs."""
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Another tool's state.json.
        folder, entries = state.url.rpartition("/")[0], json.loads(read(state, 0, state.size))
        current = {f"{folder}/{entry['filename']}" for entry in entries["_data_files"]}
        return [f for f in files if f.url in current or f.url.rpartition("/")[0] != folder]
    return files


def _delta(table: str, log: list[File]) -> set[str]:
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
        except (ValueError, KeyError) as error:
            raise DataError(f"{commit.url} is corrupt: {error}.") from error
    return {f"{table}/{unquote(path)}" for path in current}


def _unreadable(name: str, kind: str) -> ValueError:
    return ValueError(
        f"{name} is {kind}, so its files may hold rows that were deleted. Export it as Parquet. If "
        "it has no deleted rows, you can instead give the list of its current files."
    )


def partitions(urls: list[str], given: frozenset[str] = frozenset()) -> dict[str, list[Any]]:
    """Return, for each `key=value` folder that is not `given`, its value for each file.

    The values are those of pyarrow's Hive partitioning, which JSON Lines must do without.
    """
    columns: dict[str, list[Any]] = {}
    for number, url in enumerate(urls):
        for folder in url.split("/")[:-1] if "=" in url else ():
            key, equals, value = map(unquote, folder.partition("="))
            if equals and folder not in given:
                column = columns.get(key) or columns.setdefault(key, [None] * len(urls))
                column[number] = None if value == _NULL else value
    for column in columns.values():
        numbers = [int(v) if _INTEGER.fullmatch(v) else 2**31 for v in column if v is not None]
        if all(-(2**31) <= number < 2**31 for number in numbers):
            column[:] = [value and int(value) for value in column]
    return columns
