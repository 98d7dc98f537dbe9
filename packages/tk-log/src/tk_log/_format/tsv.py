"""The lines of a Table's file, which a spreadsheet may have saved again."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tk_log._base.files import read_file
from tk_log._base.values import Scalar

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_MAX_CELL = 131_072  # What the csv module reads by default.


def encode(row: Mapping[str, Scalar]) -> bytes:
    """Return a row without its line end."""
    for name, value in row.items():
        if isinstance(value, str) and len(value) >= _MAX_CELL:
            raise ValueError(f"{name!r} has {len(value)} characters; a cell has under {_MAX_CELL}.")
    text = io.StringIO()
    # Without quotes, a row of empty cells would pass for a spreadsheet's padding.
    is_blank = all(value is None or not str(value).strip() for value in row.values())
    quoting: Any = csv.QUOTE_ALL if is_blank else csv.QUOTE_MINIMAL
    # The dialect's own CRLF makes it quote either character.
    csv.writer(text, "excel-tab", quoting=quoting).writerow(map(_cell, row.values()))
    return text.getvalue().removesuffix("\r\n").encode(errors="backslashreplace")


def decode(line: bytes) -> list[str]:
    return next(csv.reader([line.decode()], "excel-tab"), [])


def read(path: Path, header: list[str]) -> tuple[bytes, list[int]]:
    """Return the file, and where its header and each whole row end."""
    data = read_file(path)
    offset = 0

    def lines() -> Iterable[str]:
        nonlocal offset
        for line in data.splitlines(keepends=True):
            is_first, offset = not offset, offset + len(line)
            yield line.decode("utf-8-sig" if is_first else "utf-8", "backslashreplace")

    reader = csv.reader(lines(), delimiter="\t", strict=True)
    ends: list[int] = []
    start = 0
    try:
        for cells in reader:
            record, start = data[start:offset], offset
            if not record.strip():  # Spreadsheets leave empty rows, with or without tabs.
                continue
            if record.removeprefix(codecs.BOM_UTF8)[:1] == b"#" and len(cells) < len(header):
                continue  # A comment.
            if not ends:
                _check_header(path, header, cells)
            if len(cells) >= len(header) or record[-1] in b"\r\n":  # Else it is torn.
                ends.append(offset)
    except csv.Error as error:
        # A kill tears only the last row, which then ends inside its quotes.
        if "unexpected end" not in str(error):
            raise ValueError(f"{path}:{reader.line_num} is not valid TSV: {error}.") from None
    if not ends:
        _check_header(path, header, [])
    return data, ends


def _check_header(path: Path, header: list[str], found: list[str]) -> None:
    # A spreadsheet may add empty cells, and drop the apostrophe before a would-be formula.
    pairs = itertools.zip_longest(found, header, fillvalue="")
    if any(_column(theirs) != _column(ours) for theirs, ours in pairs):
        raise ValueError(
            f"{path} has the header {found}, but this Table has {header}. "
            "Use another path, or save the file as tab-separated UTF-8 with these columns."
        )


def _cell(value: Scalar) -> Scalar:
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def _column(name: str) -> str:
    return str(_cell(name)).strip().casefold()
