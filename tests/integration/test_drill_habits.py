"""The drill's verdict on the habits of ordinary scripts, as drill_habits.py has them."""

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
    assert "Also the same: epochs.tsv, metrics.jsonl, the metrics given to save(), the b" in output
    assert "step_time" in output.partition("Taken for times")[2]
    assert "unbroken again" not in output
    for place in (STEP_SAVE, EPOCH_SAVE):
        assert f"({place}), and killing it" in output


def test_logging_right_after_the_save_and_unfreezing_once_pass(drill):
    code, output = drill("logs after the save", "unfreezes")
    assert code == 0, output


def test_scheduler_that_is_left_out_is_noted_even_if_the_run_is_too_short_to_show_it(drill):
    code, output = drill("constant rate", "without scheduler", kills=1)
    assert code == 0, output
    assert "Note: `scheduler` (StepLR) is not restored" in output


# The habits, what the report must show of the difference, and its first cause.
FAULTS = {
    "without meters": ("`loss` in metrics.jsonl is", "`meters` (Meters) changes during training"),
    "stops at the bottom": (
        "once more changes it.\nIt ends at step 20, and the unbroken run at step 16.",
        "The loop was left early",
    ),
    "evaluates after the save": (
        "`held_out` in metrics.jsonl is missing at step",
        f"A restart from the save at {line_of('checkpoints.save(step)')} skips the work",
    ),
    "evaluates after maybe_save": (
        "`held_out` in metrics.jsonl is missing at step 14.",
        f"A restart from the save at {STEP_SAVE} skips the work",
    ),
    "only the best is lost": ("given to save() is missing at step", "A restart from the save at"),
    "evaluation draws": ("`held_out` in metrics.jsonl is", "`held_out` (Loader) changes"),
    "unseeded evaluation, times": ("not repeatable", "A generator is made without a seed, at"),
    "without table, table appends": ("epochs.tsv has 6 rows", "`table` (Table) changes"),
    "own csv": ("own.csv has 6 rows, and should have 5.", "A restart appends rows to own.csv"),
    "own best": ("best.pt holds other values.", "`best` is 1000.0 and not 10."),
    "patience object": ("`stale` in metrics.jsonl is", "`patience."),
    "sums in a variable": ("`total` in metrics.jsonl is", "`total` is 0.0 and not"),
    "queue": ("first part at step", "`queue` is reset after a restart"),
    "ends dropout": ("first part at step", "A restart changes the train or eval mode of `model`"),
    "schedules at the top": ("`scheduler`", "`optimizer` is changed once more"),
    "schedules after the save": ("`scheduler`", "`scheduler` is changed after the save at"),
    "draws at the top": ("`rng`", "`rng` is changed once more"),
    "accumulates": ("`model`", f"The call at {STEP_SAVE} came between two updates"),
    "enumerates": ("`loss` in metrics.jsonl", "`index` is 0 and not"),
    "without second": ("`model`", "`second` (Loader) changes during training"),
    "cycle": ("`model`", "`others` (cycle) replays a copy of its first pass"),
    "needs the last scores": ("UnboundLocalError", "The loop makes no step in a finished job"),
}


@pytest.mark.parametrize("habits", FAULTS)
def test_habit_that_breaks_the_promise_fails_with_its_cause(drill, habits):
    difference, cause = FAULTS[habits]
    code, output = drill(*habits.split(", "))
    assert code == 1, output
    assert difference in output
    assert f"Likely cause:\n  - {cause}" in output


def test_report_repeats_the_loaders_own_warning_of_zip(drill):
    code, output = drill("zip")
    assert code == 1, output
    assert "  - tk warned: " in output
    assert "skips the work that follows" not in output


def test_stock_dataloader_is_named(drill):
    code, output = drill("stock loader", "without loader", kills=1)
    assert code == 1, output
    assert "`loader` (DataLoader) cannot save its position" in output


def test_rows_that_differ_are_found_under_torchrun(drill):
    imports = ["torch.distributed.launcher"]
    code, output = drill("without meters", "times", launcher=torchrun(3), kills=1, imports=imports)
    assert code == 1, output
    assert "Likely cause:\n  - `meters` (Meters) changes during training" in output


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
    assert "Likely cause:\n  - `mean` (MeanMetric) changes during training" in outside.stdout
