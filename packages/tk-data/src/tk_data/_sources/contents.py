"""Puts a checksum of each data file in a state, so that data may move but not change."""

from collections.abc import Mapping
from typing import Any

from tk_data._base.messages import NEW_RUN
from tk_data._base.search import Search
from tk_data._reading.stored import FileDataset

_DIGITS = 8


class Contents:
    """The datasets over files that a dataset is or holds, at any depth."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        search = Search(dataset, "dataset", lambda kind: issubclass(kind, FileDataset))
        self._members: list[FileDataset] = [found.value for found in search.found]
        self._entries = {
            "files": "".join(member._checksums for member in self._members),
            "file_arguments": "; ".join(m._arguments for m in self._members if m._arguments),
        }

    def save(self) -> dict[str, Any]:
        for member in self._members:
            member._check_unchanged()
        return {name: value for name, value in self._entries.items() if value}

    def check(self, state: Mapping[str, Any]) -> None:
        saved, now = state.get("files"), self._entries["files"]
        if saved and now and saved != now:
            urls = [url for member in self._members for url in member._urls]
            raise ValueError(
                "The data has changed since the loader's state was saved: "
                f"{_difference(_split(saved), _split(now), urls)}. Use the same files and columns; "
                f"the files may lie elsewhere. {NEW_RUN}"
            )
        saved, now = state.get("file_arguments"), self._entries["file_arguments"]
        if saved and now and saved != now:
            raise ValueError(
                f"The loader's state was saved with Tokens of {saved}, and these have {now}, so "
                f"its position means other samples. {NEW_RUN}"
            )


def _split(checksums: str) -> list[str]:
    return [checksums[start : start + _DIGITS] for start in range(0, len(checksums), _DIGITS)]


def _difference(saved: list[str], now: list[str], urls: list[str]) -> str:
    differing = [n for n, (old, new) in enumerate(zip(saved, now, strict=False)) if old != new]
    first = differing[0] if differing else min(len(saved), len(now))
    if len(saved) == len(now):
        if sorted(saved) == sorted(now):
            return f"the files come in another order, from {urls[first]} on"
        more = f" and {len(differing) - 3} more" if len(differing) > 3 else ""
        return f"the contents of {', '.join(urls[n] for n in differing[:3])}{more} differ"
    counts = f"there were {len(saved)} files and are {len(now)}"
    if len(now) > len(saved):
        return f"{counts}; the first new one is {urls[first]}"
    place = f"before {urls[first]}" if first < len(now) else f"after {urls[-1]}"
    return f"{counts}; the first that is missing came {place}"
