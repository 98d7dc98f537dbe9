"""The lines of metrics.cuts.jsonl, which record where each restart cut the rows."""

from pathlib import Path
from typing import NamedTuple

from tk_log._base.files import read_file
from tk_log._format.folder import CUTS
from tk_log._format.rows import decode


class Position(NamedTuple):
    """A point in a run's history: the number of rows logged so far, and the step of the last."""

    rows: int = 0
    step: int | None = None


class Cut(NamedTuple):
    """Where an attempt took up the history."""

    step: int  # At which the attempt went on.
    position: Position  # Of the attempt before its first row.
    rows: int  # In the file before that row. Fewer than `position` counts, in a forked run.
    kept: int  # How many of them were left in place.
    start: int  # The bytes of metrics.superseded.jsonl to which the others moved.
    end: int


def read_cuts(directory: Path) -> list[Cut]:
    path = directory / CUTS
    try:
        cuts = [Cut(**record) for record in map(decode, read_file(path).splitlines()) if record]
        cuts = [cut._replace(position=Position(*cut.position)) for cut in cuts]
        if all(type(n) is int for cut in cuts for n in (cut.position.rows, *cut[2:])):
            return cuts
        cause = "a count is not an integer"
    except TypeError as error:
        cause = str(error)
    raise ValueError(
        f"{path} is damaged ({cause}). Move it away; the rows that a restart keeps will then be "
        "judged by their count and steps alone."
    )
