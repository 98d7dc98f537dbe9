"""The lines of metrics.jsonl and of metrics.cuts.jsonl."""

import codecs
import contextlib
import json
import math
import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tk_log._base.collectives import whole
from tk_log._base.files import local_path, read_file
from tk_log._base.secrets import mask_known
from tk_log._base.values import is_array, require_mapping, scalar
from tk_log._common import logger
from tk_log._common.files import status
from tk_log._format.folder import CUTS, METRICS, read_identity
from tk_log._format.media import HISTOGRAM, Histogram, Image

Row = dict[str, Any]

_MAX_ARRAY = 10_000
# Strict JSON has no NaN, and the string "NaN" could be the user's own text.
_FLOAT = "$float"
_encode = json.JSONEncoder(allow_nan=False).encode
_BLANK_OR_COMMENT = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:#|//|$)")
_TRACE_OF_A_ROW = re.compile(rb"[{}\0]")  # What is left of one even after damage.


class Position(NamedTuple):
    """A point in a run's history: the number of rows logged so far, and the step of the last."""

    rows: int = 0
    step: int | None = None


class Cut(NamedTuple):
    """Where an attempt took up the history."""

    step: int  # At which the attempt went on.
    position: Position  # Of the attempt before its first row.
    rows: int  # In the file before that row. Fewer than `position` counts, in a forked run.
    kept: int  # How many of them were left in place.
    start: int  # The bytes of metrics.superseded.jsonl to which the others moved.
    end: int


def checked(step: Any, values: Mapping[str, Any]) -> tuple[int, Row]:
    """Return the arguments of `Run.log` as plain data."""
    try:
        step = int(operator.index(step))
    except TypeError:
        raise TypeError(f"step must be an integer, as in log(3, values); got {step!r}.") from None
    require_mapping(values)
    for key in ("step", "time"):
        if key in values:
            raise ValueError(f"Every row has a {key!r} of its own; log yours under another key.")
    return step, {key: _plain(step, key, value) for key, value in values.items()}


def _plain(step: int, key: str, value: Any) -> Any:
    if isinstance(value, str):
        return mask_known(str.__str__(value))
    if isinstance(value, Image | Histogram):
        return value._value(step, key) if isinstance(value, Image) else {HISTOGRAM: value._summary}
    if isinstance(value, list | tuple):
        shape = (len(value),)
    elif is_array(value) and math.prod(value.shape) != 1:
        shape = tuple(value.shape)
    else:
        return scalar(key, value, "Run.log")
    if len(shape) > 1 or not 0 < shape[0] <= _MAX_ARRAY:
        raise ValueError(
            f"{key!r} has shape {shape}, but an array must have one dimension and 1 to "
            f"{_MAX_ARRAY} numbers. Reduce it first, or log Image(value) or Histogram(value)."
        )
    items = whole(key, value, "Run.log").tolist() if is_array(value) else value
    numbers = [scalar(f"{key}[{index}]", item, "Run.log") for index, item in enumerate(items)]
    if not all(isinstance(number, int | float) for number in numbers):
        raise TypeError(f"{key!r} holds text or None, but an array may hold only numbers.")
    return numbers


def encode(row: Row) -> bytes:
    try:
        text = _encode(row)
    except ValueError:
        text = _encode({key: _tagged(value) for key, value in row.items()})
    return text.encode() + b"\n"


def _tagged(value: object) -> object:
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    return {_FLOAT: str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _untagged(found: dict[str, Any]) -> object:
    return float(found[_FLOAT]) if found.keys() == {_FLOAT} else found


def is_row(line: bytes) -> bool:
    """Tell a row, sound or damaged, from a line that an editor or a person added."""
    return bool(_TRACE_OF_A_ROW.search(line) and not _BLANK_OR_COMMENT.match(line))


def split_lines(path: Path) -> list[bytes]:
    """Return a file's lines with their ends, which may be LF, CRLF or CR."""
    data = read_file(path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} has been saved as UTF-16; save it as UTF-8.")
    return data.splitlines(keepends=True)


def decode(line: bytes) -> Row | None:
    """Return the row on a line, or None if it holds none."""
    hook = _untagged if _FLOAT.encode() in line else None
    try:
        row: Row = json.loads(line.removeprefix(codecs.BOM_UTF8).decode(), object_hook=hook)
        step = row["step"]
        row["step"] = int(step)  # pandas may have written it as 3.0.
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return row if row["step"] == step else None


def read_cuts(directory: Path) -> list[Cut]:
    path = directory / CUTS
    with contextlib.suppress(TypeError):
        cuts = [Cut(**record) for record in map(decode, read_file(path).splitlines()) if record]
        cuts = [cut._replace(position=Position(*cut.position)) for cut in cuts]
        if all(type(n) is int for cut in cuts for n in (cut.position.rows, *cut[2:])):
            return cuts
    raise ValueError(f"{path} is damaged. Move it away; a restart then goes by the rows' steps.")


def read_metrics(directory: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Return the rows of a run folder, in the order in which they were logged.

    Each is `{"step": ..., "time": ..., **values}`, with the time in seconds since 1970. NaN and
    infinities come back as floats, text as text and an array as a list. An image is
    `{"$image": path}`, with its path in the folder, and a histogram is
    `{"$histogram": {"counts": ..., "edges": ..., "not_finite": ...}}`.

    The run may still be going: a last line that is incomplete is left out. So are blank lines
    and comments that start with `#`. A damaged line is left out with a warning.
    """
    path = local_path(directory) / METRICS
    if not status(path):
        raise FileNotFoundError(f"{directory} is not a run folder: it has no {METRICS}.")
    read_identity(path.parent)
    rows, damaged = [], []
    for number, line in enumerate(split_lines(path), 1):
        if row := decode(line):
            rows.append(row)
        elif line[-1] in b"\r\n" and not _BLANK_OR_COMMENT.match(line):
            damaged.append(number)
    if damaged and not rows:
        raise ValueError(f'{path} has no readable row: a JSON object with an integer "step".')
    if damaged:
        message = "%s: left out %d damaged line(s), the first being line %d."
        logger.warning(message, path, len(damaged), damaged[0])
    return rows
