"""Under NCCL a late rank is named too, and each rank keeps to a GPU of its own."""

import logging
import os
import signal
import time

import pytest
import torch
from torch import nn

import tk_dist
from gpu_costs import contexts
from ranks import CONTEXT, run_ranks
from tk_dist._common import logger, waiting
from tk_dist._launch.closing import close

pytestmark = pytest.mark.gpus(3)


def as_rank(counter, body, folder):
    with counter.get_lock():
        rank, counter.value = counter.value, counter.value + 1
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    return rank, body(rank, folder)


def launch(body, folder):
    ends = run_ranks(as_rank, 3, CONTEXT.Value("i", 0), body, folder, backend=None)
    return [result for _, result in sorted(ends)]


def init(folder):
    return tk_dist.init(init_method=(folder / "store").as_uri(), timeout=90)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Subclass(torch.Tensor):
    pass


def take_gpu_0(rank, folder):
    os.environ["LOCAL_RANK"] = "0"
    with pytest.raises(ValueError, match=r"Ranks 0 and 1 would share cuda:0 .* runs 3 ranks"):
        init(folder)


def test_ranks_on_one_gpu_are_refused_on_every_rank(tmp_path):
    launch(take_gpu_0, tmp_path)


def use_slurms_local_id(rank, folder):
    os.environ.update(SLURM_STEP_NUM_TASKS="3", SLURM_LOCALID=str(2 - rank))
    os.environ.pop("NCCL_ALGO", None)
    torch.cuda.init()  # GPU 0 is now the current one, as after `get_device_name()`.
    world = init(folder)
    own = torch.ones(1, device=world.device)
    for theirs in tk_dist.all_gather([own, nn.Parameter(own), own.as_subclass(Subclass)]):
        assert [type(value) for value in theirs] == [torch.Tensor, nn.Parameter, Subclass]
        assert {value.device for value in theirs} == {world.device}
    close(failing=False)
    return world.device.index, contexts(), os.environ["NCCL_ALGO"]


def test_slurm_localid_picks_the_gpu_and_no_other_gets_a_context(tmp_path):
    assert launch(use_slurms_local_id, tmp_path) == [(n, [n], "^NVLS") for n in (2, 1, 0)]


def be_late(rank, folder):
    world, log = init(folder), folder / "log"
    model = tk_dist.parallelize(nn.Linear(2, 2).to(world.device))
    x = torch.ones(1, 2, device=world.device)
    for _ in range(2):
        model(x).sum().backward()
    tk_dist.barrier()
    logger.addHandler(logging.FileHandler(log))
    waiting.FIRST_NOTICE = 0.1

    def is_reported(call):
        return lambda: f" in {call}. Missing: rank 1, " in log.read_text()

    if rank == 1:
        wait_until(is_reported("all_reduce(op='sum')"))
    assert tk_dist.all_reduce(1) == 3
    if rank == 1:
        wait_until(is_reported("the gradient sums of backward()"))
    model(x).sum().backward()
    wait_until(lambda: not waiting._watched)  # The GPU's wait ends by itself.

    signal.signal(signal.SIGINT, signal.default_int_handler)
    if rank == 0:
        logger.addFilter(lambda record: os.kill(os.getpid(), signal.SIGINT))
        waiting.FIRST_NOTICE = 1
        with pytest.raises(KeyboardInterrupt):
            tk_dist.barrier()
        (folder / "interrupted").touch()
    wait_until((folder / "interrupted").exists)
    return contexts()


def test_a_late_rank_is_named_by_the_host_and_by_the_gpu_and_ctrl_c_works(tmp_path):
    assert launch(be_late, tmp_path) == [[0], [1], [2]]
