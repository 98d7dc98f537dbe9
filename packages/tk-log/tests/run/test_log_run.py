"""What a Run accepts, writes and refuses."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from log_support import attempt, history, python, second_job, steps, strict_rows, superseded_steps

from ranks import run_ranks
from tk_log import Run, Table, read_metrics


def test_a_new_run_has_its_four_files_and_no_rows(tmp_path):
    with Run(tmp_path / "a/b") as run:
        assert run.dir == tmp_path / "a/b"
        names = {path.name for path in run.dir.iterdir()}
        assert names >= {"config.json", "environment.json", "train.log", "metrics.jsonl"}
        assert read_metrics(run.dir) == []


def test_a_row_has_the_step_the_time_and_plain_values(tmp_path):
    values = {
        "tensor": torch.tensor([0.5], requires_grad=True),
        "half": torch.tensor(2, dtype=torch.bfloat16),
        "count": np.int64(3),
        "array": np.array([0.25], np.float32),
        "flag": np.bool_(True),
        "text": np.str_("a"),
        "none": None,
    }
    before = time.time()
    with Run(tmp_path) as run:
        run.log(torch.tensor(7), values)
        (row,) = read_metrics(tmp_path)
    assert list(row) == ["step", "time", *values]
    assert before <= row.pop("time") <= time.time()
    assert repr(list(row.values())) == "[7, 0.5, 2.0, 3, 0.25, True, 'a', None]"


def test_any_numbers_and_text_come_back_as_they_were_from_strict_json(tmp_path_factory):
    tricky = st.sampled_from(["NaN", "inf", "$float", '{"$float": "nan"}', "\ud800", "\u2028\r"])
    text = st.text() | tricky
    keys = text.filter(lambda key: key not in ("step", "time"))
    folder = tmp_path_factory.mktemp("run")

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(st.dictionaries(keys, st.floats() | st.integers() | text | st.just(math.nan)))
    def check(values):
        run.log(1, values)
        assert repr(history(folder)[-1]) == repr({"step": 1, **values})

    with Run(folder) as run:
        check()
    assert len(strict_rows(folder / "metrics.jsonl")) == run.state_dict()["rows"]


@pytest.mark.parametrize(
    ("step", "values", "message"),
    [
        (2, {"a": 1, "bad": object()}, "'bad' is of type object"),
        (2, {"bad": {1, 2}}, "'bad' is of type set"),
        (2, {"bad": [1, [2]]}, r"'bad\[1\]' is of type list"),
        (2, {"bad": [1, "a"]}, "'bad' holds text or None"),
        (2, {"bad": torch.zeros(10_001)}, r"'bad' has shape \(10001,\).*Histogram"),
        (2, {"bad": np.timedelta64(5, "ns")}, "'bad' is of type timedelta64"),
        (2, {"bad": np.zeros(2, "datetime64[ns]")}, "'bad' is of type ndarray"),
        (2, {"bad": 1j}, "'bad' is of type complex"),
        (2, {"bad": torch.zeros(2, 3)}, r"'bad' has shape \(2, 3\)"),
        (2, {"bad": np.zeros(0)}, r"'bad' has shape \(0,\)"),
        (2, {"step": 3}, "'step'"),
        (2, {"time": 3}, "'time'"),
        (2, {5: 1}, "key 5"),
        (2, 0.5, "must map names"),
        (2.5, {"a": 1}, "step must be an integer"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing(tmp_path, step, values, message):
    attempt(tmp_path, [1, 2, 3])
    with Run(tmp_path) as run:
        with pytest.raises((TypeError, ValueError), match=message):
            run.log(step, values)
        assert run.state_dict()["rows"] == 0
    assert steps(tmp_path) == [1, 2, 3]


def test_a_closed_run_refuses_rows_but_still_has_its_state(tmp_path):
    with Run(tmp_path) as run:
        run.log(4, {})
    with pytest.raises(RuntimeError, match="closed"):
        run.log(5, {})
    assert run.state_dict() == {"rows": 1, "step": 4}


def test_changing_the_working_directory_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Run("run") as run:
        monkeypatch.chdir("/")
        run.log(1, {})
        run.logger.info("still here")
    assert steps(tmp_path / "run") == [1]
    assert "still here" in (tmp_path / "run/train.log").read_text()


def test_reading_a_folder_that_is_no_run_names_it(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{tmp_path} is not a run folder"):
        read_metrics(tmp_path)


def test_a_second_live_job_is_refused_and_changes_nothing(tmp_path):
    with Run(tmp_path / "run", {"lr": 1}) as run:
        run.log(1, {})
        before = {path: path.read_bytes() for path in run.dir.glob("[!.]*")}
        assert "Another live job" in second_job(tmp_path).stderr
        assert {path: path.read_bytes() for path in run.dir.glob("[!.]*")} == before
    assert python(tmp_path, "from tk_log import Run; Run('run')").returncode == 0


def test_a_second_run_in_one_process_takes_the_folder_over(tmp_path):
    first = Run(tmp_path)
    first.log(1, {})
    with Run(tmp_path) as second:
        second.log(2, {})
        second.logger.info("said once")
        with pytest.raises(RuntimeError, match="closed"):
            first.log(2, {})
    assert (tmp_path / "train.log").read_text().count("said once") == 1


def test_forked_workers_neither_write_twice_nor_keep_the_folder_locked(tmp_path):
    source = """
        import os, signal, sys, time
        from tk_log import Run, Table
        with Run("run") as run, Table("table.tsv", ["a"]) as table:
            run.log(1, {})
            run.logger.info("said once")
            table.log({"a": 1})
            if os.fork() == 0:
                sys.exit()  # Runs every exit handler, and flushes every buffer.
            os.wait()
            run.log(2, {})
            if (orphan := os.fork()) == 0:
                os.close(1), os.close(2)
                time.sleep(60)
                os._exit(0)
            print(orphan, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
    """
    orphan = int(python(tmp_path, source).stdout)
    try:
        attempt(tmp_path / "run", [3])
    finally:
        os.kill(orphan, signal.SIGKILL)
    assert steps(tmp_path / "run") == [1, 2, 3]
    log = (tmp_path / "run/train.log").read_text()
    assert log.count("said once") == 1
    assert "SystemExit" not in log
    assert (tmp_path / "table.tsv").read_text() == "a\n1\n"


def _log_on_ranks(folder, everywhere):
    dist.barrier()
    calls = []
    with Run(folder, {"lr": 1}, sinks=[lambda step, values: calls.append(step)]) as run:
        run.logger.info("hello from %d", dist.get_rank())
        for step in (1, 2) if everywhere or dist.get_rank() == 0 else ():
            run.log(step, {"rank": dist.get_rank()})
        return run.dir, run.state_dict(), calls


@pytest.mark.parametrize("everywhere", [True, False])
def test_four_ranks_make_one_folder_that_resumes_on_any_world_size(tmp_path, everywhere):
    folder = tmp_path / "missing/run"
    dirs, states, calls = zip(*run_ranks(_log_on_ranks, 4, folder, everywhere), strict=True)
    assert set(dirs) == set((tmp_path / "missing").iterdir()) == {folder}
    assert history(folder) == [{"step": 1, "rank": 0}, {"step": 2, "rank": 0}]
    assert calls == ([1, 2], [], [], [])
    assert json.loads((folder / "environment.json").read_text())["world_size"] == 4
    for rank, name in enumerate(["train.log", *(f"train.rank{n}.log" for n in (1, 2, 3))]):
        said = [line for line in (folder / name).read_text().splitlines() if "hello" in line]
        assert [line[-6:] for line in said] == [f"from {rank}"]
    if everywhere:
        assert all(state == states[0] for state in states)
    with Run(folder) as run:
        assert [run.reshard_state(states, rank, 5) for rank in range(5)] == [states[0]] * 5


def test_the_environment_has_the_command_and_the_commit_but_no_variables(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    def environment():
        variables = {**os.environ, "SERVICE_TOKEN": "hunter2"}
        python(tmp_path, "import tk_log; tk_log.Run('run')", "a b", "$(x);", b"\xff", env=variables)
        text = (tmp_path / "run/environment.json").read_text()
        assert "hunter2" not in text
        return json.loads(text)

    git("init", "-q")
    (tmp_path / "model.py").write_text("1")
    git("add", "model.py")
    git("commit", "-qm", "First")
    found = environment()
    assert found["git"] == {"commit": git("rev-parse", "HEAD").strip(), "dirty": False}
    assert found["command"] == f"{sys.executable} {tmp_path}/script.py 'a b' '$(x);' '\udcff'"
    assert found["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert (found["device"], found["world_size"]) == ("cpu", 1)
    (tmp_path / "model.py").write_text("2")
    assert environment()["git"]["dirty"] is True


def test_a_run_needs_no_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    attempt(tmp_path, [1])
    assert json.loads((tmp_path / "environment.json").read_text())["git"] is None


def test_a_folder_of_format_1_opens_and_resumes(tmp_path, caplog):
    folder = shutil.copytree(Path(__file__).parents[1] / "format/run-format-1", tmp_path / "run")
    assert repr(history(folder)) == repr(
        [
            {"step": 1, "loss": 2.5, "note": "NaN"},
            {"step": 2, "loss": math.nan},
            {"step": 2, "accuracy": 0.5},
            {"step": 3, "loss": -math.inf},
        ]
    )
    # This state is from the first attempt, whose row at step 4 the second one replaced.
    attempt(folder, [5], {"rows": 5, "step": 4}, {"lr": 0.1, "model": {"depth": 2}})
    assert [(row["step"], row.get("loss")) for row in history(folder)[3:]] == [
        (3, 1.5),
        (4, 1.25),
        (5, 0.625),
    ]
    assert superseded_steps(folder) == [3, 4, 3]
    with Table(folder / "epochs.tsv", ["epoch", "note"], append=False) as table:
        table.load_state_dict({"rows": 3})
        table.log({"epoch": 3, "note": "new"})
    assert (folder / "epochs.tsv").read_text() == "epoch\tnote\n2\t'=A1\n3\tnew\n"
    assert "WARNING" not in caplog.text


def test_a_folder_of_a_later_format_is_refused_untouched(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 4}')
    (tmp_path / "metrics.jsonl").touch()
    for opener in (Run, read_metrics):
        with pytest.raises(ValueError, match="format 4, and this release reads formats 1 to 3"):
            opener(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
