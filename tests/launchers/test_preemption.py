"""docs/examples/train.sbatch and the language model, preempted in each way that Slurm has."""

import os
import sys
from pathlib import Path

from scripts import EXAMPLES, history, same_checkpoint, train, weight_bytes

# It saves on its own only at the last step, so every earlier checkpoint answers a signal.
OPTIONS = ["--steps", 80, "--eval-every", 80, "--eval-batches", 1, "--width", 32]
OPTIONS += ["--context", 16, "--layers", 1, "--workers", 1]

# While the file `slow` exists, this reports each step and dawdles, so that no signal comes late.
PACED = """
import pathlib, runpy, sys, time
import tk_all as tk

maybe_save = tk.Checkpointer.maybe_save

def maybe_save_slowly(self, step):
    maybe_save(self, step)
    if pathlib.Path("slow").exists():
        pathlib.Path(f"reached-{step}").touch()
        time.sleep(0.5)

tk.Checkpointer.maybe_save = maybe_save_slowly
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_job_survives_the_time_limit_preemption_and_scancel(slurm, tmp_path, monkeypatch):
    run = tmp_path / "run"
    (tmp_path / "paced.py").write_text(PACED)
    (tmp_path / "slow").touch()
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def submit(*options):
        script = [EXAMPLES / "train.sbatch", "paced.py", EXAMPLES / "language_model.py"]
        command = ["sbatch", "--parsable", *options, *script, "--out", run, *OPTIONS]
        return slurm.run(*command, cwd=tmp_path, env=path).stdout.strip()

    def newest():
        return max((int(path.name[5:]) for path in run.glob("checkpoints/step-*")), default=0)

    def interrupt(*command):
        step = newest() + 2

        def is_training():
            # Without this, a requeued job waits for its old credential to expire.
            slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now", check=False)
            return (tmp_path / f"reached-{step}").exists()

        slurm.until(is_training, f"step {step}")
        slurm.run(*command)
        slurm.until(lambda: newest() > step, f"a checkpoint after {command}")

    job = submit("--nodes=2")
    interrupt("scancel", "--signal=USR1", job)  # What --signal sends before the time limit.
    interrupt("scontrol", "requeue", job)  # What preemption does.
    interrupt("scancel", job)
    assert slurm.wait(job) == "CANCELLED"
    assert "Restarts=2" in slurm.run("scontrol", "show", "job", job).stdout

    (tmp_path / "slow").unlink()
    assert slurm.wait(submit("--ntasks=2")) == "COMPLETED"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    train("language_model.py", tmp_path / "unbroken", *OPTIONS)
    assert weight_bytes(run) == weight_bytes(tmp_path / "unbroken")
    assert same_checkpoint(run, tmp_path / "unbroken", "optimizer", "scheduler", "loader")
    assert [row["step"] for row in history(run)] == [*range(10, 81, 10), 80]
