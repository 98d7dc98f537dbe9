"""Rows and flushes that follow a save, with a kill at each instant.

`Loop` plays the Checkpointer's part. tests/integration has the real one, with real signals.
"""

import contextlib
import copy
import functools
import itertools
import os

import pytest
from log_support import attempt, history, steps, superseded_steps, warned

from tk_log import AverageMeter, Meters, Run, Table

LAST = 12


class Killed(BaseException):
    pass


class Loop:
    """One attempt, which dies at its `life`-th instant. `saved` holds checkpoints by step."""

    def __init__(self, folder, saved, life=None, config=None):
        self.run, self.meters, self.average = Run(folder, config), Meters(), AverageMeter()
        self.table = Table(folder / "table.tsv", ["step", "loss"], append=False)
        self.state = {name: getattr(self, name) for name in ("meters", "average", "run", "table")}
        self.saved, self.life, self.due = saved, life, []

    def tell(self, event, step):
        return [entry._on_checkpoint(name, event, step) for name, entry in self.state.items()]

    def restore(self, event="resume"):
        if step := max(self.saved, default=0):
            for name, entry in self.state.items():
                entry.load_state_dict(self.saved[step][name])
            self.tell(event, step)
        return step

    def instant(self):
        if self.life is not None and (life := self.life - 1) < 0:
            raise Killed
        self.life = self.life and life

    def save(self, step, event="save"):
        self.instant()
        self.tell(event, step)
        self.saved[step] = copy.deepcopy({k: v.state_dict() for k, v in self.state.items()})
        self.instant()

    def maybe_save(self, step, every=2):
        self.instant()
        if any(self.tell("step", step)):
            self.due.append(step)
        if step % every == 0:
            self.save(step)

    def finish(self, step):
        if step not in self.saved:
            self.save(step, "finish")

    def train(self, step):
        self.instant()
        self.meters.update(loss=step**2)
        self.average.update(step**3)

    def report(self, step):
        row = {**self.meters.flush(), "average": self.average.avg}
        self.average.reset()
        self.run.log(step, row)
        self.table.log({"step": step, "loss": row["loss"]})


def log_first(loop):
    for step in range(loop.restore() + 1, LAST + 1):
        loop.train(step)
        loop.report(step)
        loop.maybe_save(step)


def log_first_from_0(loop):
    for step in range(loop.restore(), LAST):
        loop.train(step)
        loop.report(step)
        loop.maybe_save(step + 1)
    loop.save(LAST)


def more_keys_at_times(loop):
    for step in range(loop.restore(), LAST):
        loop.run.log(step, {"loss": 1} | ({"accuracy": 2} if step % 4 == 0 else {}))
        loop.maybe_save(step + 1)


def save_at_the_top(loop):
    for step in range(loop.restore(), LAST):
        loop.maybe_save(step)
        loop.train(step)
        loop.report(step)


def in_epochs(loop, after_step, after_epoch):
    """As `loader.epochs`: a resume at an epoch's last batch runs what follows the inner loop."""
    step = loop.restore()
    for epoch in range(max(step - 1, 0) // 4, 3):
        while step < 4 * (epoch + 1):
            loop.train(step := step + 1)
            loop.maybe_save(step)
            after_step(step)
        after_epoch(step)


def the_readmes_loop(loop):
    in_epochs(loop, lambda step: None, loop.report)


def report_after_the_loop(loop):
    """The last step is saved only on leaving the block, and a rerun reports again."""
    for step in range(loop.restore() + 1, LAST):
        loop.train(step)
        loop.maybe_save(step)
    loop.report(LAST - 1)
    loop.finish(LAST - 1)


def evaluate_after_the_loop(loop):
    for step in range(loop.restore() + 1, LAST):
        loop.train(step)
        loop.maybe_save(step)
    loop.train(100)
    loop.report(LAST - 1)
    loop.finish(LAST - 1)


def save_first_then_evaluate(loop):
    """The evaluation uses the same meters, so a restart's first update could be its repetition."""
    for step in range(loop.restore() + 1, LAST + 1):
        loop.train(step)
        loop.maybe_save(step)
        loop.meters.update(accuracy=step)
        loop.average.update(1)
        loop.report(step)


def save_first(loop, every=1):
    for step in range(loop.restore() + 1, LAST + 1):
        loop.train(step)
        loop.maybe_save(step)
        if step % every == 0:
            loop.report(step)


def save_first_and_log_seldom(loop):
    save_first(loop, every=3)


def save_first_in_epochs(loop):
    in_epochs(loop, loop.report, lambda step: loop.run.log(step, {"accuracy": step}))


def save_epochs_then_evaluate(loop):
    """The Checkpointer counts epochs, and the rows count batches."""
    for epoch in range(loop.restore() + 1, 6):
        for step in range(10 * epoch - 9, 10 * epoch + 1, 3):
            loop.train(step)
            loop.run.log(step, {"rate": 1 / step})
        loop.save(epoch)
        loop.report(10 * epoch)


SOUND = [
    log_first,
    log_first_from_0,
    more_keys_at_times,
    save_at_the_top,
    the_readmes_loop,
    report_after_the_loop,
    evaluate_after_the_loop,
]
SAVING_FIRST = [
    save_first,
    save_first_and_log_seldom,
    save_first_in_epochs,
    save_first_then_evaluate,
    save_epochs_then_evaluate,
]


def play(script, folder, saved, life=None, config=None):
    """Return the attempt if it finished."""
    loop = Loop(folder, saved, life, config)
    try:
        with loop.run, loop.table:
            script(loop)
    except Killed:
        return None
    return loop


def results(folder):
    return history(folder), (folder / "table.tsv").read_text()


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr("tk_log._run.attempt.describe_environment", dict)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("script", SOUND + SAVING_FIRST, ids=lambda script: script.__name__)
def test_any_kill_leaves_each_row_once_unless_it_falls_before_a_late_row(tmp_path, caplog, script):
    unbroken = {}
    play(script, tmp_path / "unbroken", unbroken)
    expected, losses = results(tmp_path / "unbroken"), 0
    for life in itertools.count():
        folder, saved = tmp_path / str(life), {}
        if play(script, folder, saved, life):
            break
        restored, at_kill = max(saved, default=0), history(folder)
        caplog.clear()
        play(script, folder, saved)
        # The one instant that cannot be made good: after a save, and before its row.
        step = 10 * restored if script is save_epochs_then_evaluate else restored
        due = [row for row in expected[0] if row["step"] == step and "loss" in row]
        if script in SAVING_FIRST and due and due[0] not in at_kill:
            losses += 1
            assert steps(folder).count(step) == steps(tmp_path / "unbroken").count(step) - 1
            continue
        assert results(folder) == expected, life
        assert saved == unbroken, life
        play(script, folder, saved)  # A finished job changes nothing.
        assert results(folder) == expected, life
        assert not warned(caplog), life
    assert life > 20
    assert (0 < losses <= 6) == (script in SAVING_FIRST)


def test_a_job_that_is_killed_in_every_next_step_still_has_each_row_once(tmp_path, caplog):
    play(save_first, tmp_path / "unbroken", {})
    saved = {}
    for life in [6, 0, 1, 2] + [7, 1] * 4:
        assert not play(save_first, tmp_path / "run", saved, life)
    play(save_first, tmp_path / "run", saved)
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    assert not warned(caplog)


def test_an_earlier_checkpoint_keeps_its_own_late_row_and_no_other(tmp_path):
    saved = {}
    play(save_first, tmp_path, saved)
    assert not play(save_first, tmp_path, {4: saved[4]}, life=2)  # It dies in step 6.
    assert steps(tmp_path) == [1, 2, 3, 4, 5]
    assert superseded_steps(tmp_path) == list(range(5, 13))
    assert [row["loss"] for row in history(tmp_path)] == [1, 4, 9, 16, 25]


def test_a_signal_is_put_off_unless_the_script_has_shown_that_it_logs_first(tmp_path):
    def due(script, name, saved, life=None):
        loop = Loop(tmp_path / name, saved, life)
        del loop.state["table"]  # Its rows have no step that would show that they come first.
        with contextlib.suppress(Killed), loop.run, loop.table:
            script(loop)
        return loop.due

    def both(loop):
        for step in range(loop.restore() + 1, 9):
            loop.run.log(step, {"loss": 1})
            loop.maybe_save(step)
            if step in (3, 8):
                loop.run.log(step, {"accuracy": 1})

    assert due(log_first, "a", {}) == []
    assert due(save_first_and_log_seldom, "b", {}) == list(range(1, LAST + 1))
    assert due(both, "c", saved := {}, life=9) == [4, 5]
    assert due(both, "c", saved) == [5, 6, 7, 8]  # The journal remembers.


@pytest.mark.parametrize("disk", ["same", "lost"])
def test_a_finished_job_may_be_run_again_and_made_longer(tmp_path, caplog, disk):
    def script(loop, last):
        del loop.state["table"]  # A table's rows are not carried.
        loop.run._saved_to("s3://bucket/run")
        for step in range(loop.restore() + 1, last + 1):
            loop.train(step)
            loop.maybe_save(step, every=100)
            if step % 3 == 0:
                loop.run.log(step, loop.meters.flush())
        loop.finish(last)

    saved = {}
    for index, last in enumerate([3, 3, 6, 6]):
        folder = tmp_path / str(index if disk == "lost" else 0)
        play(functools.partial(script, last=last), folder, saved)
        expected = [{"step": 3, "loss": 14 / 3}, {"step": 6, "loss": 77 / 3}]
        assert history(folder) == expected[: last // 3]
    assert not warned(caplog)


def test_a_new_config_keeps_no_row_of_a_later_step(tmp_path):
    def seldom(loop):
        for step in range(loop.restore() + 1, 7):
            if step % 3 == 0:
                loop.run.log(step, {})
            loop.maybe_save(step)

    saved = {}
    play(log_first, tmp_path, saved, config={"log_every": 1})
    play(seldom, tmp_path, {4: saved[4]}, config={"log_every": 3})
    assert steps(tmp_path) == [1, 2, 3, 4, 6]


def test_an_update_that_follows_the_save_is_told(tmp_path, caplog):
    def script(loop):
        for step in range(loop.restore() + 1, 5):
            loop.maybe_save(step)
            loop.meters.update(loss=1)

    saved = {}
    play(script, tmp_path, saved, life=4)
    play(script, tmp_path, saved)
    (line,) = warned(caplog)
    assert "'meters' was updated after the save of step 2" in line


def test_any_number_of_late_rows_stays(tmp_path):
    def script(loop):
        for step in range(loop.restore() + 1, 3):
            loop.save(step)
            for index in range(150):
                loop.table.log({"step": step, "loss": index})

    saved = {}
    play(script, tmp_path, saved, life=2)
    play(script, tmp_path, saved)
    rows = [f"{step}\t{index}" for step in (1, 2) for index in range(150)]
    assert results(tmp_path)[1].splitlines()[1:] == rows


def test_a_fork_into_a_new_folder_is_silent_and_exact_after_kills(tmp_path, caplog):
    def forking(loop):
        if not loop.saved:
            for name, entry in loop.state.items():
                entry.load_state_dict(parent[6][name])
            loop.tell("fork", 6)
            loop.save(6)
        log_first(loop)

    parent = {}
    play(log_first, tmp_path / "parent", parent)
    for life in range(12):
        folder, saved = tmp_path / str(life), {}
        play(forking, folder, saved, life)
        play(forking, folder, saved)
        rows, table = results(tmp_path / "parent")
        header, *lines = table.splitlines(keepends=True)
        assert results(folder) == (rows[6:], "".join([header, *lines[6:]]))
        assert saved[LAST] == parent[LAST]
    assert not warned(caplog)


@pytest.mark.parametrize(("every", "rows"), [(1, 3), (10, 4), (10, 5)])
def test_without_a_checkpointer_the_steps_show_which_row_was_late(tmp_path, caplog, every, rows):
    logged = [every * number for number in range(1, 7)]
    states = attempt(tmp_path, logged[:rows])
    attempt(tmp_path, logged[3:], states[logged[1]])  # Saved just before the third row.
    assert steps(tmp_path) == logged
    assert not warned(caplog)


def test_without_a_checkpointer_what_is_not_sure_is_told(tmp_path, caplog):
    states = attempt(tmp_path / "a", [1, 2, 3, 4])
    attempt(tmp_path / "a", [9], states[2])
    assert "rows from step 3 on" in warned(caplog)[0]
