"""Which of the rows that follow a restored state stay, since the restart will not log them again.

`first` is the restart's first row. All rows from that one on are going to be logged again.
"""

import itertools

from tk_log._common import logger
from tk_log._format.rows import Position, Row, decode


def from_journal(lines: list[bytes], saved_step: int, first: Row | None) -> list[bytes]:
    """Choose among the rows between the save and the next step, which the journal has noted."""
    if first is None:  # The next step has come, and the restart has logged nothing.
        return lines
    rows = [decode(line) or first for line in lines]
    if (repeated := _index_of(first, rows)) is not None:
        return lines[:repeated]

    def is_late(row: Row) -> bool:
        if row["step"] != first["step"]:
            return bool(row["step"] == rows[0]["step"] < first["step"])
        # With a key more or less, it is the same row from an edited script.
        is_same = row.keys() <= first.keys() or row.keys() >= first.keys()
        return row["step"] <= saved_step and not is_same

    return lines[: len(list(itertools.takewhile(is_late, rows)))]


def from_steps(lines: list[bytes], position: Position, first: Row) -> list[bytes]:
    """Without a journal, keep the rows of one step if the restart begins just after that step."""
    later = (decode(line) or first for line in lines)
    groups = (list(rows) for _, rows in itertools.groupby(later, lambda row: row["step"]))
    if not (rows := next(groups, [])) or first["step"] < (step := rows[0]["step"]):
        return []
    if first["step"] == step:
        return lines[: _index_of(first, rows) or 0]
    if step == position.step or first["step"] in (step + 1, next(groups, rows)[0]["step"]):
        return lines[: len(rows)]
    logger.warning("Moving aside the rows from step %d on. Log before you save, not after.", step)
    return []


def _index_of(first: Row, rows: list[Row]) -> int | None:
    same = (row["step"] == first["step"] and row.keys() == first.keys() for row in rows)
    return next((index for index, is_same in enumerate(same) if is_same), None)
