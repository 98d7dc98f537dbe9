"""Real torchrun agents lose a node, go on without it, and take it back, to the same bits."""

import os
import socket
import subprocess
import sys
import time

import psutil

from ranks import run_alone
from scripts import same_bits, succeed

# Five micro-batches are shared unequally on both three and two ranks.
SCRIPT = """
import os, pathlib, signal, sys, time
import torch
import tk_all as tk

world, elastic = tk.init(), "TORCHELASTIC_RUN_ID" in os.environ
if elastic and world.size < 3 and (os.path.exists("step 13 on 2") or not os.path.exists("lost")):
    time.sleep(200)  # The agents restart this once all three have come.
tk.seed_everything(0, deterministic=True)
data = torch.randn(200, 6)
layers = torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout(), torch.nn.Linear(9, 6)
model, meters = tk.parallelize(torch.nn.Sequential(*layers)), tk.Meters()
optimizer = torch.optim.AdamW(model.parameters())
loader = tk.Loader(data, 20, micro_batch_size=4, shuffle=True, seed=0)
state = dict(model=model, optimizer=optimizer, loader=loader, meters=meters)

with tk.Checkpointer(sys.argv[1], state, every_steps=2) as checkpoints:
    checkpoints.restore()
    for micro_batches in loader.steps(18):
        if elastic and loader.step == 8 and "DOOMED" in os.environ:
            pathlib.Path("lost").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        for index, x in tk.accumulate(model, micro_batches):
            with tk.seeded(0, loader.step, index):
                (model(x) - x).square().mean().backward()
            meters.update(samples=1, n=len(x))
        optimizer.step()
        checkpoints.maybe_save(loader.step)
        while elastic and world.size < 3 and loader.step >= 13:
            pathlib.Path(f"step 13 on {world.size}").touch()
            time.sleep(0.05)
            checkpoints.maybe_save(loader.step)  # Until the agents stop it for the third node.
    samples = meters.flush("sum")["samples"]
    pathlib.Path(f"{sys.argv[1]}: {samples:.0f} samples, ended on {world.size}").touch()
"""
# As docs/clusters.md recommends.
SETTINGS = "last_call_timeout=5,keep_alive_interval=2,keep_alive_max_attempt=4"


def lose_a_node_and_take_it_back(folder):
    # Not forked: an agent inspects its stack at each heartbeat, which takes seconds below pytest.
    os.chdir(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def start(is_host=False, **variables):
        options = ["--nnodes=1:3", "--max-restarts=9", "--local-addr=127.0.0.1"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"]
        options += [f"--rdzv-conf={SETTINGS},is_host={is_host}"]
        command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py", "elastic"]
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        return subprocess.Popen(command, env=os.environ | variables)

    try:
        agents = [start(is_host=True), start(), start(DOOMED="1")]
        deadline = time.monotonic() + 200
        while not (folder / "step 13 on 2").exists():
            assert time.monotonic() < deadline
            assert [agent.poll() for agent in agents[:2]] == [None, None]
            time.sleep(0.05)
        agents[2] = start()
        return [agent.wait(200) for agent in agents]
    finally:
        for process in psutil.Process().children(recursive=True):
            process.kill()


def test_a_job_that_loses_a_node_and_gets_it_back_has_the_bits_of_one_process(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    succeed(sys.executable, "train.py", "alone", cwd=tmp_path)
    assert run_alone(lose_a_node_and_take_it_back, tmp_path, timeout=450) == [0, 0, 0]
    assert (tmp_path / "elastic: 360 samples, ended on 3").exists()
    assert same_bits(tmp_path / "alone", tmp_path / "elastic", "model", "optimizer", "loader")
