"""tk-log show, compare and plot."""

import math
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import pytest
from log_support import attempt
from matplotlib.figure import Figure

from tk_log import Histogram, Image, Run
from tk_log._cli import main

NASTY = "_$\\nosuch{$\t\x1b[2J\n=1"
SHOWN = r"_$\nosuch{$\t\x1b[2J\n=1"


@pytest.fixture
def runs(tmp_path):
    for name, lr, losses in [("a", 0.1, [3, 1, 2]), ("b", 0.2, [math.nan, 5, 4])]:
        with Run(tmp_path / name, {"optimizer": {"lr": lr}, "seed": 0}) as run:
            for step, loss in enumerate(losses, 1):
                run.log(step, {"loss": loss})
            run.log(3, {f"only_{name}": 0.123456789, "note": "done"})
    return [str(tmp_path / "a"), str(tmp_path / "b")]


@pytest.fixture
def figures(monkeypatch):
    found, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (found.append(a[0]), save(*a, **k)))
    return found


def cells(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def test_show_reads_a_run_that_is_being_written(runs):
    with Run(runs[1]) as run, (run.dir / "metrics.jsonl").open("ab", buffering=0) as file:
        file.write(b'{"step": 4, "ti')
        command = [Path(sysconfig.get_path("scripts"), "tk-log"), "show", run.dir]
        rows = cells(subprocess.check_output(command, text=True, timeout=120))
    assert ["rows", "4, steps 1 to 3"] in rows
    assert ["attempts", "2"] in rows
    assert ["optimizer", '{"lr": 0.2}'] in rows
    assert rows[-4:] == [
        ["metric", "last", "least", "greatest"],
        ["loss", "4 @3", "4 @3", "5 @2"],
        ["only_b", *["0.12346 @3"] * 3],
        ["note", "done @3", "-", "-"],
    ]


def test_the_commands_take_arrays_histograms_and_images(tmp_path, capsys, figures):
    with Run(tmp_path) as run:
        run.log(1, {"loss": 1, "a": [0.5, math.nan], "b": Histogram([1, 3]), "c": Image([[0]])})
    (image,) = (tmp_path / "images").iterdir()
    shown = {"2 values: 0.5 nan", "histogram of 2 values from 1 to 3", f"images/{image.name}"}
    for command in ("show", "compare"):
        assert main([command, str(tmp_path)]) == 0
        printed = {cell for row in cells(capsys.readouterr().out) for cell in row}
        assert {f"{text} @1" for text in shown} <= printed
    assert main(["plot", str(tmp_path), "-o", str(tmp_path / "a.svg")]) == 0
    assert [axes.get_title() for axes in figures[0].axes] == ["loss"]


def test_show_gives_each_ranks_last_warning_of_the_latest_attempt(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, lines in [(0, ["old"]), (0, []), (2, ["first", "No step for 60 s.\nStack"])]:
        monkeypatch.setenv("RANK", str(rank))
        with Run(tmp_path) as run:
            for line in lines:
                run.logger.warning(line)
    assert main(["show", str(tmp_path)]) == 0
    header, (name, line) = cells(capsys.readouterr().out)[-2:]
    assert (header, name) == (["log", "last warning"], "train.rank2.log")
    assert line.endswith("WARNING tk: No step for 60 s.")


def test_compare_puts_the_configs_differences_beside_the_metrics(runs, capsys):
    assert main(["compare", *runs]) == 0
    rows = cells(capsys.readouterr().out)
    assert rows[:6] == [
        ["a", "b"],
        ["optimizer.lr", "config", "0.1", "0.2"],
        ["loss", "last", "2 @3", "4 @3"],
        ["loss", "least", "1 @2", "4 @3"],
        ["loss", "greatest", "3 @1", "5 @2"],
        ["only_a", "last", "0.12346 @3", "-"],
    ]


def _verdict(tmp_path, capsys, **runs):
    for name, rows in runs.items():
        with Run(tmp_path / name) as run:
            for step, values in rows:
                run.log(step, values)
    assert main(["compare", *(str(tmp_path / name) for name in runs)]) == 0
    return cells(capsys.readouterr().out.partition("\n\n")[2])


def test_compare_gives_the_first_step_and_key_at_which_runs_differ(tmp_path, capsys):
    rows = [(step, {"lr": 1, "loss": 1 / step, "norm": math.nan}) for step in range(1, 6)]
    last_bit = [(3, rows[2][1] | {"loss": math.nextafter(1 / 3, 1)}), (4, rows[3][1] | {"lr": 2})]
    assert _verdict(tmp_path, capsys, a=rows, b=rows[:2] + last_bit) == [
        ["a and b first differ at step 3, in 'loss'."],
        ["key", "step", "a", "b"],
        ["loss", "3", "0.3333333333333333", "0.33333333333333337"],
        ["lr", "4", "1", "2"],
    ]


def test_compare_looks_only_at_the_steps_that_both_runs_cover(tmp_path, capsys):
    rows = [(step, {"loss": [step, math.nan]}) for step in range(1, 6)]
    runs = {"a": rows[:4], "fork": rows[2:], "later": rows[4:], "gap": rows[::2]}
    lines = [line for line in _verdict(tmp_path, capsys, **runs) if line != [""]]
    assert lines[:3] == [
        ["a and fork have the same values from step 3 to step 4."],
        ["a and later have no steps in common."],
        ["a and gap first differ at step 2, in 'loss'."],
    ]
    assert lines[-1] == ["loss", "2", "[2, nan]", "-"]


def test_runs_of_the_same_name_are_told_apart(tmp_path, capsys):
    for parent in "xy":
        attempt(tmp_path / parent / "run", [])
    assert main(["compare", str(tmp_path / "x/run"), str(tmp_path / "y/run")]) == 0
    assert cells(capsys.readouterr().out) == [["x/run", "y/run"]]


def test_plot_has_a_panel_per_metric_a_line_per_run_and_marks_restarts(runs, tmp_path, figures):
    attempt(runs[0], [4, 5], {"rows": 4, "step": 3})
    attempt(runs[0], [5, 6], {"rows": 5, "step": 4})
    attempt(runs[0], [4], {"rows": 4, "step": 3})  # The restart at step 4 is history no more.
    assert main(["plot", *runs, "-o", str(tmp_path / "new/curves.png")]) == 0
    assert (tmp_path / "new/curves.png").read_bytes().startswith(b"\x89PNG")
    (figure,) = figures
    assert [axes.get_title() for axes in figure.axes] == ["loss", "only_a", "only_b"]
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["a", "b", "restart", "NaN or inf"]
    lines = figure.axes[0].get_lines()
    first, second = (line for line in lines if line.get_marker() == ".")
    assert first.get_xydata().tolist() == [[1, 3], [2, 1], [3, 2], [4, 0.5]]
    assert second.get_color() != first.get_color()
    assert {line.get_xdata()[0] for line in lines if line.get_linestyle() == ":"} == {3}
    assert [line.get_xdata()[0] for line in lines if line.get_marker() == "x"] == [1]


def test_plot_draws_the_chosen_metrics(runs, tmp_path, figures):
    assert main(["plot", *runs, "-o", str(tmp_path / "a.svg"), "-m", "loss", "--log"]) == 0
    assert [(axes.get_title(), axes.get_yscale()) for axes in figures[0].axes] == [("loss", "log")]
    assert "mathdefault" not in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())


def test_text_stays_text_in_the_terminal_and_the_plot(tmp_path, runs, capsys):
    with Run(tmp_path / NASTY, {NASTY: NASTY}) as run:
        run.log(1, {NASTY: 1, "note": NASTY})
    capsys.readouterr()
    for command in (["show"], ["compare", runs[0]]):
        assert main([*command, str(run.dir)]) == 0
        printed = capsys.readouterr().out
        assert printed.replace("\n", "").isprintable()
        assert {SHOWN, f"{SHOWN} @1"} <= {cell for row in cells(printed) for cell in row}
    assert main(["plot", str(run.dir), "-o", str(tmp_path / "a.svg")]) == 0
    texts = [element.text for element in ElementTree.parse(tmp_path / "a.svg").iter()]
    assert texts.count(SHOWN) == 2  # The panel's title and the legend.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "missing"], "missing is not a run folder"),
        (["compare", "a", "broken"], "config.json is not valid JSON"),
        (["plot", "broken", "-o", "a.png"], "nothing to plot"),
        (["plot", "a", "-o", "a.png", "-m", "los"], "No run has numbers for ['los']"),
        (["plot", "a", "-o", "a.doc"], "'doc' is not supported"),
    ],
)
@pytest.mark.usefixtures("runs")
def test_misuse_exits_2_with_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    attempt("broken", [])
    Path("broken/config.json").write_text("[" * 100_000)
    capsys.readouterr()
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_plot_without_matplotlib_names_it(runs, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["plot", *runs, "-o", "a.png"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err
