"""The lines of metrics.jsonl."""

import codecs
import json
import logging
import math
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tk_log._folder import METRICS, read_identity
from tk_log._values import Scalar, require_mapping, scalar

logger = logging.getLogger("tk.log")

Row = dict[str, Any]

# Strict JSON has no NaN, and the string "NaN" could be the user's own text.
_FLOAT = "$float"
_encode = json.JSONEncoder(allow_nan=False).encode
_decode = json.JSONDecoder().decode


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
    try:
        row = _decode(line.removeprefix(codecs.BOM_UTF8).decode())
        if type(row["step"]) is not int:
            return None
        if b'"$float"' in line:
            for key, value in row.items():
                if isinstance(value, dict):
                    row[key] = float(value[_FLOAT])
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return row  # type: ignore[no-any-return]


def iter_rows(directory: Path) -> Iterator[Row]:
    """Yield the rows of a run folder one by one."""
    path = directory / METRICS
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a run folder: it has no {METRICS}.")
    read_identity(directory)
    damaged, rows = [], 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if (row := decode(line)) is not None:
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
