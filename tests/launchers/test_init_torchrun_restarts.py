"""torchrun keeps its store when it restarts the workers. What is left in it misleads nobody."""

SCRIPT = """
import os, pathlib, signal, time
import tk_dist

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
if attempt and os.environ["RANK"] == "0":
    time.sleep(1)  # The other rank gets to the store first, and finds only the old attempt there.
world = tk_dist.init(timeout=100)
total = tk_dist.all_reduce(world.rank + 1)
if attempt == 0 and world.rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
tk_dist.barrier()
pathlib.Path(f"rank{world.rank}").write_text(f"attempt {attempt}, total {total}")
"""


def test_workers_meet_again_after_one_was_killed(slurm, python, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    # The cluster serves only as a private network here.
    command = [python, "-m", "torch.distributed.run", *options, "script.py"]
    slurm.run(*command, cwd=tmp_path, env={"PYTHON_EXEC": str(python)})
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["attempt 1, total 3"] * 2
