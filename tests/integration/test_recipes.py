"""Each recipe of docs/recipes.md, cut from the page: it does what it says, and passes the drill."""

import contextlib
import itertools
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from pages import RECIPES, run_command
from strictness import warnings_are_errors
from torch import nn

import forked
import tk_all as tk
from ranks import run_alone, run_ranks
from scripts import history, same_checkpoint

_, *_PARTS = re.split(r"^## (.+)\n", RECIPES.read_text("utf-8"), flags=re.MULTILINE)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
BEGINNING, BASE, *_, NOTEBOOK = SECTIONS
TRAINING = [title for title in SECTIONS if title not in (BEGINNING, NOTEBOOK)]


def code(title, language="python"):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```$", SECTIONS[title], re.M | re.DOTALL))


def title_with(word):
    [title] = [title for title in SECTIONS if word in title]
    return title


def write_script(title, folder):
    path = folder / "recipe.py"
    path.write_text(code(title) if title == NOTEBOOK else code(BEGINNING) + code(title))
    return path


def run_script(path, out):
    sys.argv = [str(path), str(out)]
    with contextlib.chdir(path.parent), warnings_are_errors():
        return runpy.run_path(str(path), run_name="__main__").get("curve")


def run_twice(path, out):
    run_script(path, out)
    run_script(path, out)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        run_alone(run_script, write_script(BASE, folder), folder / "runs/base")
    return folder / "runs/base"


class Crash(BaseException):
    pass


def run_with_crashes(script, out):
    """Each attempt saves its fifth step and ends after its seventh, so the next redoes two."""
    maybe_save = tk.Checkpointer.maybe_save

    def crashing(checkpoints, step):
        maybe_save(checkpoints, step)
        if (count := next(calls)) == 5:
            checkpoints.save(step)
        if count == 7:
            checkpoints.wait()
            raise Crash

    sys.argv = [str(script), str(out)]
    with (
        mock.patch.object(tk.Checkpointer, "maybe_save", crashing),
        warnings_are_errors(expected=["Stopped by an exception"]),
        contextlib.chdir(script.parent),
    ):
        for _ in range(100):
            calls = itertools.count(1)
            with contextlib.suppress(Crash):
                runpy.run_path(str(script), run_name="__main__")
                return


def drill_and_run(script):
    """Drill the script, and then run it in this process, where warnings are errors."""
    if "peft" in script.read_text():
        import peft  # noqa: F401  Once, and not in each attempt.
    forked.enable()
    command = [sys.executable, "-m", "tk_ckpt", "drill", "--", sys.executable, script, "{dir}"]
    result = subprocess.run(command, cwd=script.parent, capture_output=True, text=True, timeout=250)
    run_twice(script, script.parent / "out")
    run_with_crashes(script, script.parent / "crashed")
    return result


@pytest.fixture
def drilled(tmp_path, base, monkeypatch):
    """Return a function that drills a recipe, and returns the folder of an unbroken run."""
    shutil.copytree(base, tmp_path / "runs/base")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def run(word):
        result = run_alone(drill_and_run, write_script(title_with(word), tmp_path), timeout=280)
        assert result.returncode == 0, result.stdout + result.stderr
        # The restart check has run, and has raised no false alarm.
        assert "same bits" in (tmp_path / "crashed/train.log").read_text()
        assert same_checkpoint(tmp_path / "out", tmp_path / "crashed", "model", "optimizer")
        return tmp_path / "out"

    return run


def test_every_recipe_is_drilled_here():
    words = re.findall(r'drilled\("(.+?)"\)', Path(__file__).read_text())
    assert sorted({title_with(word) for word in words if "(" not in word}) == sorted(TRAINING)


def column(run, key):
    return {row["step"]: row[key] for row in history(run) if key in row}


def test_best_checkpoint_has_the_lowest_logged_loss(drilled):
    out = drilled("Evaluating")
    saved = {each.step: each.metrics["test_loss"] for each in tk.list_checkpoints(out)}
    assert saved == column(out, "test_loss")
    assert list(saved) == [5, 10, 15, 20]


def test_early_stopping_ends_three_epochs_after_the_best_and_goes_back_to_it(drilled):
    out = drilled("Early stopping")
    losses = column(out, "test_loss")
    best = min(losses, key=losses.get)
    assert max(losses) == best + 3 * 4
    assert column(out, "final_loss") == {max(losses): losses[best]}


def test_cooldown_starts_from_the_fork_and_falls_in_a_line(drilled, base):
    out = drilled("cooldown")
    assert column(out, "lr") == pytest.approx({16 + n: 0.03 * (1 - n / 10) for n in range(10)})
    first, source = tk.list_checkpoints(out)[0], tk.list_checkpoints(base)[2]
    assert first.step == source.step == 15
    torch.testing.assert_close(first["model"], source["model"], rtol=0, atol=0)


def test_rolled_back_run_equals_one_that_always_skipped(drilled, base, tmp_path, monkeypatch):
    always = drilled("Rolling back")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    run_command(code(title_with("Rolling back"), "sh"))
    rolled = tmp_path / "runs/base"
    run_alone(run_script, tmp_path / "recipe.py", rolled)
    assert same_checkpoint(always, rolled)
    assert history(always) == history(rolled)
    assert history(rolled)[:2] == history(base)[:2]
    assert history(rolled)[2:] != history(base)[2:]
    assert tk.read_checkpoint(rolled)["loader"]["epoch"] == 5  # 23 batches, and 4 in an epoch.


def failure_of(script, out):
    try:
        run_script(script, out)
    except (FloatingPointError, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def test_nan_is_traced_from_the_guard_to_its_sample_and_skipped(drilled, tmp_path):
    always = drilled("Skipping a bad batch")
    script, out = tmp_path / "recipe.py", tmp_path / "mended"
    final, text = script.read_text(), SECTIONS["Skipping a bad batch"].replace("\n", " ")
    checking = re.sub(r"loader\.skip.*", "", final)

    script.write_text(re.sub(r"if not all.*\n.*", "", checking))
    guard = run_alone(failure_of, script, out)
    assert guard.startswith(re.search(r"`(FloatingPointError.*?)`", text)[1])
    assert re.search(r"last good step is \d+", text)[0] in guard
    assert "recipes.md#skipping-a-bad-batch" in guard

    script.write_text(checking)
    step, *samples = map(int, re.findall(r"\d+", run_alone(failure_of, script, out)))
    assert len(samples) == 12
    assert 94 in samples
    assert f"here {step}," in text
    assert f"at_step={step - 1})" in final

    script.write_text(final)
    assert run_alone(failure_of, script, out) is None
    assert tk.read_checkpoint(out).step == 18
    assert same_checkpoint(always, out)


def test_ramp_halves_the_steps_of_an_epoch_twice(drilled):
    assert list(column(drilled("ramp"), "loss")) == [8, 12, 14, 16]


def test_second_loader_loses_no_batch_at_the_first_ones_epochs(drilled):
    saved = tk.read_checkpoint(drilled("Two loaders"))
    assert saved["loader"]["step"] == saved["unlabelled"]["step"] == 12
    assert (saved["unlabelled"]["epoch"], saved["unlabelled"]["batch"]) == (2, 2)


def test_unfrozen_layer_gets_only_the_later_updates(drilled):
    moments = tk.read_checkpoint(drilled("unfreezing"))["optimizer"]["state"]
    assert sorted(int(each["step"]) for each in moments.values()) == [8, 8, 16, 16]


def test_lora_checkpoint_holds_only_the_trained_adapters(drilled):
    weights = tk.read_checkpoint(drilled("LoRA"))["model"]
    assert len(weights) == 4
    assert all("lora_" in name and weight.any() for name, weight in weights.items())


def test_average_is_that_of_three_different_checkpoints(drilled):
    out = drilled("Averaging")
    biases = [each["model"]["2.bias"] for each in tk.list_checkpoints(out)[-3:]]
    average = torch.load(out / "average.pt")["2.bias"]
    torch.testing.assert_close(average, torch.stack(biases).mean(0))
    assert not any(torch.equal(average, bias) for bias in biases)


def test_predictions_from_three_ranks_are_in_dataset_order(drilled, tmp_path):
    drilled("Predictions")
    run_ranks(run_twice, 3, tmp_path / "recipe.py", tmp_path / "three")
    points = torch.randn(79, 8, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    model.load_state_dict(tk.read_checkpoint(tmp_path / "three")["model"])
    torch.testing.assert_close(torch.load(tmp_path / "three/predictions.pt"), model(points))


def test_notebook_reads_the_base_run(base, tmp_path):
    shutil.copytree(base, tmp_path / "runs/base")
    curve = run_alone(run_script, write_script(NOTEBOOK, tmp_path), "")
    assert dict(curve) == column(base, "loss")


def run_all(scripts):
    for script in scripts:
        run_twice(script, script.with_name("out"))


def test_recipes_run_on_three_ranks(tmp_path):
    # LoRA is left out only because three imports of peft are slow.
    titles = [title for title in TRAINING if "LoRA" not in title]
    scripts = []
    for number, title in enumerate(titles):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/runs").symlink_to(tmp_path / "runs")
        scripts.append(write_script(title, tmp_path / str(number)))
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/base").symlink_to(tmp_path / "0/out")
    run_ranks(run_all, 3, scripts)
    assert all(tk.read_checkpoint(script.with_name("out")).step >= 8 for script in scripts)
