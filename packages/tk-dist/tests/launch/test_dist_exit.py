"""Real interpreters, since only they run what `init` leaves for the exit."""

import os
import subprocess
import sys

import pytest

PROLOGUE = """
import atexit, pathlib, sys, time
import torch, torch.distributed as dist, tk_dist

atexit.register(lambda: print("group open:", dist.is_initialized()))
rank = tk_dist.init(init_method=sys.argv[1]).rank
"""


@pytest.fixture
def start(tmp_path):
    ranks = []

    def start(body):
        for rank in range(2):
            url = f"{(tmp_path / 'store').as_uri()}?rank={rank}&world_size=2"
            process = subprocess.Popen(
                [sys.executable, "-c", PROLOGUE + body, url],
                env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, "CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            ranks.append(process)
        return ranks

    yield start
    for process in ranks:
        with process:
            process.kill()


def ending(process):
    return process.communicate(timeout=120)[0], process.returncode


def test_ranks_that_end_at_different_times_close_the_group_in_silence(start):
    ranks = start("tk_dist.barrier(); time.sleep(0.5 * rank)")
    assert [ending(process) for process in ranks] == [("group open: False\n", 0)] * 2


def test_a_rank_that_raises_exits_although_its_collectives_are_unanswered(start):
    _, failing = start("""
model = tk_dist.parallelize(torch.nn.Linear(2, 2))
if rank == 0:
    time.sleep(600)
dist.all_reduce(torch.ones(1), async_op=True)
x = torch.ones(1, 2, requires_grad=True)
inner = x * 2
x.register_hook(lambda grad: 1 / 0)  # By then the model's gradients are on their way.
model(inner).sum().backward()
""")
    output, code = ending(failing)
    assert code == 1
    assert output.endswith("ZeroDivisionError: division by zero\ngroup open: False\n")
