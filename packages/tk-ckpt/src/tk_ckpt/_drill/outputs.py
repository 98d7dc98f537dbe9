"""Read a run's rows, tables, weight files and best checkpoints, as columns of values to compare."""

import contextlib
import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tk_ckpt._drill.probe.digest import digest, tensors_in
from tk_ckpt._drill.probe.files import WEIGHTS, output_files
from tk_ckpt._drill.probe.trace import Record
from tk_ckpt._read.checkpoint import Checkpoint, list_checkpoints
from tk_ckpt._weights.formats.mapped import MappedFiles
from tk_ckpt._weights.formats.paths import read_path


class Cell(NamedTuple):
    step: int | None  # None in a table or file that has no steps.
    text: str


Columns = dict[str, list[Cell]]  # By key. The key "" stands for a file that is compared whole.
Outputs = dict[str, Columns]  # By the file's path below {dir}, or by one of these:
BEST = "the best checkpoint"
METRICS = "the metrics given to save()"


def read_outputs(root: Path, trace: list[Record]) -> Outputs:
    outputs: Outputs = {}
    for path in output_files(root):
        name = str(path.relative_to(root))
        outputs[name] = {}
        # A file that only has a known ending is the script's own business.
        with contextlib.suppress(ValueError, RecursionError, csv.Error, OSError):
            outputs[name] = _read(path)
    created = {r.folder: r.best for r in trace if r.call == "create" and r.rank == 0}
    for folder, best in created.items():
        if Path(folder).is_relative_to(root):
            where = f" in {Path(folder).relative_to(root)}" if len(created) > 1 else ""
            outputs[METRICS + where] = _metrics(r for r in trace if r.folder == folder)
            if best:
                outputs[BEST + where] = {"": _best(Path(folder), *best)}
    return outputs


def _read(path: Path) -> Columns:
    if path.name.endswith(WEIGHTS):
        # Not the bytes: pickle writes equal data in several ways.
        tensors = tensors_in(read_path(path, MappedFiles()))
        return {"": [Cell(None, digest(sorted(map(digest, tensors))))]}
    data = path.read_bytes()
    if path.suffix == ".npy":
        return {"": [Cell(None, digest(data))]}
    if path.suffix == ".jsonl":
        return _columns(json_rows(data))
    if path.suffix == ".json":
        value = json.loads(data)
        rows = value if isinstance(value, list) else [value]
        return _columns(row if isinstance(row, dict) else {"values": row} for row in rows)
    text = data.decode("utf-8-sig", "backslashreplace")
    return _columns(_table_rows(text, is_tsv=path.suffix == ".tsv"))


def _table_rows(text: str, is_tsv: bool) -> Iterator[dict[str, str]]:
    """Yield every cell, under its column's name if the table has a header, and else its number."""
    delimiter = "\t" if is_tsv else max(",;\t", key=text.count)
    table = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    # A title or a comment may stand above the header.
    widest = max(table, key=len, default=[])
    is_header = len(set(widest)) == len(widest) and not any(map(_is_number, widest))
    names = widest if is_header else [f"column {n + 1}" for n in range(len(widest))]
    for row in table:
        if row is not names:
            yield dict(zip(names, row, strict=False))


def json_rows(data: bytes) -> Iterator[dict[str, Any]]:
    for line in data.splitlines():
        with contextlib.suppress(ValueError, RecursionError):  # Blank, a comment, or torn.
            if isinstance(row := json.loads(line), dict):
                yield row


def _columns(rows: Iterable[dict[str, Any]]) -> Columns:
    columns: Columns = defaultdict(list)
    for row in rows:
        step = row["step"] if type(row.get("step")) is int else None
        for key, value in row.items():
            if step is None or key not in ("step", "time"):
                text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
                columns[key].append(Cell(step, text))
    return dict(columns)


def _is_number(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return not math.isnan(float(text))
    return False


def _metrics(trace: Iterable[Record]) -> Columns:
    # A restart may save a step again, and the last save counts.
    by_step = {record.step: record.metrics for record in trace if record.metrics}
    return _columns({**by_step[step], "step": step} for step in sorted(by_step))


def _best(folder: Path, metric: str, mode: str, count: int = 1) -> list[Cell]:
    def score(checkpoint: Checkpoint) -> float:
        return float(checkpoint.metrics.get(metric, math.nan)) * (-1 if mode == "max" else 1)

    def weights(checkpoint: Checkpoint) -> str:
        tensors = tensors_in(dict(checkpoint))
        return digest([t for t in tensors if t.is_floating_point() and t.numel() > 1])

    checkpoints = list_checkpoints(folder) if folder.exists() else []
    scored = [checkpoint for checkpoint in checkpoints if not math.isnan(score(checkpoint))]
    return [Cell(best.step, weights(best)) for best in sorted(scored, key=score)[:count]]
