"""The drill's verdict on the habits of ordinary scripts, as drill_habits.py has them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import forked
from ranks import run_alone
from scripts import torchrun

SCRIPT = Path(__file__).with_name("drill_habits.py")


@pytest.fixture
def drill(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(*habits, launcher=(sys.executable,), kills=3, imports=()):
        command = ["tk_ckpt", "drill", "--kills", kills, "--", *launcher, SCRIPT, "{dir}", *habits]
        result = forked.run([sys.executable, "-m", *command], keep=[*forked.DRILL, *imports])
        return result.returncode, result.stdout + result.stderr

    return run


def line_of(text):
    """Return the place of the script's last line that is `text`."""
    lines = [line.strip() for line in SCRIPT.read_text().splitlines()]
    return f"{SCRIPT.name}:{len(lines) - lines[::-1].index(text)}"


STEP_SAVE = line_of("checkpoints.maybe_save(step)")
EPOCH_SAVE = line_of("checkpoints.save(step, scores)")


def test_sound_script_with_step_times_passes_and_is_killed_after_each_place(drill):
    code, output = drill("times", "stops at the top", "evaluation draws", "held_out in state")
    assert code == 0, output
    assert "Also compared: epochs.tsv, metrics.jsonl, the metrics given to save()." in output
    left_out = output.partition("with no kill too: ")[2].partition("\n")[0].split(", ")
    assert {"epochs.tsv/time", "metrics.jsonl/step_time", "timer/val"} <= set(left_out)
    assert not [name for name in left_out if "time" not in name]
    for place in (STEP_SAVE, EPOCH_SAVE):
        assert f"({place}), and killing it" in output


def test_habits_that_tk_makes_exact_pass(drill):
    code, output = drill("logs after the save", "unfreezes", "seeds torch alone", "zip")
    assert code == 0, output
    assert "generators that the run never draws from: rng/numpy, rng/python" in output


def test_scheduler_that_is_left_out_is_listed_even_if_the_run_is_too_short_to_show_it(drill):
    code, output = drill("constant rate", "without scheduler", kills=1)
    assert code == 0, output
    assert "`scheduler` (StepLR)" in output.partition("no effect in this short run")[2]


def variables(output):
    """Return the names that a verdict lists as not brought back, in order."""
    return re.findall(r"^  `(.+?)`", output.partition("next step first:")[2], re.MULTILINE)


# The habits, what the report must show of the difference, and a variable that it must list.
FAULTS = {
    "without meters": ("`loss` in metrics.jsonl at step", "meters"),
    "stops at the bottom": ("It ends at step 20, and the unbroken run at step 16.", None),
    "evaluates after the save": (f"({line_of('checkpoints.save(step)')}", None),
    "evaluates after maybe_save": ("`held_out` in metrics.jsonl at step 14 is missing.", None),
    "only the best is lost": ("`held_out` in the metrics given to save() at step", None),
    "evaluation draws": ("`held_out` in metrics.jsonl at step", "held_out"),
    "without table, table appends": ("in epochs.tsv, row 6, should not be there.", "table"),
    "own csv": ("in own.csv, row 6, should not be there.", None),
    "own best": ("in best.pt differs.", "best"),
    "patience object": ("`stale` in metrics.jsonl at step", "patience"),
    "sums in a variable": ("`total` in metrics.jsonl at step", "total"),
    "queue": ("`model`: 0.weight differs.", "queue"),
    "schedules at the top": ("`scheduler`: last_epoch is", "scheduler"),
    "schedules after the save": ("`scheduler`: last_epoch is", "scheduler"),
    "draws at the top": ("`rng`: torch differs.", "scale"),
    "enumerates": ("metrics.jsonl", "index"),
    "without second": ("`model`: 0.weight differs.", "second"),
    "cycle": ("The first difference", "others"),
    "stock loader, without loader": ("The first difference", "epochs"),
    "needs the last scores": ("UnboundLocalError", None),
}
FIRST = {"without meters", "queue", "without second"}


@pytest.mark.parametrize("habits", FAULTS)
def test_habit_that_breaks_the_promise_fails_with_the_evidence(drill, habits):
    difference, variable = FAULTS[habits]
    code, output = drill(*habits.split(", "))
    assert code == 1, output
    assert difference in output.partition("FAILED")[2], output
    if variable:
        assert variable in variables(output)[: 1 if habits in FIRST else None], output


@pytest.mark.long
def test_rows_that_differ_are_found_under_torchrun(drill):
    imports = ["torch.distributed.launcher"]
    code, output = drill("without meters", "times", launcher=torchrun(3), kills=1, imports=imports)
    assert code == 1, output
    assert variables(output)[0] == "meters", output


def drills_with_torchmetrics(*cases):
    forked.enable([*forked.DRILL, "torchmetrics"])
    command = [sys.executable, "-m", "tk_ckpt", "drill", "--", sys.executable, SCRIPT, "{dir}"]
    return [
        subprocess.run(
            [*command, "torchmetrics", case], capture_output=True, text=True, timeout=140
        )
        for case in cases
    ]


def test_torchmetrics_must_be_in_state(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    inside, outside = run_alone(drills_with_torchmetrics, "with mean", "without mean", timeout=280)
    assert inside.returncode == 0, inside.stdout + inside.stderr
    assert outside.returncode == 1, outside.stdout + outside.stderr
    assert variables(outside.stdout)[0] == "mean", outside.stdout
