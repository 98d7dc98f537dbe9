"""Users' text and numbers, made safe and short for a terminal."""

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
    return "\n".join(
        "  ".join(
            cell.rjust(width) if index in right else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )
