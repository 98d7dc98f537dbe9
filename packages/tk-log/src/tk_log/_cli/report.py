"""What `tk-log show` and `tk-log compare` print."""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from tk_log._base.files import read_file, read_json
from tk_log._base.secrets import mask
from tk_log._base.text import brief, columns
from tk_log._common.text import printable, shortened
from tk_log._format import folder
from tk_log._format.config import differences, plain_config, to_json
from tk_log._format.media import histogram_of, image_file
from tk_log._format.rows import read_metrics

Series = list[tuple[int, Any]]  # The steps and values of one key.

_STATISTICS = ("last", "least", "greatest")
_WARNING = re.compile(rb"^[\d-]+ [\d:,]+ (?:WARNING|ERROR|CRITICAL) .*", re.MULTILINE)


def read_series(directory: Path) -> dict[str, Series]:
    """Return each key's values. The key "step" has one for every row."""
    found = defaultdict(list)
    for row in read_metrics(directory):
        for key, value in row.items():
            found[key].append((row["step"], value))
    return {key: series for key, series in found.items() if key != "time"}


def numbers(series: Series) -> Series:
    return [point for point in series if isinstance(point[1], int | float)]


def labels(directories: Sequence[Path]) -> list[str]:
    """Return the runs' paths from the folder that holds them all."""
    paths = [directory.resolve() for directory in directories]
    root = os.path.commonpath([path.parent for path in paths])
    return [printable(str(path.relative_to(root))) for path in paths]


def show(directory: Path) -> str:
    series = read_series(directory)
    steps = series.pop("step", [])
    environment = read_json(directory / folder.ENVIRONMENT)
    facts = {
        "run": directory,
        "rows": f"{len(steps)}, steps {steps[0][0]} to {steps[-1][0]}" if steps else 0,
        "attempts": folder.read_identity(directory).get("attempts"),
        **{key: environment.get(key) for key in ("command", "device", "world_size", "git")},
    }
    config = ([k, to_json(v)] for k, v in _config(directory).items())
    tables = [
        [[key, mask(str(value))] for key, value in facts.items() if value is not None],
        [["config", ""], *config],
        [["metric", *_STATISTICS], *([key, *_summary(series[key])] for key in series)],
        [["log", "last warning"], *_last_warnings(directory)],
    ]
    return "\n\n".join(columns(table) for table in tables if len(table) > 1)


def _last_warnings(directory: Path) -> list[list[str]]:
    """Return the newest warning or error of each rank's latest attempt, for up to ten ranks."""
    found = []
    for path in directory.glob("train*.log"):
        attempt = read_file(path).rpartition(b" INFO tk.log: Rank ")[2]
        if lines := _WARNING.findall(attempt):
            found.append((mask(lines[-1].decode(errors="replace"))[:300], path.name))
    return [[name, line] for line, name in sorted(found)[-10:]]


def compare(directories: Sequence[Path]) -> str:
    runs, names = list(map(read_series, directories)), labels(directories)
    rows = [["", "", *names]]
    for key, values in differences(list(map(_config, directories))).items():
        rows.append([key, "config", *values])
    for key in dict.fromkeys(key for run in runs for key in run if key != "step"):
        cells = zip(_STATISTICS, *(_summary(run.get(key, [])) for run in runs), strict=True)
        rows += ([key, *row] for row in cells if set(row[1:]) != {"-"})
    others = (index for index in range(1, len(runs)) if runs[0] and runs[index])
    verdicts = [_first_differences(runs[0], runs[n], [names[0], names[n]]) for n in others]
    return "\n\n".join([columns(rows), *verdicts])


def _first_differences(one: dict[str, Series], other: dict[str, Series], names: list[str]) -> str:
    """Say where each key first differs, in the steps that both runs cover."""
    low = max(min(run["step"])[0] for run in (one, other))
    high = min(max(run["step"])[0] for run in (one, other))
    found, title = [], " and ".join(names)
    if low > high:
        return f"{title} have no steps in common."
    for key in (key for key in one | other if key != "step"):
        # As text, NaN equals itself and every bit of a float shows.
        sides = (sorted(run.get(key, []), key=itemgetter(0)) for run in (one, other))
        texts = ([(s, repr(value)) for s, value in side if low <= s <= high] for side in sides)
        pairs = itertools.zip_longest(*texts, fillvalue=(math.inf, ""))
        if pair := next((pair for pair in pairs if pair[0] != pair[1]), None):
            step = min(pair)[0]
            found.append((step, key, [shortened(text) if s == step else "-" for s, text in pair]))
    if not found:
        return f"{title} have the same values from step {low} to step {high}."
    found.sort(key=itemgetter(0))
    table = columns([["key", "step", *names], *([key, str(s), *cells] for s, key, cells in found)])
    return f"{title} first differ at step {found[0][0]}, in {found[0][1]!r}.\n{table}"


def _config(directory: Path) -> dict[str, Any]:
    return plain_config(read_json(directory / folder.CONFIG))  # Release 0.2.0 stored secrets.


def _summary(series: Series) -> list[str]:
    """Return the last, the least and the greatest value, each with its step."""
    ordered = [point for point in numbers(series) if point[1] == point[1]]  # Not NaN.
    points = series[-1:] + [pick(ordered, key=itemgetter(1)) for pick in (min, max) if ordered]
    return [*(f"{_short(value)} @{step}" for step, value in points), "-", "-", "-"][:3]


def _short(value: Any) -> str:
    if name := image_file(value):
        return printable(name)
    if histogram := histogram_of(value):
        counts, edges = histogram
        return f"histogram of {sum(counts)} values from {brief(edges[0])} to {brief(edges[-1])}"
    if isinstance(value, list):
        value = f"{len(value)} values: {' '.join(map(brief, value[:30]))}"
    return text if len(text := brief(value)) <= 60 else f"{text[:57]}..."
