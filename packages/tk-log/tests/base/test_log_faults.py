"""Bad paths, flaky and full file systems, and Ctrl-C."""

import errno
import io
import itertools
import logging
import math
import os
import random
import shutil
import stat
import sys
from pathlib import Path

import pytest
from log_support import attempt, history, python, steps, warned

import tk_log
from tk_log import Meters, Run, Table, create_logger, progress, read_metrics
from tk_log._cli import main
from tk_log._common import files, waiting

OPENERS = [Run, lambda path: Table(Path(path, "a.tsv"), ["a"]), read_metrics]
OPENERS += [lambda path: create_logger(Path(path, "a.log"))]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(files, "PAUSES", [0, 0, 0])
    monkeypatch.setattr(files, "_last_notice", -math.inf)
    monkeypatch.setattr("tk_log._run.attempt.describe_environment", dict)


@pytest.mark.parametrize("url", ["s3://key:secret@b/run", Path("gs://b/run"), "a::https://b/c"])
def test_a_url_is_an_error_and_never_a_local_folder(tmp_path, monkeypatch, capsys, url):
    monkeypatch.chdir(tmp_path)
    for opener in OPENERS:
        with pytest.raises(ValueError, match="is a URL") as caught:
            opener(url)
        assert "secret" not in str(caught.value)
    assert main(["show", str(url)]) == 2
    assert "is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    attempt("12:30", [1])


@pytest.mark.parametrize("below", ["", "run"])
def test_a_dangling_link_is_named_with_its_target(tmp_path, below):
    (tmp_path / "link").symlink_to(tmp_path / "scratch")
    for opener in set(OPENERS) - {read_metrics}:
        with pytest.raises(FileNotFoundError, match="link is a link to.*scratch, which does not"):
            opener(tmp_path / "link" / below)
    (tmp_path / "scratch").mkdir()
    attempt(tmp_path / "link" / below, [1])
    assert steps(tmp_path / "scratch" / below) == [1]


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(NotADirectoryError, match="run is a file"):
        Run(tmp_path / "run")


def test_a_full_disk_at_the_start_names_the_file_and_harms_nothing(tmp_path):
    attempt(tmp_path / "run", [1], config={"lr": 1})
    source = """
        import resource, signal
        from tk_log import Run, Table
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3, -1))
        for start in [lambda: Run("run"), lambda: Table("a.tsv", ["epoch"])]:
            try:
                start()
            except OSError as error:
                print(error)
    """
    result = python(tmp_path, source)
    assert result.stdout.splitlines() == [
        f"[Errno {errno.EFBIG}] File too large: '{tmp_path}/{name}'"
        for name in ("run/config.json", "a.tsv")
    ]
    assert result.stderr.count("train.log is losing lines") == 1
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("run/*.partial"))
    attempt(tmp_path / "run", [2], config={"lr": 1})
    with Table(tmp_path / "a.tsv", ["epoch"]) as table:
        table.log({"epoch": 1})
    assert (steps(tmp_path / "run"), table.path.read_text()) == ([1, 2], "epoch\n1\n")


def job(folder, state):
    """Resume after step 1, and go on to step 3."""
    meters, table = Meters(), Table(folder / "a.tsv", ["step"], append=False)
    with Run(folder, {"lr": 1}, sinks=[lambda step, values: None]) as run, table:
        run.load_state_dict(state)
        table.load_state_dict({"rows": 1})
        for step in progress([2, 3], meters):
            meters.update(loss=step / 8)
            run.log(step, meters.flush())
            table.log({"step": step})
            for entry in (run, table, meters):
                entry._on_checkpoint("name", "save", step)
                entry.state_dict()


@pytest.fixture
def start(tmp_path):
    """A folder whose job was killed after step 3, and its state of step 1."""
    with Table(tmp_path / "start/a.tsv", ["step"]) as table:
        for step in (1, 2, 3):
            table.log({"step": step})
    return tmp_path / "start", attempt(tmp_path / "start", [1, 2, 3], config={"lr": 1})[1]


def assert_whole(folder):
    assert history(folder) == [{"step": step, "loss": step / 8} for step in (1, 2, 3)]
    assert (folder / "a.tsv").read_text() == "step\n1\n2\n3\n"


@pytest.mark.parametrize("only_folders", [True, False])
def test_a_file_system_that_cannot_fsync_is_no_obstacle(start, monkeypatch, caplog, only_folders):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode) or not only_folders:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    job(*start)
    assert_whole(start[0])
    assert not warned(caplog)


class Flaky:
    """Makes the file system's calls under a folder fail, from the `first` on, `count` times."""

    def __init__(self, patch, folder, first, count):
        self.calls, self.failing, self.folder = 0, range(first, first + count), str(folder)
        flaky, real_open = self, io.open

        class File(io.FileIO):
            def write(self, data):
                flaky.call(self.name)
                return super().write(data)

        def opener(path, mode="r", buffering=-1, *arguments, **options):
            self.call(path)
            is_raw = buffering == 0
            return File(path, mode) if is_raw else real_open(path, mode, -1, *arguments, **options)

        patch.setattr(io, "open", opener)
        patch.setattr(os, "fsync", lambda descriptor: self.call(folder))
        for name in ("open", "stat", "replace", "mkdir"):
            patch.setattr(os, name, self.wrapped(getattr(os, name)))

    def wrapped(self, real):
        return lambda path, *rest, **options: self.call(path) or real(path, *rest, **options)

    def call(self, path):
        if str(path).startswith(self.folder):
            self.calls += 1
            if self.calls in self.failing:
                number = (errno.ESTALE, errno.EIO)[self.calls % 2]
                raise OSError(number, os.strerror(number))


def test_a_passing_error_of_any_call_changes_nothing(tmp_path, start, monkeypatch):
    for first in itertools.count(1):
        folder = shutil.copytree(start[0], tmp_path / str(first))
        with monkeypatch.context() as patch:
            flaky = Flaky(patch, folder, first, 2)
            job(folder, start[1])
            assert steps(folder) == [1, 2, 3]
        assert_whole(folder)
        assert (folder / "train.log").read_text().count("Finished.") == 2
        if flaky.calls < first:
            break
    assert first > 60


def test_an_error_that_lasts_is_raised_with_its_path(start, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        Flaky(patch, start[0], 1, 1000)
        with pytest.raises(OSError, match=f"{start[0]}/metrics.jsonl"):
            read_metrics(start[0])
    (line,) = warned(caplog)
    assert "Trying again" in line


@pytest.mark.sweep
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_ctrl_c_at_any_line_ends_the_job_and_leaves_a_folder_that_resumes(
    tmp_path, start, monkeypatch
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    source = str(Path(tk_log.__file__).parent)

    def interrupted(folder, at):
        """Return the lines that ran, or None if the job ended in KeyboardInterrupt."""
        seen = {}

        def trace(frame, event, argument):
            if event == "line":
                seen[line := (frame.f_code.co_filename, frame.f_lineno)] = None
                if line == at:
                    raise KeyboardInterrupt  # This also ends the tracing.
            return trace if frame.f_code.co_filename.startswith(source) else None

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            job(folder, start[1])
        except KeyboardInterrupt:
            return None
        finally:
            sys.settrace(before)
        return list(seen)

    lines = interrupted(shutil.copytree(start[0], tmp_path / "all"), None)
    assert len(lines) > 400
    chosen = lines if os.environ.get("TK_FULL_SWEEP") else random.Random(0).sample(lines, 80)
    for index, line in enumerate(chosen):
        folder = shutil.copytree(start[0], tmp_path / str(index))
        assert line not in (interrupted(folder, line) or ())  # A cache may spare it the line.
        assert not waiting._watched, line  # It would be reported as a long wait, for ever.
        logging.root.setLevel(logging.WARNING)  # Ctrl-C may strike just as that is being done.
        job(folder, start[1])
        assert_whole(folder)
