"""Keeps each row in metrics.jsonl once, whatever is restored and wherever a kill falls."""

import codecs
import itertools
import json
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from tk_log._base.append import AppendFile, set_aside
from tk_log._base.files import read_file
from tk_log._common import logger
from tk_log._common.files import make_folder, rename, retry, status, sync_folder
from tk_log._format.folder import CUTS, DAMAGED, IMAGES, METRICS, SUPERSEDED, SUPERSEDED_IMAGES
from tk_log._format.media import IMAGE, OWN_NAME, image_file
from tk_log._format.rows import Cut, Position, decode, is_row, read_cuts, split_lines
from tk_log._run.carried import with_times, without_time

Lines = list[bytes]


class History:
    """The writing end of metrics.jsonl. The caller holds the folder's lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._end_with_whole_line(METRICS)
        self._end_with_whole_line(CUTS)
        self.file = AppendFile(directory / METRICS)

    def rewind(
        self, position: Position, source: str | None, step: int, late_rows: Callable[[Lines], Lines]
    ) -> tuple[Position, Lines]:
        """Make the file end where a row at `step` belongs. Return that position, and the rows.

        Args:
            position: Of the state.
            source: Of the state: "resume", "fork", or None if nothing was restored.
            step: At which this attempt goes on.
            late_rows: Given the rows that follow `position`, returns those that stay after it.
        """
        lines = self.read()
        found = self._find(position, lines) if source else None
        kept, added = found or (_rows_before(step, lines, position.step), [])
        if found is None and position.rows and source != "fork":
            message = "%s has %d of the restored %d rows. carry_rows=True would keep them."
            logger.warning(message, self._directory / METRICS, kept, position.rows)
        late = late_rows(lines[kept:] if found and not added else [])
        position = after(position, late)
        while late and not added and kept < len(lines) and lines[kept].strip() == late[0].strip():
            kept, late = kept + 1, late[1:]
        return position, self._cut(lines, kept, added + late, position, step)

    def bring_back(self, position: Position, carried: Lines) -> Lines:
        """Make the file hold the rows that a state carries, and return them with their times."""
        lines = self.read()
        kept, added = self._find(position, lines) or (0, [])
        if list(map(without_time, lines[:kept] + added)) == carried:
            return lines[:kept] + added
        pairs = zip(map(without_time, lines), carried, strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        step = 0 if position.step is None else position.step + 1
        logger.info("Bringing back %d rows from the checkpoint.", len(carried) - kept)
        return self._cut(lines, kept, with_times(carried[kept:]), position, step)

    def read(self) -> Lines:
        """Return the lines that are rows, sound or damaged."""
        lines = split_lines(self._directory / METRICS)
        return [line for line in lines if line[:1] == b"{" or is_row(line)]

    def _cut(self, lines: Lines, kept: int, added: Lines, position: Position, step: int) -> Lines:
        """Replace the rows after the first `kept` with `added`, and return all rows."""
        staying = split_lines(self._directory / METRICS) if kept < len(lines) else []
        leaving, count = [], len(lines) - kept
        while count:
            leaving.append(staying.pop())
            count -= is_row(leaving[-1])
        # Copy, record, then cut: a kill at any point leaves every row in one of the files.
        replaced = self._without_damage(leaving[::-1])
        start = set_aside(self._directory / SUPERSEDED, replaced) if replaced else 0
        cut = Cut(step, position, kept + len(added), kept, start, start + len(replaced))
        with AppendFile(self._directory / CUTS) as cuts:
            cuts.write(json.dumps(cut._asdict()).encode() + b"\n")
        if leaving:
            self.file.truncate(sum(map(len, staying)))
            logger.info("Moved %d rows of an earlier attempt to %s.", len(lines) - kept, SUPERSEDED)
        self.file.write(b"".join(added))
        lines = lines[:kept] + added
        _sort_images(self._directory, lines)
        return lines

    def _find(self, position: Position, lines: Lines) -> tuple[int, Lines] | None:
        """Return how many of `lines` lead to `position`, and the replaced lines that follow them.

        A checkpoint may be later than one restored since, so this undoes cuts, newest first,
        until it meets a history that holds the position.
        """
        shared, superseded = len(lines), cache(partial(read_file, self._directory / SUPERSEDED))
        for cut in [*reversed(read_cuts(self._directory)), Cut(0, Position(), 0, 0, 0, 0)]:
            count = cut.rows + position.rows - cut.position.rows
            if 0 <= count <= len(lines) and (
                position == cut.position or (count and _step(lines[count - 1]) == position.step)
            ):
                return min(shared, count), lines[shared:count]
            shared = min(shared, cut.kept)
            replaced = superseded()[cut.start : cut.end].splitlines()
            lines = lines[: cut.kept] + [line + b"\n" for line in replaced if decode(line)]
        return None

    def _without_damage(self, lines: Lines) -> bytes:
        """Move what is no row out of the way, and return the rest."""
        lines = [line.removeprefix(codecs.BOM_UTF8).rstrip() + b"\n" for line in lines]
        if others := [line for line in lines if line.strip() and not decode(line)]:
            set_aside(self._directory / DAMAGED, b"".join(others))
        return b"".join(line for line in lines if decode(line))

    def _end_with_whole_line(self, name: str) -> None:
        path = self._directory / name
        lines = split_lines(path)
        if not lines or lines[-1][-1] in b"\r\n":
            return
        with AppendFile(path) as file:
            if decode(lines[-1]) or not is_row(lines[-1]):
                file.write(b"\n")
            else:
                set_aside(self._directory / DAMAGED, lines[-1] + b"\n")
                file.truncate(sum(map(len, lines[:-1])))
                logger.warning("The last line of %s was torn; moved it to %s.", path, DAMAGED)


def _sort_images(directory: Path, lines: Lines) -> None:
    """Move aside the images that none of these rows has, and bring back those that one has."""
    rows = (decode(line) or {} for line in lines if IMAGE.encode() in line)
    wanted = {image_file(value) for row in rows for value in row.values()}

    for source, target in (IMAGES, SUPERSEDED_IMAGES), (SUPERSEDED_IMAGES, IMAGES):
        folder = directory / source
        names = retry(folder, partial(os.listdir, folder)) if status(folder) else []
        ours = filter(OWN_NAME.fullmatch, names)  # The script may keep files of its own there.
        if moved := [name for name in ours if (f"{IMAGES}/{name}" in wanted) == (target == IMAGES)]:
            make_folder(directory / target)
            for name in moved:
                rename(folder / name, directory / target / name)
            sync_folder(directory / target)


def after(position: Position, lines: Lines) -> Position:
    """Return the position that these rows lead to."""
    return Position(position.rows + len(lines), _step(lines[-1])) if lines else position


def _step(line: bytes) -> int | None:
    row = decode(line)
    return row["step"] if row else None


def _rows_before(step: int, lines: Lines, restored_step: int | None) -> int:
    """Judge by steps alone how many lines were logged before a first row at `step`."""
    last_true = step - 1 if restored_step is None else min(step - 1, restored_step)
    end = 0
    for index, found in enumerate(map(_step, lines), 1):
        if found is not None and found > last_true:
            break
        end = end if found is None else index
    return end
