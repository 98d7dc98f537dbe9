"""The tests' own way to start a command must not add failures of its own."""

import subprocess
import sys

import pytest
import torch

import forked
from ranks import run_alone

BACKWARD = "import torch; torch.ones(2, device='cuda', requires_grad=True).sum().backward()"


def backward_in_forks():
    forked.enable()
    torch.set_num_threads(8)  # A large pool takes long to rebuild, which makes the race likely.
    torch.get_num_threads()
    command = [sys.executable, "-c", BACKWARD]
    return [subprocess.run(command, timeout=60).returncode for _ in range(8)]


@pytest.mark.gpus(2)
def test_autograds_threads_do_not_race_to_rebuild_the_thread_pool():
    assert run_alone(backward_in_forks) == [0] * 8
