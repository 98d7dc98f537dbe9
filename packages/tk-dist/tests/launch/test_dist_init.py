"""`init` with launchers' variables set by hand. tests/launchers/ has the real launchers."""

import logging
import logging.handlers
import os
import random
import socket
import time
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from dist_models import free_port

import tk_dist
from ranks import CONTEXT, run_ranks
from tk_dist._launch.beacon import Beacon
from tk_dist._launch.closing import close
from tk_dist._launch.launchers import find_launch, first_host

HERE = "127.0.0.1"


@pytest.fixture(autouse=True)
def _no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "OMPI", "PMI", "MPI_", "MASTER_", "RANK", "LOCAL_", "WORLD_")):
            monkeypatch.delenv(name)


def torchrun(rank, size, port):
    return {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": size,
        "MASTER_ADDR": HERE,
        "MASTER_PORT": port,
    }


def srun(rank, size, job):
    return {
        "SLURM_JOB_ID": job,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_NODELIST": HERE,
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
    }


def open_mpi(rank, size, job):
    names = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": size}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in names.items()} | {
        "PMIX_NAMESPACE": job
    }


def hydra(rank, size, port):
    names = {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}
    return names | {"MASTER_PORT": port}


def export(variables):
    os.environ.update({name: str(value) for name, value in variables.items() if value is not None})


def _as_next_rank(counter, environments, function, args):
    with counter.get_lock():
        export(environments[counter.value])
        counter.value += 1
    return function(*args)


def launch(environments, function, *args):
    """Run `function` once in each environment, and return the results, sorted."""
    count = CONTEXT.Value("i", 0)
    return sorted(
        run_ranks(
            _as_next_rank, len(environments), count, environments, function, args, backend=None
        )
    )


def listen():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("tk.dist").addHandler(handler)
    logging.getLogger("tk.dist").setLevel(logging.INFO)
    return handler.buffer


def join(options=None):
    def untouched():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    model, records, before, variables = torch.nn.Linear(1, 1), listen(), untouched(), {**os.environ}
    world = tk_dist.init(timeout=60, **options or {})
    assert tk_dist.init() is world
    tk_dist.parallelize(model)
    assert untouched() == before
    assert all(os.environ.get(name) == variables.get(name) for name in ("RANK", "MASTER_PORT"))
    (line,) = [record.getMessage() for record in records]
    assert line.startswith(f"{world.launcher}: rank {world.rank} of {world.size}")
    assert world.is_main == (world.rank == 0)
    ranks = tk_dist.all_gather(world.rank)
    if dist.is_initialized():
        close(failing=False)  # These processes end without running their exit handlers.
    return world.rank, world.size, world.local_rank, world.launcher, ranks


def expected(launcher, size):
    return [(rank, size, rank, launcher, list(range(size))) for rank in range(size)]


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [(torchrun, "torchrun"), (srun, "srun"), (open_mpi, "mpirun"), (hydra, "mpirun")],
)
@pytest.mark.parametrize("size", [1, 3])
def test_ranks_meet_log_one_line_and_draw_no_random_number(variables, launcher, size):
    port = free_port()
    assert launch([variables(r, size, port) for r in range(size)], join) == expected(launcher, size)


def test_plain_python_is_a_world_of_one():
    assert launch([{}], join, {"init_method": "env://"}) == expected("python", 1)


@pytest.mark.parametrize(("inner", "launcher"), [(torchrun, "torchrun"), (open_mpi, "mpirun")])
def test_the_innermost_launcher_counts(inner, launcher):
    port = free_port()
    environments = [srun(0, 1, 5) | inner(rank, 4, port) for rank in range(4)]
    assert launch(environments, join) == expected(launcher, 4)


def exported(rank, **others):
    return {"RANK": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "node1"} | others


def slurm_task(rank, tasks, node, local_rank):
    names = {"SLURM_STEP_NUM_TASKS": tasks, "SLURMD_NODENAME": node, "SLURM_LOCALID": local_rank}
    return exported(rank, **names)


@pytest.mark.parametrize(
    ("environment", "local_ranks"),
    [
        (lambda r: slurm_task(r, 4, f"n{r % 2}", 1 - r // 2), [1, 1, 0, 0]),
        (lambda r: slurm_task(r, 2, f"n{r // 2}", 0), [0, 1, 0, 1]),
        (lambda r: slurm_task(r, 2, "n1", r // 2), [0, 1, 2, 3]),
        (lambda r: slurm_task(r, 1, "n1", 0) | {"OMPI_COMM_WORLD_LOCAL_RANK": 3 - r}, [3, 2, 1, 0]),
        (lambda r: exported(r, MPI_LOCALRANKID=3 - r), [3, 2, 1, 0]),
        (exported, [0, 1, 2, 3]),
    ],
    ids=["srun", "a task a node", "two ranks a task", "mpirun in a job", "hydra", "by hand"],
)
def test_exported_ranks_without_local_rank_each_get_their_own(environment, local_ranks, tmp_path):
    url = {"init_method": (tmp_path / "store").as_uri()}
    assert [row[2] for row in launch(list(map(environment, range(4))), join, url)] == local_ranks


def nccl_algorithm(options):
    seen = []
    start = dist.init_process_group

    def record(*args, **kwargs):
        seen.append(os.environ.get("NCCL_ALGO", "unset"))
        start(*args, **kwargs)

    with mock.patch.object(dist, "init_process_group", record):
        tk_dist.init(**options)
    assert not torch.are_deterministic_algorithms_enabled()
    return seen


@pytest.mark.parametrize(
    ("options", "own", "algorithm"),
    [({}, None, "^NVLS"), ({}, "Tree", "Tree"), ({"deterministic": False}, None, "unset")],
)
def test_nccl_algo_is_set_before_the_group_starts(options, own, algorithm, monkeypatch):
    monkeypatch.delenv("NCCL_ALGO", raising=False)
    variables = torchrun(0, 1, 1) | {"NCCL_ALGO": own}
    assert launch([variables], nccl_algorithm, options) == [[algorithm]]


def lack_a_gpu_on_rank_1(url):
    with (
        mock.patch.object(torch.cuda, "is_available", return_value=os.environ["RANK"] != "1"),
        pytest.raises(ValueError, match="uses nccl, but rank 1 on .* uses gloo.*sees no GPU"),
    ):
        tk_dist.init(init_method=url, timeout=60)
    return 0


def test_a_node_that_has_lost_its_gpus_is_named_on_all_ranks(tmp_path):
    url = (tmp_path / "store").as_uri()
    launch([torchrun(rank, 3, 1) for rank in range(3)], lack_a_gpu_on_rank_1, url)


def test_init_method_replaces_the_master_variables(tmp_path):
    environments = [{"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank} for rank in range(2)]
    file = (tmp_path / "a store").as_uri()
    # The second use of the file finds what the first left in it.
    for url in f"tcp://{HERE}:{free_port()}", file, file:
        assert launch(environments, join, {"init_method": url}) == expected("torchrun", 2)


def join_by_url(url):
    return join({"init_method": f"{url}?rank={os.environ['ME']}&world_size=2"})


def test_init_method_may_give_the_rank_when_there_is_no_launcher(tmp_path):
    url = (tmp_path / "store").as_uri()
    assert launch([{"ME": 0}, {"ME": 1}], join_by_url, url) == expected("python", 2)


def meet_twice():
    for _ in range(2):
        tk_dist.init(timeout=60)
        total = tk_dist.all_reduce(1)
        time.sleep(0.2 if tk_dist.get_rank() else 0.6)  # Rank 1 finds the first store still there.
        dist.destroy_process_group()
    return total


@pytest.mark.parametrize("variables", [torchrun, srun])
def test_init_starts_anew_after_the_group_was_destroyed(variables):
    port = free_port()
    assert launch([variables(rank, 2, port) for rank in range(2)], meet_twice) == [2, 2]


def test_a_stranger_on_the_jobs_port_is_passed_over_and_sent_nothing(monkeypatch):
    job = free_port()
    for name, value in srun(0, 2, job).items():
        monkeypatch.setenv(name, str(value))
    port = Beacon(find_launch().job, 2, None).ports[0]
    with socket.create_server((HERE, port)) as stranger:
        assert launch([srun(rank, 2, job) for rank in range(2)], join) == expected("srun", 2)
        stranger.settimeout(10)
        with stranger.accept()[0] as connection:
            assert connection.recv(1) == b""


def adopt():
    group, world = dist.group.WORLD, tk_dist.init()
    assert dist.group.WORLD is group
    assert tk_dist.init() is world
    return world.rank, world.size


def test_a_group_that_exists_is_adopted():
    assert run_ranks(adopt, 3) == [(0, 3), (1, 3), (2, 3)]


def run_without_peers():
    records, world = listen(), tk_dist.init()
    tk_dist.init()
    warnings = [record.getMessage() for record in records if record.levelno == logging.WARNING]
    return world.rank, world.size, dist.is_initialized(), ["srun" in text for text in warnings]


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 2},
        {"SLURM_PROCID": 0, "SLURM_JOB_NUM_NODES": 2},
        srun(0, 2, 5) | {"SLURM_NTASKS": 2, "SLURM_PTY_PORT": 1},
    ],
    ids=["sbatch -n2", "sbatch -N2", "srun -n2 --pty"],
)
def test_a_job_without_srun_runs_alone_with_one_warning(variables):
    assert launch([variables], run_without_peers) == [(0, 1, False, [True])]


def pick_device(visible):
    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: visible,
        "set_device": mock.Mock(),
    }
    with (
        mock.patch.multiple("tk_dist._launch.devices.torch.cuda", **cuda),
        mock.patch("torch.distributed.barrier"),
    ):
        world = tk_dist.init(backend="gloo")
    cuda["set_device"].assert_called_once_with(world.device)
    return world.local_rank, str(world.device)


@pytest.mark.parametrize(("visible", "device"), [(1, "cuda:0"), (4, "cuda:3")])
def test_a_task_uses_the_gpu_bound_to_it_or_else_that_of_its_local_rank(visible, device):
    assert launch([srun(0, 1, 5) | {"SLURM_LOCALID": 3}], pick_device, visible) == [(3, device)]


def test_gpu_architecture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert tk_dist.gpu_architecture() == 0
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {None: (9, 0), 1: (12, 1)}.get)
    assert [tk_dist.gpu_architecture(device) for device in (None, 1, "cpu")] == [90, 121, 0]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": 0}, "WORLD_SIZE is not"),
        ({"WORLD_SIZE": 2}, "but RANK is not"),
        ({"LOCAL_RANK": 1}, "but RANK is not"),
        (torchrun(0, 2, None), "MASTER_PORT is not"),
        (torchrun(0, 2, 1) | {"MASTER_ADDR": ""}, "MASTER_ADDR is not"),
        (torchrun(0, 2, "http"), "MASTER_PORT='http'"),
        (torchrun(0, 2, 70000), "MASTER_PORT='70000'"),
        (torchrun(2, 2, 1), "RANK=2 must be less than WORLD_SIZE=2"),
        (torchrun(-1, 2, 1), "RANK='-1'"),
        (torchrun(0, "2.0", 1), "WORLD_SIZE='2.0'"),
        (torchrun(0, 2, 1) | {"LOCAL_RANK": "x"}, "LOCAL_RANK='x'"),
        (srun(None, 2, 5), "SLURM_PROCID is not"),
        (srun(1, None, 5), "SLURM_STEP_NUM_TASKS is not"),
        (srun(0, 2, 5) | {"SLURM_STEP_NODELIST": None}, "SLURM_STEP_NODELIST is not"),
        (srun(0, 2, 5) | {"SLURM_STEP_NODELIST": "127.0.0.[1-"}, "SLURM_STEP_NODELIST='127"),
        (open_mpi(0, None, 5), "OMPI_COMM_WORLD_SIZE is not"),
        (open_mpi(0, 2, 5) | {"OMPI_COMM_WORLD_LOCAL_SIZE": 1}, "mpirun -x MASTER_ADDR"),
        ({"PMI_SIZE": 2}, "PMI_RANK is not"),
    ],
)
def test_half_an_environment_or_a_malformed_value_names_the_variable(variables, message):
    with mock.patch.dict(os.environ):
        export(variables)
        with pytest.raises(ValueError, match=message):
            tk_dist.init(timeout=1)


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": "60"},
        {"deterministic": "warn"},
        {"init_method": f"{HERE}:1"},
        {"init_method": f"tcp://{HERE}"},
        {"init_method": f"tcp://{HERE}:1?rank=2&world_size=2"},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        tk_dist.init(**options)


def wait_in_vain():
    with pytest.raises(TimeoutError) as caught:
        tk_dist.init(timeout=timedelta(seconds=0.3))
    return str(caught.value)


@pytest.mark.parametrize("variables", [torchrun, srun, open_mpi])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_peer_that_never_comes_is_a_timeout_that_names_address_and_world_size(variables, rank):
    (message,) = launch([variables(rank, 3, free_port())], wait_in_vain)
    assert f"at {HERE}:" in message
    assert "world size of 3" in message
    assert ("ranks 1, 2 never came" in message) == (rank == 0)


def test_a_taken_master_port_is_named():
    with socket.create_server((HERE, 0)) as stranger, mock.patch.dict(os.environ):
        port = stranger.getsockname()[1]
        export(torchrun(0, 2, port))
        with pytest.raises(OSError, match=f"{HERE}:{port}.*MASTER_PORT"):
            tk_dist.init(timeout=5)


def test_slurms_lists():
    assert first_host("login7,gpu[08,11-12]") == "login7"
    assert first_host("gpu[08,11-12]") == "gpu08"
    assert first_host("x[1-2]-ib,y") == "x1-ib"
    assert first_host("n[0000001-9999999]") == "n0000001"
