"""One script finds its world under each real launcher, and under one inside another."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, pathlib, sys, time
import tk_dist

world = tk_dist.init(timeout=100)
name, *others = sys.argv[1:]
pathlib.Path(f"{name}.started").touch()
while not all(pathlib.Path(f"{other}.started").exists() for other in others):
    time.sleep(0.05)
node = os.environ.get("SLURMD_NODENAME")
ranks = tk_dist.all_gather([name, world.launcher, world.rank, world.size, world.local_rank, node])
if world.is_main:
    pathlib.Path(f"{name}.json").write_text(json.dumps(ranks))
"""
PYTHON = "./python script.py"


@pytest.fixture
def folder(tmp_path, python):
    (tmp_path / "python").symlink_to(python)
    (tmp_path / "script.py").write_text(SCRIPT)
    return tmp_path


def places(folder, launcher, name="run"):
    """Check that the ranks met their own kind, and return each one's local rank and node."""
    ranks = json.loads((folder / f"{name}.json").read_text())
    size = len(ranks)
    assert [row[:4] for row in ranks] == [[name, launcher, rank, size] for rank in range(size)]
    return [tuple(row[4:]) for row in ranks]


def batch(slurm, folder, script, *options):
    state = slurm.wait(slurm.submit(script, *options, cwd=folder))
    log = (folder / "job.log").read_text()
    assert state == "COMPLETED", log
    return log


def test_srun_with_uneven_nodes_and_cyclic_placement(slurm, folder):
    # pmi2 sets PMI_RANK, and an exported WORLD_SIZE is half of torchrun's set. Neither misleads.
    command = f"WORLD_SIZE=3 srun -N2 -n3 --distribution=cyclic --mpi=pmi2 {PYTHON} run"
    ended = slurm.run("sh", "-c", command, cwd=folder)
    assert places(folder, "srun") == [(0, "n1"), (0, "n2"), (1, "n1")]
    [line] = ended.stderr.splitlines()  # No warning, and only rank 0 says what it found.
    assert line.startswith("srun: rank 0 of 3, local rank 0, device cpu")


def test_srun_with_rank_and_world_size_exported_but_no_local_rank(slurm, folder):
    export = "RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=n1 MASTER_PORT=29501"
    slurm.run("srun", "-N2", "-n3", "-mcyclic", "sh", "-c", f"{export} {PYTHON} run", cwd=folder)
    assert places(folder, "torchrun") == [(0, "n1"), (0, "n2"), (1, "n1")]


def test_srun_with_rank_0_away_from_the_first_node(slurm, folder):
    slurm.run("sh", "-c", f"srun -n2 -m arbitrary -w n2,n1 {PYTHON} run", cwd=folder)
    assert places(folder, "srun") == [(0, "n2"), (0, "n1")]


def test_two_steps_at_once_on_one_node_of_a_larger_job(slurm, folder):
    step = f"srun -N1 -n2 -w n2 --overlap {PYTHON}"
    batch(slurm, folder, f"{step} a b & {step} b a && wait $!", "-N2", "-n8")
    for name in "ab":
        assert places(folder, "srun", name) == [(0, "n2"), (1, "n2")]


def test_a_requeued_job_starts_again_although_its_port_is_taken(slurm, folder):
    listen = "import socket, time; s = socket.create_server(('127.0.0.1', 21000)); time.sleep(300)"
    script = f"""
        [ -n "$SLURM_RESTART_COUNT" ] || {{ touch waiting; sleep 300; }}
        {sys.executable} -c "{listen}" &
        until ss -ltn | grep -q :21000; do sleep 0.1; done
        MASTER_PORT=21000 srun {PYTHON} run && kill $!
    """
    job = slurm.submit(script, "-N2", "-n2", cwd=folder)
    slurm.until((folder / "waiting").exists, "the first attempt")
    slurm.requeue(job)
    assert slurm.wait(job) == "COMPLETED", (folder / "job.log").read_text()
    assert places(folder, "srun") == [(0, "n1"), (0, "n2")]


def test_a_batch_script_without_srun_runs_alone_and_warns_once(slurm, folder):
    log = batch(slurm, folder, f"{PYTHON} run", "-n2")
    assert places(folder, "python") == [(0, "n1")]
    assert len(log.splitlines()) == 1
    assert "srun" in log


def test_a_batch_script_is_not_misled_by_the_step_that_submitted_it(slurm, folder):
    submit = f"sbatch --parsable -n2 -o job.log --wrap '{PYTHON} run'"
    step = slurm.run("srun", "-n2", "sh", "-c", f"[ $SLURM_PROCID = 1 ] || {submit}", cwd=folder)
    assert slurm.wait(step.stdout.strip()) == "COMPLETED"
    assert len(places(folder, "python")) == 1


def test_torchrun_inside_srun(slurm, folder):
    torchrun = (
        "PYTHON_EXEC=./python ./python -m torch.distributed.run --nnodes=2 "
        "--node-rank=$SLURM_NODEID --nproc-per-node=$((2 - SLURM_NODEID)) "
        "--master-addr=n1 --master-port=29500"
    )
    batch(slurm, folder, f"srun sh -c '{torchrun} script.py run'", "-N2", "-n2")
    assert places(folder, "torchrun") == [(0, "n1"), (1, "n1"), (0, "n2")]


def test_mpirun_inside_a_job_on_two_nodes(slurm, folder):
    batch(slurm, folder, f"mpirun -n 3 --map-by node --bind-to none {PYTHON} run", "-N2", "-n4")
    assert places(folder, "mpirun") == [(0, "n1"), (0, "n2"), (1, "n1")]


def test_two_mpiruns_at_once_outside_any_job(slurm, folder):
    mpirun = f"mpirun -n 2 --oversubscribe --bind-to none {PYTHON}"
    first = slurm.start("sh", "-c", f"{mpirun} a b", cwd=folder, stdout=subprocess.DEVNULL)
    # Open MPI's own start-up races for one temporary folder.
    slurm.run("sh", "-c", f"{mpirun} b a", cwd=folder, env={"TMPDIR": str(folder)})
    assert first.wait(60) == 0
    for name in "ab":
        assert places(folder, "mpirun", name) == [(0, None), (1, None)]


def test_a_task_that_raises_ends_the_step_with_its_traceback(slurm, folder):
    (folder / "fail.py").write_text(
        "import tk_dist\nif tk_dist.init().rank == 1:\n    1 / 0\ntk_dist.barrier()\n"
    )
    ended = slurm.run("srun", "-N2", "-n2", "./python", "fail.py", cwd=folder, check=False)
    assert ended.returncode == 1
    assert "ZeroDivisionError" in ended.stderr
