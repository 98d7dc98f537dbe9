"""Run, Table and Meters with the real Checkpointer: real kills, signals, rollbacks and forks."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

import tk_all as tk
from ranks import outcomes, run_ranks
from tk_ckpt._cli import main as tk_ckpt

LAST = 12


def _train(folder, stop=(None, None, None), source=None, last=LAST, save_first=True):
    """Save, then log. `stop` is a signal, the step at which it comes, and the place in the step."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    run, meters = tk.Run(folder, sinks=["tensorboard"] * (not dist.is_initialized())), tk.Meters()
    table = tk.Table(folder / "steps.tsv", ["step", "loss"], append=False)
    state = {"meters": meters, "logs": {"table": table}, "run": run, "weight": torch.zeros(())}

    def instant(place):
        if (step, place) == stop[1:]:
            checkpoints.wait()
            if dist.is_initialized():
                dist.barrier()
            os.kill(os.getpid(), stop[0])

    with (
        run,
        table,
        tk.Checkpointer(folder / "checkpoints", state, every_steps=2, keep=None) as checkpoints,
    ):
        first = checkpoints.fork(source) if source else checkpoints.restore()
        for step in range(first + 1, last + 1):
            state["weight"] += step
            meters.update(loss=state["weight"] * (rank + 1))
            instant("training")
            if save_first:
                checkpoints.maybe_save(step)
            instant("evaluating")
            row = meters.flush()
            run.log(step, row | {"sample": tk.Image([[step]])})
            if rank == 0:
                table.log({"step": step, **row})
            if not save_first:
                checkpoints.maybe_save(step)
        return {name: entry.state_dict() for name, entry in [("run", run), ("table", table)]}


def attempt(size, *arguments):
    ended = outcomes(_train, size, *arguments, backend="gloo" if size > 1 else None)
    assert size > 1 or not ended[0].error, ended[0].error  # A rank may see another being killed.
    return {outcome.exit_code for outcome in ended}


def assert_rows(folder, size, steps):
    losses = [step * (step + 1) / 2 * (size + 1) / 2 for step in steps]
    rows = tk.read_metrics(folder)
    assert [(row["step"], row["loss"]) for row in rows] == list(zip(steps, losses, strict=True))
    assert sorted(folder.glob("images/*")) == [folder / row["sample"]["$image"] for row in rows]
    lines = (folder / "steps.tsv").read_text().splitlines()[1:]
    assert lines == [f"{step}\t{loss}" for step, loss in zip(steps, losses, strict=True)]


def warnings_in(folder):
    lines = [line for path in folder.glob("*.log") for line in path.read_text().splitlines()]
    return [line for line in lines if " WARNING " in line and "SIGTERM" not in line]


@pytest.mark.parametrize("size", [1, 3])
def test_logging_after_the_save_gives_each_row_once_through_kills_and_sigterm(tmp_path, size):
    assert -signal.SIGKILL in attempt(size, tmp_path, (signal.SIGKILL, 3, "training"))
    assert -signal.SIGKILL in attempt(size, tmp_path, (signal.SIGKILL, 6, "training"))
    assert attempt(size, tmp_path, (signal.SIGTERM, 7, "training")) == {143}
    states = run_ranks(_train, size, tmp_path, backend="gloo" if size > 1 else None)
    assert_rows(tmp_path, size, range(1, LAST + 1))
    assert [state["run"] for state in states] == [{"rows": LAST, "step": LAST}] * size
    assert not warnings_in(tmp_path)


def test_a_kill_between_the_save_and_the_row_loses_that_row_alone(tmp_path):
    attempt(1, tmp_path, (signal.SIGKILL, 6, "evaluating"))
    assert attempt(1, tmp_path) == {0}
    assert [row["step"] for row in tk.read_metrics(tmp_path)] == [1, 2, 3, 4, 5, *range(7, 13)]


def test_sigterm_at_the_first_step_keeps_the_row_that_follows_its_save(tmp_path):
    assert attempt(1, tmp_path, (signal.SIGTERM, 1, "training")) == {143}
    assert attempt(1, tmp_path) == {0}
    assert_rows(tmp_path, 1, range(1, LAST + 1))


def _epochs(folder, checkpoints, epochs):
    run, meters, loader = tk.Run(folder), tk.Meters(), tk.Loader(range(9), 3)
    state = {"run": run, "meters": meters, "loader": loader}
    with run, tk.Checkpointer(checkpoints, state) as checkpoints:
        checkpoints.restore()
        for epoch in loader.epochs(epochs):
            for _ in loader:
                meters.update(loss=loader.step)
                checkpoints.maybe_save(loader.step)
            meters.update(accuracy=epoch)
            run.log(loader.step, meters.flush())
        run.log(loader.step, {"test": 1})


@pytest.mark.parametrize(("size", "disk"), [(1, "kept"), (1, "lost"), (3, "lost")])
def test_a_finished_job_has_each_row_once_when_run_again_or_made_longer(tmp_path, size, disk):
    rows = [{"step": 3 * n + 3, "time": 0, "loss": 3 * n + 2, "accuracy": n} for n in range(3)]
    tests = [{"step": step, "time": 0, "test": 1} for step in (6, 9)]
    expected = {2: [*rows[:2], tests[0]], 3: [*rows[:2], tests[0], rows[2], tests[1]]}
    for index, epochs in enumerate([2, 2, 3]):
        folder = tmp_path / str(index) if disk == "lost" else tmp_path
        arguments = folder, tmp_path / "checkpoints", epochs
        run_ranks(_epochs, size, *arguments, backend="gloo" if size > 1 else None)
        assert [row | {"time": 0} for row in tk.read_metrics(folder)] == expected[epochs]
        assert not warnings_in(folder)


def test_the_rows_follow_a_rollback(tmp_path):
    attempt(1, tmp_path)
    assert tk_ckpt(["rollback", str(tmp_path / "checkpoints"), "4"]) == 0
    attempt(1, tmp_path, (signal.SIGKILL, 5, "evaluating"))  # Before it logs anything.
    assert_rows(tmp_path, 1, range(1, 5))
    assert attempt(1, tmp_path) == {0}
    assert_rows(tmp_path, 1, range(1, LAST + 1))


@pytest.mark.parametrize("size", [1, 3])
def test_a_fork_starts_cleanly_is_exact_after_kills_and_names_its_source(tmp_path, size):
    source, fork = tmp_path / "source", tmp_path / "fork"
    assert attempt(size, source, (None,) * 3, None, 4, False) == {0}
    for step in (5, 8):
        attempt(size, fork, (signal.SIGKILL, step, "training"), source, LAST, False)
    assert attempt(size, fork, (None,) * 3, source, LAST, False) == {0}
    assert_rows(source, size, range(1, 5))
    assert_rows(fork, size, range(5, LAST + 1))
    assert f"Forked from {source}" in (fork / "train.log").read_text()
    assert not warnings_in(fork)
