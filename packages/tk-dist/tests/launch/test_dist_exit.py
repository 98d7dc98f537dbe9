"""What `init` leaves for the exit. Only a real interpreter's shutdown shows that it works."""

import os
import signal
import subprocess
import sys

import pytest

# One interpreter imports torch and forks each case's two ranks, which then exit as any script does.
SCRIPT = """
import atexit, gc, logging, os, pathlib, signal, sys, time
import torch, torch._dynamo, torch.distributed as dist, tk_dist

def in_silence(rank):
    tk_dist.barrier()
    time.sleep(0.5 * rank)

def raises(rank):
    model = tk_dist.parallelize(torch.nn.Linear(2, 2))
    if rank == 0:
        time.sleep(600)
    dist.all_reduce(torch.ones(1), async_op=True)
    x = torch.ones(1, 2, requires_grad=True)
    inner = x * 2
    x.register_hook(lambda grad: 1 / 0)  # By then the model's gradients are on their way.
    model(inner).sum().backward()

def ctrl_c_in_barrier(rank, wait=tk_dist.barrier):
    if rank == 0:
        time.sleep(600)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    wait()

def ctrl_c_in_backward(rank):
    model = tk_dist.parallelize(torch.nn.Linear(2, 2))
    ctrl_c_in_barrier(rank, model(torch.ones(1, 2)).sum().backward)

def start(case, rank):
    if pid := os.fork():
        return pid
    log = os.open(f"{case.__name__}.{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    atexit.register(lambda: print("group open:", dist.is_initialized()))
    store = pathlib.Path(case.__name__).absolute().as_uri()
    case(tk_dist.init(init_method=f"{store}?rank={rank}&world_size=2").rank)
    sys.exit()

gc.freeze()  # Or each exit would spend a second on torch's objects.
signal.signal(signal.SIGINT, signal.default_int_handler)
for case in in_silence, raises, ctrl_c_in_barrier, ctrl_c_in_backward:
    pids = [start(case, rank) for rank in range(2)]
    for rank in 1, 0:
        if rank == 0 and case is not in_silence:
            os.kill(pids[0], signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(pids[rank], 0)[1])
        pathlib.Path(f"{case.__name__}.{rank}.code").write_text(str(code))
"""


@pytest.fixture
def ending(tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as script:
        try:
            assert script.wait(200) == 0
        except subprocess.TimeoutExpired:
            os.killpg(script.pid, signal.SIGKILL)
            raise

    def ending(case, rank):
        log, code = ((tmp_path / f"{case}.{rank}.{kind}").read_text() for kind in ("log", "code"))
        return log.partition("nanobind: leaked")[0], int(code)  # Triton's, with torch 2.16.

    return ending


def test_the_group_closes_in_silence_and_a_failing_rank_waits_for_no_other(ending):
    assert [ending("in_silence", rank) for rank in (0, 1)] == [("group open: False\n", 0)] * 2

    output, code = ending("raises", 1)  # Its collectives are unanswered.
    assert code == 1
    assert output.endswith("ZeroDivisionError: division by zero\ngroup open: False\n")

    for case in "ctrl_c_in_barrier", "ctrl_c_in_backward":
        output, code = ending(case, 1)
        assert code == -signal.SIGINT
        assert output.endswith("KeyboardInterrupt\ngroup open: False\n")
