"""The least use of each package and of each extra. These run inside an installed environment."""

import contextlib
import importlib
import io
import runpy
import sys
from pathlib import Path

import torch

ROWS = [{"x": 1}, {"x": 2}]


def command(*words):
    """Run a Python script as its command would, and return what it printed."""
    sys.argv, printed = list(words), io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise RuntimeError(printed.getvalue()) from None
    return printed.getvalue()


def seeds(tk):
    assert tk.seed_everything(3) == 3


def collectives(tk):
    assert (tk.init().size, tk.all_reduce(2)) == (1, 2)


def loader(tk):
    assert [batch.tolist() for batch in tk.Loader(range(3), 2)] == [[0, 1], [2]]


def optimizer_of_timm(tk):
    assert type(tk.build_optimizer(torch.nn.Linear(1, 1), {"name": "lion"})).__name__ == "Lion"


def rows(tk, *sinks):
    with tk.Run("run", sinks=sinks) as run:
        run.log(1, {"x": 2})
    assert [row["x"] for row in tk.read_metrics("run")] == [2]


def checkpoint(tk, place="checkpoints"):
    with tk.Checkpointer(place, {"x": 1}) as checkpoints:
        checkpoints.save(5)
    assert tk.read_checkpoint(place)["x"] == 1


def shards(tk, path):
    assert list(tk.Files(path, cache="cache")) == ROWS


def images(tk):
    with tk.Run("pictures") as run:
        run.log(1, {"black": tk.Image(torch.zeros(3, 4, 4))})
    [image] = Path("pictures/images").iterdir()
    assert image.read_bytes().startswith(b"\x89PNG")


def plot(tk):
    rows(tk)
    command("bin/tk-log", "plot", "run", "-o", "curves.svg")
    assert "<svg" in Path("curves.svg").read_text()


def tensorboard(tk):
    rows(tk, "tensorboard")
    [events] = Path("run/tensorboard").glob("events.*")
    assert torch.tensor(2.0).numpy().tobytes() in events.read_bytes()


def wandb(tk):
    rows(tk, "wandb")
    assert list(Path("run/wandb").glob("offline-run-*/*.wandb"))


def edit_of_common(tk):
    assert importlib.import_module(f"{tk.__name__}._common").EDITED


def use(package, feature, *args):
    """Return None if the feature works, or else the message that its user gets."""
    tk = importlib.import_module(package.replace("-", "_"))
    assert Path(tk.__file__).is_relative_to(Path.cwd())
    try:
        feature(tk, *args)
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None
