"""Keeps each row in metrics.jsonl once, whatever is restored and wherever a kill falls."""

import codecs
import itertools
import json
from collections.abc import Callable
from pathlib import Path

from tk_log._base.append import AppendFile, set_aside
from tk_log._common import logger
from tk_log._common.files import make_folder, rename, retry, status, sync_folder
from tk_log._format.folder import CUTS, DAMAGED, IMAGES, METRICS, SUPERSEDED, SUPERSEDED_IMAGES
from tk_log._format.media import IMAGE, OWN_NAME, image_name
from tk_log._format.rows import Cut, Position, decode, is_row, read_cuts, split_lines
from tk_log._run.carried import with_times, without_time


class History:
    """The writing end of metrics.jsonl. The caller holds the folder's lock."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._end_with_whole_line(METRICS)
        self._end_with_whole_line(CUTS)
        self.file = AppendFile(directory / METRICS)

    def rewind(
        self,
        position: Position,
        source: str | None,
        step: int,
        late_rows: Callable[[list[bytes]], list[bytes]],
    ) -> tuple[Position, list[bytes]]:
        """Make the file end where a row at `step` belongs. Return that position, and the rows.

        Args:
            position: Of the state.
            source: Of the state: "resume", "fork", or None if nothing was restored.
            step: At which this attempt goes on.
            late_rows: Given the rows that follow `position`, returns those that stay after it.
        """
        everything, lines = self.read()
        found = self._find(position, lines) if source else None
        kept, added = found or (_rows_before(step, lines, position.step), [])
        if found is None and position.rows and source != "fork":
            logger.warning(
                "The restored state counts %d rows up to step %d, but %s has only %d of them. "
                "If its disk may be lost, give the Run carry_rows=True.",
                *position,
                self._directory / METRICS,
                kept,
            )
        late = late_rows(lines[kept:] if found and not added else [])
        if late:
            position = after(position, late)
            logger.info("Kept %d row(s) that were logged after the restored save.", len(late))
        while late and not added and kept < len(lines) and lines[kept].strip() == late[0].strip():
            kept, late = kept + 1, late[1:]
        return position, self._cut(everything, lines, kept, added + late, position, step)

    def bring_back(self, position: Position, carried: list[bytes]) -> list[bytes]:
        """Make the file hold the rows that a state carries, and return them with their times."""
        everything, lines = self.read()
        kept, added = self._find(position, lines) or (0, [])
        if list(map(without_time, lines[:kept] + added)) == carried:
            return lines[:kept] + added
        pairs = zip(map(without_time, lines), carried, strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        step = 0 if position.step is None else position.step + 1
        logger.info("Bringing back %d rows from the checkpoint.", len(carried) - kept)
        return self._cut(everything, lines, kept, with_times(carried[kept:]), position, step)

    def read(self) -> tuple[list[bytes], list[bytes]]:
        """Return all lines of the file, and those that are rows."""
        everything = split_lines(self._directory / METRICS)
        return everything, [line for line in everything if line[:1] == b"{" or is_row(line)]

    def _cut(
        self,
        everything: list[bytes],
        lines: list[bytes],
        kept: int,
        added: list[bytes],
        position: Position,
        step: int,
    ) -> list[bytes]:
        """Replace the rows after the first `kept` with `added`, and return all rows."""
        # Copy, record, then cut: a kill at any point leaves every row in one of the files.
        staying, leaving = len(everything), len(lines) - kept
        while leaving:
            staying -= 1
            leaving -= is_row(everything[staying])
        replaced = self._without_damage(everything[staying:])
        start = set_aside(self._directory / SUPERSEDED, replaced) if replaced else 0
        cut = Cut(step, position, kept + len(added), kept, start, start + len(replaced))
        with AppendFile(self._directory / CUTS) as cuts:
            cuts.write(json.dumps(cut._asdict()).encode() + b"\n")
        if kept < len(lines):
            self.file.truncate(sum(map(len, itertools.islice(everything, staying))))
            logger.info("Moved %d rows of an earlier attempt to %s.", len(lines) - kept, SUPERSEDED)
        self.file.write(b"".join(added))
        lines = lines[:kept] + added
        _sort_images(self._directory, lines)
        return lines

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

        def read() -> bytes:
            with path.open("rb") as file:
                file.seek(cut.start)
                return file.read(cut.end - cut.start)

        lines = retry(path, read).splitlines() if status(path) else []
        return [line + b"\n" for line in lines if decode(line)]

    def _without_damage(self, lines: list[bytes]) -> bytes:
        """Move what is no row out of the way, and return the rest."""
        rows: list[bytes] = []
        others: list[bytes] = []
        for line in filter(bytes.strip, lines):
            kind = rows if decode(line) else others
            kind.append(line.removeprefix(codecs.BOM_UTF8).rstrip() + b"\n")
        if others:
            set_aside(self._directory / DAMAGED, b"".join(others))
        return b"".join(rows)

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


def _sort_images(directory: Path, lines: list[bytes]) -> None:
    """Move aside the images that none of these rows has, and bring back those that one has."""
    rows = (decode(line) or {} for line in lines if IMAGE.encode() in line)
    wanted = {image_name(value) for row in rows for value in row.values()}

    def move(source: Path, target: Path, if_wanted: bool) -> None:
        names = retry(source, lambda: [p.name for p in source.iterdir()]) if status(source) else []
        # The script may keep files of its own there.
        if names := [n for n in names if OWN_NAME.fullmatch(n) and (n in wanted) == if_wanted]:
            make_folder(target)
            for name in names:
                rename(source / name, target / name)
            sync_folder(target)

    move(directory / IMAGES, directory / SUPERSEDED_IMAGES, if_wanted=False)
    move(directory / SUPERSEDED_IMAGES, directory / IMAGES, if_wanted=True)


def after(position: Position, lines: list[bytes]) -> Position:
    """Return the position that these rows lead to."""
    return Position(position.rows + len(lines), _step(lines[-1])) if lines else position


def _step(line: bytes) -> int | None:
    row = decode(line)
    return row["step"] if row else None


def _rows_before(step: int, lines: list[bytes], restored_step: int | None) -> int:
    """Judge by steps alone how many lines were logged before a first row at `step`."""
    last_true = step - 1 if restored_step is None else min(step - 1, restored_step)
    end = 0
    for index, found in enumerate(map(_step, lines), 1):
        if found is not None and found > last_true:
            break
        end = end if found is None else index
    return end
