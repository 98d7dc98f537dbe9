"""Users' text and numbers, made safe and short for a terminal."""

import operator
from collections.abc import Sequence

from tk_log._common.text import printable


def brief(value: object) -> str:
    """Return a value as short, printable text."""
    if isinstance(value, float):
        return format(value, ".0f" if 1e4 <= abs(value) < 1e12 else ".5g")
    return printable(str(value))


def columns(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Return rows as aligned, printable lines. The columns in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.rjust if index in right else str.ljust for index in range(len(widths))]
    return "\n".join("  ".join(map(operator.call, pads, row, widths)).rstrip() for row in cells)
