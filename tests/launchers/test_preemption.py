"""docs/examples/train.sbatch, interrupted in each way that Slurm has."""

import os
import sys
import time
from pathlib import Path

import pytest

from scripts import EXAMPLES, history, same_checkpoint, train, weight_bytes

# It saves on its own only at the last step, so every earlier checkpoint answers a signal.
OPTIONS = ["--steps", 80, "--eval-every", 80, "--eval-batches", 1, "--width", 32]
OPTIONS += ["--context", 16, "--layers", 1, "--workers", 1]

# While the file `slow` exists, this reports its first step and dawdles, so no signal is late.
PACED = """
import atexit, gc, os, pathlib, runpy, sys, time
import tk_all as tk

maybe_save, attempt = tk.Checkpointer.maybe_save, os.environ.get("SLURM_RESTART_COUNT", "0")

def maybe_save_slowly(self, step, *args, **options):
    maybe_save(self, step, *args, **options)
    if pathlib.Path("slow").exists():
        if not (file := pathlib.Path(f"attempt-{attempt}-rank-{tk.get_rank()}")).exists():
            file.write_text(f"{step} {os.getpid()}")
        time.sleep(1)

tk.Checkpointer.maybe_save = maybe_save_slowly
if (attempt, os.environ["SLURM_PROCID"]) == ("3", "1"):
    atexit.register(time.sleep, 20)  # So srun has to end this rank, after the other has saved.
gc.freeze()  # Or each exit would spend a second on torch's objects.
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Job:
    """A job of train.sbatch. Its scripts write `attempt-N-rank-R` once they are under way."""

    def __init__(self, slurm, folder, options, *script, **variables):
        self._slurm, self._folder = slurm, folder
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        command = ["sbatch", "--parsable", *options, EXAMPLES / "train.sbatch", *script]
        self.id = slurm.run(*command, cwd=folder, env=variables).stdout.strip()
        self.failures = folder / f"slurm-{self.id}.failures"

    def show(self):
        return self._slurm.run("scontrol", "show", "job", self.id).stdout

    def log(self):
        return (self._folder / f"slurm-{self.id}.out").read_text()

    def update(self, *settings):
        self._slurm.run("scontrol", "update", f"JobId={self.id}", *settings)

    def until(self, condition, what):
        def is_true():
            state, done = self._slurm.state(self.id), condition()
            assert done or state not in ("FAILED", "CANCELLED"), self.log() + self._slurm.log()
            return done

        self._slurm.until(is_true, what, pause=0.5)

    def reaches(self, attempt, rank=0):
        """Wait until that attempt is under way, and return its file's words."""
        file = self._folder / f"attempt-{attempt}-rank-{rank}"
        self.until(lambda: file.exists() and file.read_text(), file)
        return file.read_text().split()

    def stays(self, state, restarts):
        self.until(lambda: self._slurm.state(self.id) == state, state)
        time.sleep(2)  # A wrong requeue would come at once.
        assert f"JobState={state} " in self.show(), self.log()
        assert f"Restarts={restarts} " in self.show(), self.log()


def preempt(slurm, folder):
    """Submit a job of higher priority that needs the whole cluster, and return its id."""
    return slurm.submit("sleep 600", "--partition=urgent", "--ntasks=8", cwd=folder)


@pytest.mark.timeout(900)
def test_training_survives_preemption_the_time_limit_and_a_kill(slurm, tmp_path, monkeypatch):
    run = tmp_path / "run"
    (tmp_path / "paced.py").write_text(PACED)
    (tmp_path / "slow").touch()
    script = ["paced.py", EXAMPLES / "language_model.py", "--out", run, *OPTIONS]

    def newest():
        return max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)

    def preempt_and_move_to(partition):
        urgent = preempt(slurm, tmp_path)
        slurm.until(lambda: slurm.state(urgent) == "RUNNING", "the urgent job", pause=0.5)
        assert slurm.state(job.id) == "PENDING", job.log()
        job.update(f"Partition={partition}")
        slurm.run("scancel", urgent)

    job = Job(slurm, tmp_path, ["--nodes=2", "--ntasks=2"], *script)
    step = int(job.reaches(0)[0])
    preempt_and_move_to("grace")
    assert newest() > step

    step = int(job.reaches(1)[0])
    preempt_and_move_to("all")
    assert newest() > step
    assert not job.failures.exists()  # A preemption is no failure.

    _, pid = job.reaches(2, rank=1)
    slurm.run("sh", "-c", f"kill -KILL {pid}")

    step = int(job.reaches(3)[0])
    assert len(job.failures.read_text().splitlines()) == 1
    job.update("TimeLimit=2")  # SIGUSR1 is due now. Slurm looks every 30 s.
    job.until(lambda: "Restarts=4 " in job.show(), "the requeue before the time limit")
    job.update("TimeLimit=60")
    assert newest() > step
    assert not job.failures.exists()

    step = int(job.reaches(4)[0])
    slurm.run("scancel", job.id)
    job.stays("CANCELLED", restarts=4)
    assert newest() > step

    (tmp_path / "slow").unlink()
    Job(slurm, tmp_path, [], *script).stays("COMPLETED", restarts=0)  # On three ranks.

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train("language_model.py", tmp_path / "unbroken", *OPTIONS)
    assert weight_bytes(run) == weight_bytes(tmp_path / "unbroken")
    assert same_checkpoint(run, tmp_path / "unbroken", "optimizer", "scheduler", "loader")
    assert [row["step"] for row in history(run)] == [*range(10, 81, 10), 80]


# The tests below are about the batch script alone, so their scripts import no torch.
UNDER_WAY = """
import os, pathlib, signal, sys, time

def under_way():
    attempt, rank = os.environ.get("SLURM_RESTART_COUNT", "0"), os.environ["SLURM_PROCID"]
    pathlib.Path(f"attempt-{attempt}-rank-{rank}").write_text("yes")
"""


def test_a_script_that_always_crashes_is_given_up(slurm, tmp_path):
    crash = "if os.environ['SLURM_PROCID'] == '1': sys.exit(7)\ntime.sleep(600)"
    job = Job(slurm, tmp_path, [], "-c", UNDER_WAY + crash)
    job.stays("FAILED", restarts=3)
    assert "Giving up after 4 failures" in job.log()


def test_a_stuck_job_comes_back_from_the_time_limit_but_not_for_ever(slurm, tmp_path):
    # It never catches SIGUSR1, which must not pass for a save.
    job = Job(slurm, tmp_path, [], "-c", UNDER_WAY + "under_way(); time.sleep(600)", RETRIES="1")
    for attempt in range(2):
        job.reaches(attempt)
        slurm.run("scancel", "--signal=USR1", job.id)
        job.update("EndTime=now+1")
    job.stays("TIMEOUT", restarts=1)
    assert job.failures.read_text().count("time limit") == 2


def test_scancel_during_the_grace_time_is_final(slurm, tmp_path):
    slow_save = """
def on_sigterm(*_):
    if not pathlib.Path("cancel").exists():
        return pathlib.Path("preempted").touch()
    sys.exit(143)

signal.signal(signal.SIGTERM, on_sigterm)
under_way()
time.sleep(600)
"""
    job = Job(slurm, tmp_path, ["--partition=grace", "--ntasks=1"], "-c", UNDER_WAY + slow_save)
    job.reaches(0)
    preempt(slurm, tmp_path)
    job.until((tmp_path / "preempted").exists, "the preemption")
    (tmp_path / "cancel").touch()
    slurm.run("scancel", job.id)
    job.stays("CANCELLED", restarts=0)
