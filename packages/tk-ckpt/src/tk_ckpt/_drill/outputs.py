"""Read the files that a run wrote, and the metrics that it saved, as columns of digests."""

import contextlib
import csv
import io
import json
from collections import defaultdict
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

Cell = tuple[int | None, str]  # A row's step, if it has one, and a digest.
Columns = dict[str, list[Cell]]  # A file of an unknown format has one column, "".
Outputs = dict[str, Columns | None]  # By the path below {dir}. A log is not read, and has None.


def read_outputs(root: Path, trace: list[Record]) -> Outputs:
    outputs: Outputs = {}
    for path in files(root):
        is_read = path.is_file() and not is_log(path)
        outputs[str(path.relative_to(root))] = _read(path) if is_read else None
    # A restart may save a step again, and the last save counts.
    saved = {(r.step, r.folder): r.arguments for r in saves(trace) if r.arguments}
    metrics: Columns = {}
    for (step, _), parts in sorted(saved.items()):
        for key, digest in parts.items():
            metrics.setdefault(key, []).append((step, digest))
    return outputs | ({"the metrics given to save()": metrics} if metrics else {})


def _read(path: Path) -> Columns:
    # A file that only has a known ending is the script's own business.
    with contextlib.suppress(ValueError, RecursionError, csv.Error):
        if path.name.endswith(WEIGHT_FILES):  # Not the bytes: pickle writes equal data many ways.
            return _columns([read_path(path, MappedFiles())])
        if path.suffix == ".jsonl":
            stamp = {"time": None} if path.name == "metrics.jsonl" else {}  # tk-log's.
            return _columns(row | stamp for row in json_rows(path.read_bytes()))
        if path.suffix == ".json":
            value = json.loads(path.read_bytes())
            return _columns(value if isinstance(value, list) else [value])
        if path.suffix in (".csv", ".tsv"):
            text = path.read_bytes().decode("utf-8-sig", "backslashreplace")
            return _columns(_table_rows(text, "\t" if path.suffix == ".tsv" else ",;\t"))
    return {"": [(None, DATA + xxhash.xxh3_64_hexdigest(path.read_bytes()))]}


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


def _columns(rows: Iterable[Any]) -> Columns:
    columns: Columns = defaultdict(list)
    for row in rows:
        row = dict(row) if isinstance(row, dict) else {"values": row}
        step = row.pop("step") if type(row.get("step")) is int and len(row) > 1 else None
        for key, value in row.items():
            for path, digest in Digests().of(value).items() if value is not None else ():
                columns[f"/{key}{path}"].append((step, digest))
    return dict(columns)
