"""Read the files that a run wrote, and the metrics that it saved, as columns of digests."""

import contextlib
import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from tk_ckpt._drill.probe.digests import DATA, Digests
from tk_ckpt._drill.probe.files import files, is_log
from tk_ckpt._drill.probe.trace import Record, saves
from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.paths import read_path

WEIGHT_FILES = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors")

Cells = dict[tuple[str, int | None, int], str]  # Digests by column, step and row within that step.
Outputs = dict[str, Cells | None]  # By the path below {dir}. A log is not read, and has None.


def read_outputs(root: Path, trace: list[Record]) -> Outputs:
    outputs: Outputs = {
        str(path.relative_to(root)): None if is_log(path) or not path.is_file() else _read(path)
        for path in files(root)
    }
    # A restart may save a step again, and the last save counts.
    given: Cells = {(key, r.step, 1): d for r in saves(trace) for key, d in r.arguments.items()}
    return outputs | ({"the metrics given to save()": given} if given else {})


def _read(path: Path) -> Cells:
    # A file that only has a known ending is the script's own business.
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if path.name.endswith(WEIGHT_FILES):  # Not the bytes: pickle writes equal data many ways.
            return _cells([read_path(path, MappedFiles())])
        if path.suffix == ".jsonl":
            cells = _cells(json_rows(path.read_bytes()))
            is_stamped = path.name == "metrics.jsonl"  # By tk-log.
            return {at: cell for at, cell in cells.items() if not (is_stamped and at[0] == "/time")}
        if path.suffix == ".json":
            value = json.loads(path.read_bytes())
            return _cells(value if isinstance(value, list) else [value])
        if path.suffix in (".csv", ".tsv"):
            text = path.read_bytes().decode("utf-8-sig", "backslashreplace")
            return _cells(_table_rows(text, "\t" if path.suffix == ".tsv" else ",;\t"))
    return {("", None, 1): DATA + xxhash.xxh3_64_hexdigest(path.read_bytes())}


def json_rows(data: bytes) -> Iterator[dict[str, Any]]:
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):  # Blank, a comment, or torn.
            if isinstance(row := json.loads(line), dict):
                yield row


def _table_rows(text: str, delimiters: str) -> Iterator[dict[str, Any]]:
    """Yield every cell, under its column's name if the table has a header, and else its number."""
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=max(delimiters, key=text.count))
    table = [[_number_or_text(cell) for cell in line] for line in lines]
    widest = max(table, key=len, default=[])  # A title or a comment may stand above the header.
    is_header = len(set(widest)) == len(widest) and all(isinstance(name, str) for name in widest)
    names = widest if is_header else [f"column {n + 1}" for n in range(len(widest))]
    return (dict(zip(names, row, strict=False)) for row in table if row is not names)


def _number_or_text(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def _cells(rows: Iterable[Any]) -> Cells:
    cells: Cells = {}
    counts: Counter[tuple[str, int | None]] = Counter()
    for row in rows:
        row = dict(row) if isinstance(row, dict) else {"values": row}
        step = row.pop("step") if type(row.get("step")) is int and len(row) > 1 else None
        for key, digest in Digests().of(row).items():
            counts[key, step] += 1
            cells[key, step, counts[key, step]] = digest
    return cells
