"""Puts a checksum of each data file in a state, so that data may move but not change."""

import itertools
from collections.abc import Mapping
from typing import Any

from tk_data._base.messages import NEW_RUN, check_unchanged
from tk_data._base.search import Search
from tk_data._reading.stored import FileDataset

_DIGITS = 8


class Contents:
    """The datasets over files that a dataset is or holds, at any depth."""

    def __init__(self) -> None:
        self._dataset: Any = None
        self._members: list[FileDataset] = []

    def save(self, dataset: Any) -> dict[str, str]:
        entries = self._entries(dataset)
        for member in self._members:
            member._check_unchanged()
        return {name: value for name, value in entries.items() if value}

    def check(self, dataset: Any, state: Mapping[str, Any]) -> None:
        files, arguments = self._entries(dataset).values()
        if files and (saved := state.get("files", files)) != files:
            urls = [url for member in self._members for url in member._urls]
            pairs = enumerate(itertools.zip_longest(saved, files))
            first = next(place for place, (old, new) in pairs if old != new) // _DIGITS
            where = f"those after {urls[-1]} are missing"
            if first < len(urls):
                where = f"the contents of {urls[first]} differ from those of file {first + 1} then"
            raise ValueError(
                "The data has changed since the loader's state was saved: there were "
                f"{len(saved) // _DIGITS} files and are {len(urls)}, and {where}. Use the same "
                f"columns and files, in the same order; they may lie elsewhere. {NEW_RUN}"
            )
        if arguments:
            saved = state.get("file_arguments", arguments)
            check_unchanged("Tokens of {}", saved, arguments, "Use the same arguments.")

    def _entries(self, dataset: Any) -> dict[str, str]:
        if dataset is not self._dataset:
            search = Search(dataset, "dataset", lambda kind: issubclass(kind, FileDataset))
            self._dataset, self._members = dataset, [found.value for found in search.found]
        return {
            "files": "".join(member._checksums for member in self._members),
            "file_arguments": "; ".join(m._arguments for m in self._members if m._arguments),
        }
