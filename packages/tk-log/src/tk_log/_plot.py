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

from tk_log._history import read_cuts
from tk_log._report import Series, labels, read_series
from tk_log._values import printable

_MAX_PANELS = 100
_PANEL_INCHES = (4.2, 2.8)
_RESTART: dict[str, Any] = {"linestyle": ":", "linewidth": 1.1}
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


def plot(directories: Sequence[Path], output: Path, keys: Sequence[str], log_scale: bool) -> None:
    runs = [read_series(directory) for directory in directories]
    keys = _chosen(runs, keys)
    restarts = [_restarts(directory) for directory in directories]
    across = min(len(keys), 3 if len(keys) > 4 else 2) if len(keys) <= 9 else math.isqrt(len(keys))
    down = math.ceil(len(keys) / across)

    with matplotlib.rc_context(_STYLE):
        handles = [Line2D([], [], **_line_style(index)) for index in range(len(runs))]
        names = [_clipped(label) for label in labels(directories)]
        if any(restarts):
            handles.append(Line2D([], [], color="0.3", **_RESTART))
            names.append("restart")
        width = _PANEL_INCHES[0] * across
        per_row = max(1, int(width / (0.8 + 0.085 * max(map(len, names)))))
        height = _PANEL_INCHES[1] * down + 0.25 * math.ceil(len(names) / per_row)

        figure = Figure(figsize=(width, height), layout="constrained")
        panels: list[Axes] = []
        for number, key in enumerate(keys):
            axes = figure.add_subplot(down, across, number + 1, sharex=next(iter(panels), None))
            panels.append(axes)
            axes.set_title(_clipped(printable(key)))
            axes.set_yscale("log" if log_scale else "linear")
            if log_scale:  # The default labels are formulas.
                axes.yaxis.set_major_formatter("{x:g}")
                axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            if number + across >= len(keys):
                axes.set_xlabel("step")
            for index, run in enumerate(runs):
                if key in run:
                    _draw(axes, run[key], restarts[index], _line_style(index))

        # Labelled afterwards: matplotlib leaves out a label that starts with an underscore.
        legend = figure.legend(
            handles, ["run"] * len(names), loc="outside upper center", ncols=per_row, frameon=False
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output, dpi=130)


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
        edge = axes.get_xaxis_transform()
        axes.plot(
            broken, np.ones_like(broken), "x", color=style["color"], transform=edge, clip_on=False
        )
    for step in restarts:
        axes.axvline(step, color=style["color"], zorder=1.8, **_RESTART)


def _clipped(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"
