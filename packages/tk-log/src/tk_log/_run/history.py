"""Keeps metrics.jsonl to one true history, whatever is restored and wherever a kill falls."""

import json
import logging
import re
from pathlib import Path
from typing import NamedTuple

from tk_log._base.files import AppendFile, set_aside
from tk_log._format.folder import CUTS, DAMAGED, METRICS, SUPERSEDED
from tk_log._format.rows import decode, decode_all

logger = logging.getLogger("tk.log")

# With any blank lines before it, which an editor may add and which must not count as rows.
_LINE = re.compile(rb"\s*+.+\n")


class Position(NamedTuple):
    """A point in a history: the rows logged so far, and the step of the last."""

    rows: int = 0
    step: int | None = None


class Cut(NamedTuple):
    """One line of metrics.cuts.jsonl: where an attempt joined the history."""

    step: int  # Of the attempt's first row.
    position: Position  # Of the attempt before that row.
    rows: int  # In the file before that row. Fewer than `position` counts, in a forked run.
    kept: int  # How many of them were left in place.
    start: int  # The bytes of metrics.superseded.jsonl to which the others moved.
    end: int


def read_cuts(directory: Path) -> list[Cut]:
    path = directory / CUTS
    records = map(decode, path.read_bytes().splitlines()) if path.exists() else ()
    try:
        cuts = [Cut(**record) for record in records if record]
        return [cut._replace(position=Position(*cut.position)) for cut in cuts]
    except TypeError as error:
        raise ValueError(f"{path} is damaged ({error}); delete it.") from None


class History:
    """The writing end of metrics.jsonl. The caller holds the folder's lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._mend(METRICS)
        self._mend(CUTS)
        self.file = AppendFile(directory / METRICS)

    def rewind(self, position: Position, restored: bool, step: int) -> list[bytes]:
        """Make the file end where a first row at `step` belongs, and return its lines."""
        lines = _LINE.findall((self._directory / METRICS).read_bytes())
        found = self._find(position, lines) if restored else None
        kept, revived = found or (_rows_before(step, lines, position.step), [])
        if found is None and position.rows:
            logger.warning(
                "The restored state counts %d rows up to step %d, which %s does not have. "
                "It keeps %d rows of its own and goes on at step %d.",
                *position,
                self._directory / METRICS,
                kept,
                step,
            )

        # Copy, record, then cut: a kill at any point leaves every row in one of the files.
        replaced = self._without_damage(lines[kept:])
        start = set_aside(self._directory / SUPERSEDED, replaced) if replaced else 0
        cut = Cut(step, position, kept + len(revived), kept, start, start + len(replaced))
        with AppendFile(self._directory / CUTS) as cuts:
            cuts.write(json.dumps(cut._asdict()).encode() + b"\n")
        if kept < len(lines):
            self.file.truncate(sum(map(len, lines[:kept])))
            logger.info("Moved %d rows of an earlier attempt to %s.", len(lines) - kept, SUPERSEDED)
        self.file.write(b"".join(revived))
        return lines[:kept] + revived

    def _find(self, position: Position, lines: list[bytes]) -> tuple[int, list[bytes]] | None:
        """Return how many of `lines` lead to `position`, and the replaced lines that follow them.

        A checkpoint may be later than one restored since, so this undoes cuts, newest first,
        until it meets a history that holds the position.
        """
        shared = len(lines)
        for cut in [*reversed(read_cuts(self._directory)), Cut(0, Position(), 0, 0, 0, 0)]:
            count = cut.rows + position.rows - cut.position.rows
            if 0 <= count <= len(lines) and (
                position == cut.position or (count and _step(lines[count - 1]) == position.step)
            ):
                return min(shared, count), lines[shared:count]
            shared = min(shared, cut.kept)
            lines = lines[: cut.kept] + self._replaced_by(cut)
        return None

    def _replaced_by(self, cut: Cut) -> list[bytes]:
        path = self._directory / SUPERSEDED
        if not path.exists():
            return []
        with path.open("rb") as file:
            file.seek(cut.start)
            lines = _LINE.findall(file.read(cut.end - cut.start))
        return [line for line, row in decode_all(lines) if row]

    def _without_damage(self, lines: list[bytes]) -> bytes:
        """Move what is no row out of the way, and return the rest."""
        rows: list[bytes] = []
        damaged: list[bytes] = []
        for line, row in decode_all(lines):
            (rows if row else damaged).append(line)
        if damaged:
            set_aside(self._directory / DAMAGED, b"".join(damaged))
        return b"".join(rows)

    def _mend(self, name: str) -> None:
        """End the file with a whole line."""
        path = self._directory / name
        data = path.read_bytes() if path.exists() else b""
        whole = data.rfind(b"\n") + 1
        if not (last := data[whole:]):
            return
        with AppendFile(path) as file:
            if decode(last):
                file.write(b"\n")
            else:
                set_aside(self._directory / DAMAGED, last + b"\n")
                file.truncate(whole)
                logger.warning("The last line of %s was torn; moved it to %s.", path, DAMAGED)


def _step(line: bytes) -> int | None:
    row = decode(line)
    return row["step"] if row else None


def _rows_before(step: int, lines: list[bytes], restored_step: int | None) -> int:
    """Judge by steps alone how many lines were logged before a first row at `step`."""
    last_true = step - 1 if restored_step is None else min(step - 1, restored_step)
    end = 0
    for index, (_, row) in enumerate(decode_all(lines)):
        if row is not None:
            if row["step"] > last_true:
                break
            end = index + 1
    return end
