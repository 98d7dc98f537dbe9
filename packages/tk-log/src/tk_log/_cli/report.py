"""What `tk-log show` and `tk-log compare` print."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tk_log._base.files import read_file, read_json
from tk_log._base.secrets import mask
from tk_log._base.text import brief, columns
from tk_log._common.text import printable, shortened
from tk_log._format import folder
from tk_log._format.config import differences, plain_config
from tk_log._format.media import IMAGE, histogram_of, image_name
from tk_log._format.rows import iter_rows


@dataclasses.dataclass
class Series:
    """The values of one key, and their steps."""

    steps: list[int] = dataclasses.field(default_factory=list)
    values: list[Any] = dataclasses.field(default_factory=list)

    def summary(self) -> list[str]:
        """Return the last, the least and the greatest value, each with its step."""
        numbers = [v for v in self.values if isinstance(v, int | float) and v == v]
        extremes = [self.values.index(pick(numbers)) for pick in (min, max) if numbers]
        cells = [f"{_short(self.values[i])} @{self.steps[i]}" for i in (-1, *extremes)]
        return [*cells, "-", "-"][:3]

    def by_step(self) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for step, value in zip(self.steps, self.values, strict=True):
            found.setdefault(step, []).append(value)
        return found


def read_series(directory: Path) -> dict[str, Series]:
    """Return each key's values. The key "step" has one for every row."""
    found: dict[str, Series] = {}
    for row in iter_rows(directory):
        step = row["step"]
        for key, value in row.items():
            series = found.get(key) or found.setdefault(key, Series())
            series.steps.append(step)
            series.values.append(value)
    found.pop("time", None)
    return found


def labels(directories: Sequence[Path]) -> list[str]:
    """Return the shortest ends of the paths that tell the runs apart."""
    paths = [directory.resolve().parts for directory in directories]
    length = 1
    while len({path[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [printable(str(Path(*path[-length:]))) for path in paths]


def show(directory: Path) -> str:
    series = read_series(directory)
    steps = series.pop("step", Series()).steps
    environment = read_json(directory / folder.ENVIRONMENT)
    facts = {
        "run": directory,
        "rows": f"{len(steps)}, steps {steps[0]} to {steps[-1]}" if steps else 0,
        "attempts": folder.read_identity(directory).get("attempts"),
        **{key: environment.get(key) for key in ("command", "device", "world_size")},
    }
    if isinstance(git := environment.get("git"), dict):
        facts["commit"] = f"{git.get('commit')}{' (dirty)' if git.get('dirty') else ''}"
    config = [
        [key, json.dumps(value, ensure_ascii=False)] for key, value in _config(directory).items()
    ]
    return _blocks(
        [[key, mask(str(value))] for key, value in facts.items() if value is not None],
        [["config", ""], *config],
        [["metric", *_STATISTICS], *([key, *values.summary()] for key, values in series.items())],
        [["log", "last warning"], *_last_warnings(directory)],
    )


def _last_warnings(directory: Path) -> list[list[str]]:
    """Return the newest warning or error of each rank's latest attempt, for up to ten ranks."""
    found = []
    for path in directory.glob("train*.log"):
        attempt = read_file(path).rpartition(b" INFO tk.log: Rank ")[2]
        if lines := _WARNING.findall(attempt):
            found.append((mask(lines[-1].decode(errors="replace"))[:300], path.name))
    return [[name, line] for line, name in sorted(found)[-10:]]


def compare(directories: Sequence[Path]) -> str:
    runs, names = [read_series(directory) for directory in directories], labels(directories)
    summaries = [{key: run[key].summary() for key in run if key != "step"} for run in runs]
    configs = [_config(directory) for directory in directories]
    rows = [["", "", *names]]
    rows += [[key, "config", *values] for key, values in differences(configs).items()]
    for key in dict.fromkeys(key for summary in summaries for key in summary):
        for index, statistic in enumerate(_STATISTICS):
            cells = [summary[key][index] if key in summary else "-" for summary in summaries]
            if set(cells) != {"-"}:
                rows.append([key, statistic, *cells])
    others = zip(runs[1:], names[1:], strict=True)
    verdicts = [_first_differences(runs[0], run, [names[0], name]) for run, name in others]
    return "\n\n".join(filter(None, [columns(rows), *verdicts]))


def _first_differences(one: dict[str, Series], other: dict[str, Series], names: list[str]) -> str:
    """Say where each key first differs, in the steps that both runs cover."""
    if not (one and other):
        return ""
    low = max(min(run["step"].steps) for run in (one, other))
    high = min(max(run["step"].steps) for run in (one, other))
    found, title = [], " and ".join(names)
    for key in (key for key in one | other if key != "step"):
        ours, theirs = (run.get(key, Series()).by_step() for run in (one, other))
        for step in sorted(step for step in ours | theirs if low <= step <= high):
            pair = ours.get(step, []), theirs.get(step, [])
            if pair[0] != pair[1] and repr(pair[0]) != repr(pair[1]):  # The second is for NaN.
                found.append((step, key, [shortened(repr(each)[1:-1]) or "-" for each in pair]))
                break
    if low > high:
        return f"{title} have no steps in common."
    if not found:
        return f"{title} have the same values from step {low} to step {high}."
    found.sort(key=lambda difference: difference[0])
    table = columns([["key", "step", *names], *([key, str(s), *cells] for s, key, cells in found)])
    return f"{title} first differ at step {found[0][0]}, in {found[0][1]!r}.\n{table}"


def _config(directory: Path) -> dict[str, Any]:
    return plain_config(read_json(directory / folder.CONFIG))  # Release 0.2.0 stored secrets.


_STATISTICS = ("last", "least", "greatest")
_WARNING = re.compile(rb"^[\d-]+ [\d:,]+ (?:WARNING|ERROR|CRITICAL) .*", re.MULTILINE)


def _blocks(*tables: list[list[str]]) -> str:
    return "\n\n".join(columns(table) for table in tables if len(table) > 1)


def _short(value: object) -> str:
    if isinstance(value, dict) and image_name(value):
        return printable(value[IMAGE])
    if histogram := histogram_of(value):
        counts, edges = histogram
        text = f"histogram of {sum(counts)} values from {brief(edges[0])} to {brief(edges[-1])}"
    elif isinstance(value, list):
        text = f"{len(value)} values: {' '.join(map(brief, value[:30]))}"
    else:
        text = brief(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
