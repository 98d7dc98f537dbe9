"""What the readers need from a place that holds files."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

CHUNK = 2**20


class File(NamedTuple):
    url: str  # An absolute path, if the file is local.
    size: int
    version: str  # Changes when the file is written again. Empty if the store has no such thing.

    @property
    def is_remote(self) -> bool:
        return "://" in self.url


class DataError(ValueError):
    """A file is corrupt or truncated, has changed, or is past a limit."""


class Store(Protocol):
    def stat(self, urls: list[str]) -> list[File | None]:
        """Return the file at each URL, or `None` for a folder and for what does not exist."""

    def glob(self, pattern: str) -> list[File]: ...

    def walk(self, folder: str) -> list[File]:
        """Return the files under a folder at any depth, less those that `is_hidden`."""

    def chunks(self, file: File, start: int, stop: int) -> Iterator[bytes]:
        """Try once to read a range of bytes."""

    def is_transient(self, error: Exception) -> bool:
        """Tell whether the request that raised `error` is worth another try."""


def is_hidden(relative_path: str) -> bool:
    """Tell the likes of `.git/` and macOS's `._a.tar` from data."""
    return any(part.startswith(".") for part in relative_path.split("/"))


def changed(file: File, since: str = "since this run first read it") -> DataError:
    return DataError(
        f"{file.url} has changed {since}. Put the old file back and run the same command again."
    )
