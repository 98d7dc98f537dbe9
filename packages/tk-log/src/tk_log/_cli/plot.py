"""What `tk-log plot` draws."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from tk_log._cli.report import Series, labels, read_series
from tk_log._common.text import printable
from tk_log._format.rows import read_cuts

_MAX_PANELS = 100
_PANEL_INCHES = (4.2, 2.8)
_RESTART: dict[str, Any] = {"label": "restart", "linestyle": ":", "linewidth": 1.1}
_NOT_FINITE: dict[str, Any] = {"label": "NaN or inf", "linestyle": "", "marker": "x"}
_STYLE: Any = {
    # A "$" in a key or a folder's name is no formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-3, 5),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "0.92",
    "agg.path.chunksize": 10_000,
    "svg.fonttype": "none",
}


class _PlainLogLabels(LogFormatter):
    """The default labels are formulas, and formulas are switched off."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}" if super().__call__(x, pos) else ""


def plot(directories: Sequence[Path], output: Path, keys: Sequence[str], log_scale: bool) -> None:
    runs = [read_series(directory) for directory in directories]
    keys = _chosen(runs, keys)
    restarts = [_restarts(directory) for directory in directories]
    across = len(keys) if len(keys) <= 3 else math.ceil(math.sqrt(len(keys)))
    down = math.ceil(len(keys) / across)

    with matplotlib.rc_context(_STYLE):
        size = (_PANEL_INCHES[0] * across, _PANEL_INCHES[1] * down)
        figure = Figure(figsize=size, layout="constrained")
        for number, key in enumerate(keys):
            axes = figure.add_subplot(
                down, across, number + 1, sharex=next(iter(figure.axes), None)
            )
            _label(axes, key, log_scale, is_lowest=number + across >= len(keys))
            for index, run in enumerate(runs):
                if key in run:
                    _draw(axes, run[key], restarts[index], _line_style(index))
        _add_legend(figure, labels(directories))
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=130)


def _label(axes: Axes, key: str, log_scale: bool, is_lowest: bool) -> None:
    axes.set_title(_clipped(printable(key)))
    axes.set_xlabel("step" if is_lowest else "")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    if log_scale:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(_PlainLogLabels())
        axes.yaxis.set_minor_formatter(_PlainLogLabels())


def _add_legend(figure: Figure, runs: list[str]) -> None:
    handles = [Line2D([], [], **_line_style(index)) for index in range(len(runs))]
    names = [_clipped(name) for name in runs]
    drawn = {line.get_label() for axes in figure.axes for line in axes.get_lines()}
    for mark in (_RESTART, _NOT_FINITE):
        if mark["label"] in drawn:
            handles.append(Line2D([], [], color="0.3", **mark))
            names.append(mark["label"])
    across = max(1, int(figure.get_figwidth() / (0.8 + 0.085 * max(map(len, names)))))
    figure.set_figheight(figure.get_figheight() + 0.25 * math.ceil(len(names) / across))
    # Named afterwards: matplotlib leaves out a label that starts with an underscore.
    legend = figure.legend(
        handles, ["run"] * len(names), loc="outside upper center", ncols=across, frameon=False
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _chosen(runs: list[dict[str, Series]], asked: Sequence[str]) -> list[str]:
    numeric = dict.fromkeys(
        key
        for run in runs
        for key, series in run.items()
        if key != "step" and any(isinstance(value, int | float) for value in series.values)
    )
    if not numeric:
        raise ValueError("There is nothing to plot: no number has been logged yet.")
    if unknown := [key for key in asked if key not in numeric]:
        raise ValueError(f"No run has numbers for {unknown}; there are {list(numeric)}.")
    keys = list(asked or numeric)
    if len(keys) > _MAX_PANELS:
        raise ValueError(f"{len(keys)} metrics are over {_MAX_PANELS}; choose some with --metric.")
    return keys


def _restarts(directory: Path) -> list[int]:
    """Return the steps after which the history that stands was continued by a new attempt."""
    steps, rows = [], math.inf
    for cut in reversed(read_cuts(directory)[1:]):
        if cut.rows <= rows:
            steps.append(cut.step if cut.position.step is None else cut.position.step)
            rows = cut.rows
    return steps


def _line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", "-.")[index // 10 % 3]}


def _draw(axes: Axes, series: Series, restarts: list[int], style: dict[str, Any]) -> None:
    pairs = zip(series.steps, series.values, strict=True)
    points = np.array([pair for pair in pairs if isinstance(pair[1], int | float)], dtype=float)
    steps, values = points.reshape(-1, 2).T
    axes.plot(steps, values, marker="." if len(steps) < 30 else "", linewidth=1.3, **style)
    # A line has only a gap there, which would hide a run that diverged at its end.
    if len(broken := steps[~np.isfinite(values)]):
        top: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
        axes.plot(broken, np.ones_like(broken), color=style["color"], **top, **_NOT_FINITE)
    for step in restarts:
        axes.axvline(step, color=style["color"], zorder=1.8, **_RESTART)


def _clipped(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"
