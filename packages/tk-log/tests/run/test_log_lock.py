"""The folder's lock, against real second processes."""

import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest
from log_support import attempt, second_job, steps, warned

from tk_log import Run


def _copy(folder):
    shutil.copytree(folder, folder.with_name("copy"))
    attempt(folder.with_name("copy"), [2])  # The copy is nobody's.


def _fork(folder):
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


def _replace(folder):
    shutil.copy(folder / ".run.lock", folder / "new")
    (folder / "new").replace(folder / ".run.lock")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("deed", [_copy, _fork, _replace, lambda f: (f / ".run.lock").unlink()])
def test_the_lock_survives_what_the_job_does_to_its_folder(tmp_path, deed):
    with Run(tmp_path / "run") as run:
        run.log(1, {})
        deed(run.dir)
        assert "Another live job" in second_job(tmp_path).stderr
        run.state_dict()
        assert f"process {os.getpid()} on " in second_job(tmp_path).stderr.splitlines()[-1]
    assert second_job(tmp_path).returncode == 0


def test_a_deleted_folder_gets_its_rows_and_its_lock_back_at_the_next_save(tmp_path, caplog):
    with Run(tmp_path / "run") as run:
        run.log(1, {})
        shutil.rmtree(run.dir)
        run.log(2, {})
        run.state_dict()
        run.log(3, {})
        assert "Another live job" in second_job(tmp_path).stderr
    assert steps(tmp_path / "run") == [1, 2, 3]
    (line,) = warned(caplog)
    assert "metrics.jsonl was deleted or replaced" in line


def test_a_held_lock_is_waited_for_with_lines_that_name_its_holder(tmp_path):
    source = """if True:
        import sys, tk_log._common.waiting
        tk_log._common.waiting.FIRST_NOTICE = 0.2
        tk_log.Run(sys.argv[1]).log(2, {})
    """
    with Run(tmp_path) as run:
        run.log(1, {})
        job = subprocess.Popen([sys.executable, "-c", source, tmp_path], stderr=-1, text=True)
        lines = [job.stderr.readline() for _ in range(2)]
    with job:
        job.communicate(timeout=120)
    assert [line.split()[:2] for line in lines] == [["Waiting", "up"], ["Still", "waiting"]]
    holder = f"{tmp_path}, which another job holds (process {os.getpid()} on "
    assert all(holder in line for line in lines)
    assert (job.returncode, steps(tmp_path)) == (0, [1, 2])


def test_a_file_system_without_locks_is_told_once(tmp_path, monkeypatch, caplog):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    attempt(tmp_path, [1, 2])
    (line,) = warned(caplog)
    assert "a second job would go unnoticed" in line
