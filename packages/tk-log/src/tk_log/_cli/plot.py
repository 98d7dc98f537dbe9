"""What `tk-log plot` draws."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tk_log._cli.report import Series, labels, numbers, read_series
from tk_log._common.text import printable
from tk_log._format.rows import read_cuts

_MAX_PANELS = 100
_RESTART: dict[str, Any] = {"label": "restart", "linestyle": ":", "linewidth": 1.1}
_NOT_FINITE: dict[str, Any] = {"label": "NaN or inf", "linestyle": "", "marker": "x"}


def plot(directories: Sequence[Path], output: Path, keys: Sequence[str], log_scale: bool) -> None:
    runs = [read_series(directory) for directory in directories]
    keys, restarts = _chosen(runs, keys), list(map(_restarts, directories))
    across = len(keys) if len(keys) <= 3 else math.ceil(math.sqrt(len(keys)))
    down = math.ceil(len(keys) / across)
    figure = Figure(figsize=(4.2 * across, 2.8 * down + 0.3), layout="constrained")
    for number, key in enumerate(keys):
        axes = figure.add_subplot(down, across, number + 1, sharex=next(iter(figure.axes), None))
        axes.set_title(printable(key), parse_math=False)
        axes.set(xlabel="step", yscale="log" if log_scale else "linear")
        axes.locator_params("x", nbins=6, integer=True)
        axes.grid(color="0.92")
        for index, run in enumerate(runs):
            if key in run:
                _draw(axes, run[key], restarts[index], _style(index))

    drawn = {line.get_label() for axes in figure.axes for line in axes.get_lines()}
    marks = [mark for mark in (_RESTART, _NOT_FINITE) if mark["label"] in drawn]
    styles = [*map(_style, range(len(runs))), *({"color": "0.3", **mark} for mark in marks)]
    handles = [Line2D([], [], **style) for style in styles]
    # Named afterwards: matplotlib leaves out a label that starts with an underscore.
    legend = figure.legend(handles, ["run"] * len(styles), loc="outside upper center", ncols=across)
    names = [*labels(directories), *(mark["label"] for mark in marks)]
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
    output.parent.mkdir(parents=True, exist_ok=True)
    with rc_context({"svg.fonttype": "none", "agg.path.chunksize": 10_000}):
        figure.savefig(output, dpi=130)


def _chosen(runs: list[dict[str, Series]], asked: Sequence[str]) -> list[str]:
    numeric = list({key: 0 for run in runs for key in run if key != "step" and numbers(run[key])})
    if not numeric:
        raise ValueError("There is nothing to plot: no number has been logged yet.")
    if unknown := [key for key in asked if key not in numeric]:
        raise ValueError(f"No run has numbers for {unknown}; there are {numeric}.")
    if len(keys := list(asked or numeric)) > _MAX_PANELS:
        raise ValueError(f"{len(keys)} metrics are over {_MAX_PANELS}; choose some with --metric.")
    return keys


def _restarts(directory: Path) -> list[int]:
    """Return the steps after which a new attempt went on, unless a later one went further back."""
    steps, rows = [], math.inf
    for cut in reversed(read_cuts(directory)[1:]):
        if cut.rows <= rows:
            steps.append(cut.step if cut.position.step is None else cut.position.step)
            rows = cut.rows
    return steps


def _style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}


def _draw(axes: Axes, series: Series, restarts: list[int], style: dict[str, Any]) -> None:
    steps, values = np.array(numbers(series), dtype=float).reshape(-1, 2).T
    axes.plot(steps, values, marker="." if len(steps) < 30 else "", linewidth=1.3, **style)
    # A line has only a gap there, which would hide a run that diverged at its end.
    if len(broken := steps[~np.isfinite(values)]):
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(broken, np.ones_like(broken), color=style["color"], **top, **_NOT_FINITE)
    for step in restarts:
        axes.axvline(step, color=style["color"], zorder=1.8, **_RESTART)
