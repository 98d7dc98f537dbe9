"""Read the files that a run wrote, and the metrics that it saved, as columns of digests."""

import contextlib
import csv
import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tk_ckpt._drill.probe.digests import DATA, Digests
from tk_ckpt._drill.probe.files import files, is_log
from tk_ckpt._drill.probe.trace import Record
from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.paths import read_path

WEIGHT_FILES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")
BYTES = "its bytes"  # The one column of a file whose format is not known.
METRICS = "the metrics given to save()"


class Cell(NamedTuple):
    step: int | None  # None in a file that has no steps.
    digest: str


Columns = dict[str, list[Cell]]
Outputs = dict[str, Columns | None]  # By the path below {dir}. A log is not read, and has None.


def read_outputs(root: Path, trace: list[Record]) -> Outputs:
    outputs: Outputs = {}
    for path in files(root):
        is_read = path.is_file() and not is_log(path)
        outputs[str(path.relative_to(root))] = _read(path) if is_read else None
    # A restart may save a step again, and the last save counts.
    saved = {(record.step, record.folder): record.metrics for record in trace if record.metrics}
    if saved:
        outputs[METRICS] = _columns({**saved[key], "step": key[0]} for key in sorted(saved))
    return outputs


def _read(path: Path) -> Columns:
    # A file that only has a known ending is the script's own business.
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if path.name.endswith(WEIGHT_FILES):  # Not the bytes: pickle writes equal data many ways.
            return _columns([{"contents": read_path(path, MappedFiles())}])
        if path.name == "metrics.jsonl":  # tk-log stamps each row.
            return _columns(row | {"time": None} for row in json_rows(path.read_bytes()))
        if path.suffix == ".jsonl":
            return _columns(json_rows(path.read_bytes()))
        if path.suffix == ".json":
            value = json.loads(path.read_bytes())
            rows = value if isinstance(value, list) else [value]
            return _columns(row if isinstance(row, dict) else {"values": row} for row in rows)
        if path.suffix in (".csv", ".tsv"):
            text = path.read_bytes().decode("utf-8-sig", "backslashreplace")
            return _columns(_table_rows(text, is_tsv=path.suffix == ".tsv"))
    return {BYTES: [Cell(None, DATA + xxhash.xxh3_64_hexdigest(path.read_bytes()))]}


def json_rows(data: bytes) -> Iterator[dict[str, Any]]:
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):  # Blank, a comment, or torn.
            if isinstance(row := json.loads(line), dict):
                yield row


def _table_rows(text: str, is_tsv: bool) -> Iterator[dict[str, Any]]:
    """Yield every cell, under its column's name if the table has a header, and else its number."""
    delimiter = "\t" if is_tsv else max(",;\t", key=text.count)
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    table = [[_number_or_text(cell) for cell in line] for line in lines]
    # A title or a comment may stand above the header.
    widest = max(table, key=len, default=[])
    is_header = len(set(widest)) == len(widest) and all(isinstance(name, str) for name in widest)
    names = widest if is_header else [f"column {n + 1}" for n in range(len(widest))]
    return (dict(zip(names, row, strict=False)) for row in table if row is not names)


def _number_or_text(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _columns(rows: Iterable[dict[str, Any]]) -> Columns:
    columns: Columns = defaultdict(list)
    for row in rows:
        step = row.pop("step") if type(row.get("step")) is int else None
        for key, value in row.items():
            for path, digest in Digests().of(value).items() if value is not None else ():
                columns[key + path].append(Cell(step, digest))
    return dict(columns)
