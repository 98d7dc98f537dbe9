"""Which of the rows that follow a restored state stay, since the restart will not log them again.

`first` is the restart's first row. All rows from that one on are going to be logged again.
"""

import itertools
import logging

from tk_log._after_save.meter import any_meter_was_restored
from tk_log._format.cuts import Position
from tk_log._format.rows import Row, decode

logger = logging.getLogger("tk.log")

_MAX_ROWS = 100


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


def up_to(step: int, lines: list[bytes]) -> list[bytes]:
    return [line for line in lines if (row := decode(line)) and row["step"] <= step]


def from_steps(lines: list[bytes], position: Position, first: Row) -> list[bytes]:
    """Choose by the rows' steps, for a state that no Checkpointer of this release saved.

    The rows of one step stay if the restart begins just after that step.
    """
    rows = [decode(line) or first for line in lines[:_MAX_ROWS]]
    if not rows or first["step"] < (step := rows[0]["step"]):
        return []
    count = len(list(itertools.takewhile(lambda row: row["step"] == step, rows)))
    if first["step"] == step:
        count = _index_of(first, rows[:count]) or 0
    elif not _is_next(first["step"], step, position.step, rows[count:]):
        logger.warning(
            "The restart's first row is at step %d, so the rows from step %d on that the restored "
            "state lacks are moved aside and may never be logged again. If the script logs after "
            "it saves, log first.",
            first["step"],
            step,
        )
        return []
    if count and any_meter_was_restored():
        logger.warning(
            "The row of step %d was logged after the restored state was saved, and stays. If it "
            "flushed a meter, the next row counts those updates again. Log before saving.",
            step,
        )
    return lines[:count]


def _is_next(first: int, step: int, before: int | None, later: list[Row]) -> bool:
    if step == before:
        return True
    if later:
        return bool(first == later[0]["step"])
    return first - step == (step - (before or 0) or 1)


def _index_of(first: Row, rows: list[Row]) -> int | None:
    same = (row["step"] == first["step"] and row.keys() == first.keys() for row in rows)
    return next((index for index, is_same in enumerate(same) if is_same), None)
