"""The lines of metrics.jsonl."""

import codecs
import contextlib
import itertools
import json
import logging
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tk_log._base.values import Scalar, require_mapping, scalar
from tk_log._format.folder import METRICS, read_identity

logger = logging.getLogger("tk.log")

Row = dict[str, Any]

# Strict JSON has no NaN, and the string "NaN" could be the user's own text.
_FLOAT = "$float"
_encode = json.JSONEncoder(allow_nan=False).encode


def checked(step: Any, values: Mapping[str, Any]) -> tuple[int, dict[str, Scalar]]:
    """Return the arguments of `Run.log` as plain data."""
    try:
        step = int(operator.index(step))
    except TypeError:
        raise TypeError(f"step must be an integer, as in log(3, values); got {step!r}.") from None
    require_mapping(values)
    for key in ("step", "time"):
        if key in values:
            raise ValueError(f"Every row has a {key!r} of its own; log yours under another key.")
    return step, {key: scalar(key, value) for key, value in values.items()}


def encode(row: Row) -> bytes:
    try:
        text = _encode(row)
    except ValueError:
        text = _encode({key: _tagged(value) for key, value in row.items()})
    return text.encode() + b"\n"


def _tagged(value: object) -> object:
    return {_FLOAT: str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode(line: bytes) -> Row | None:
    """Return the row on a line, or None if it holds none."""
    return _decode_together([line.removeprefix(codecs.BOM_UTF8)])[0]


def decode_all(lines: Iterable[bytes]) -> Iterator[tuple[bytes, Row | None]]:
    """Yield each line with its row. Parsing many lines as one array takes half the time."""
    remaining = iter(lines)
    while batch := list(itertools.islice(remaining, 500)):
        rows = _decode_together(batch)
        yield from zip(batch, rows if rows[0] else map(decode, batch), strict=True)


def _decode_together(lines: list[bytes]) -> list[Row] | list[None]:
    text = b",".join(lines)
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        rows: list[Row] = json.loads(f"[{text.decode()}]")
        if len(rows) == len(lines) and all(type(row["step"]) is int for row in rows):
            if _FLOAT.encode() in text:
                return [{key: _untagged(value) for key, value in row.items()} for row in rows]
            return rows
    return [None]


def _untagged(value: object) -> object:
    return float(value[_FLOAT]) if isinstance(value, dict) and _FLOAT in value else value


def iter_rows(directory: Path) -> Iterator[Row]:
    """Yield the rows of a run folder one by one."""
    path = directory / METRICS
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a run folder: it has no {METRICS}.")
    read_identity(directory)
    damaged, rows = [], 0
    with path.open("rb") as lines:
        for number, (line, row) in enumerate(decode_all(lines), 1):
            if row:
                rows += 1
                yield row
            elif not line.endswith(b"\n"):
                break  # Torn by a kill, or being written now.
            elif line.strip():
                damaged.append(number)
    if damaged and not rows:
        raise ValueError(
            f"{path} has no readable row. Each line must be a JSON object in UTF-8 "
            'with an integer "step".'
        )
    if damaged:
        logger.warning(
            "%s: left out %d damaged line(s), the first being line %d.",
            path,
            len(damaged),
            damaged[0],
        )


def read_metrics(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the rows of a run folder, in the order in which they were logged.

    Each is `{"step": ..., "time": ..., **values}`, with the time in seconds since 1970. NaN and
    infinities come back as floats, and text as text. The run may still be going: a last line
    that is incomplete is left out. A damaged line elsewhere is left out with a warning.
    """
    return list(iter_rows(Path(directory)))
