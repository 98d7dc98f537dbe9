"""What a sink must do."""

from collections.abc import Iterator
from typing import Any

from tk_log._format.rows import Row

_MAX_CURVES = 256  # A longer array is too many charts to browse.


class Sink:
    """Takes a run's rows on rank 0. An exception from any method becomes a warning."""

    runs_foreign_code = True  # Which may draw from the global generators.

    def rewind(self, lines: list[bytes], is_restored: bool) -> None:
        """Learn that the history now consists of these lines of metrics.jsonl."""

    def write(self, row: Row) -> None:
        """Take the next row."""

    def close(self, failed: bool) -> None:
        """End the attempt."""


def curves(row: Row) -> Iterator[tuple[str, Any]]:
    """Yield a row's values, with a short array as one number for each index."""
    for key, value in row.items():
        if isinstance(value, list) and len(value) <= _MAX_CURVES:
            yield from ((f"{key}/{index}", item) for index, item in enumerate(value))
        elif key not in ("step", "time"):
            yield key, value
