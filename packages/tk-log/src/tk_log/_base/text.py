"""Users' text and numbers, made safe and short for a terminal."""

import re
from collections.abc import Sequence

# A secret key may contain slashes. Digits before a slash are a port.
_SECRET_IN_URL = re.compile(
    r"(\w://?)[^\s/:@]*:(?![0-9]+/)[^\s@]{1,2000}(?=@)"
    r"|([?&](?:X-Amz-|X-Goog-)?(?:Signature|Credential|Security-Token|sig)=)[^\s&']*",
    re.IGNORECASE,
)


def printable(text: str) -> str:
    """Spell out control characters, so that text can neither steer a terminal nor break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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


def without_secrets(text: str) -> str:
    """Hide the password and the signature of any URL in a text."""
    return _SECRET_IN_URL.sub(r"\1\2***", text) if ":/" in text else text
