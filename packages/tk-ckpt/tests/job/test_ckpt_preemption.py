"""Signals, the clock on several ranks, and how a Checkpointer ends."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ckpt_support import loaded, rank, restore, steps_in

import forked
from ranks import outcomes, run_alone, run_ranks
from tk_ckpt import Checkpointer


def _preempted(directory, number, victim):
    state = {}
    with Checkpointer(directory, state, every_seconds=600) as checkpoints:
        for step in range(1, 10):
            state["step"] = step
            if rank() == victim and step >= 3:  # It comes again and again.
                signal.raise_signal(number)
            checkpoints.maybe_save(step)


@pytest.mark.parametrize(
    ("size", "number", "victim", "step"),
    [(1, signal.SIGTERM, 0, 3), (3, signal.SIGTERM, 2, 4), (3, signal.SIGUSR1, 0, 4)],
)
def test_a_signal_on_any_rank_makes_all_save_one_step_and_exit(
    tmp_path, size, number, victim, step
):
    ended = outcomes(_preempted, size, tmp_path, number, victim)
    assert [outcome.exit_code for outcome in ended] == [128 + number] * size
    assert steps_in(tmp_path) == [step]
    assert loaded(tmp_path, "step") == step


def _signalled_late(directory, last):
    with Checkpointer(directory, {}) as checkpoints:
        checkpoints.maybe_save(1)
        if rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        if last == "maybe_save":
            checkpoints.maybe_save(2)  # Too late for the other ranks to hear of it here.
        checkpoints.save(2)


@pytest.mark.parametrize(("size", "last"), [(1, "save"), (3, "save"), (3, "maybe_save")])
def test_a_signal_after_the_last_maybe_save_ends_all_ranks_on_leaving(tmp_path, size, last):
    ended = outcomes(_signalled_late, size, tmp_path, last)
    assert [outcome.exit_code for outcome in ended] == [143] * size
    assert steps_in(tmp_path) == [2]


def _only_saves(directory):
    checkpoints = Checkpointer(directory, {})
    for step in range(1, 5):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)
        checkpoints.save(step)


def test_a_loop_without_maybe_save_or_with_stops_after_its_next_save(tmp_path):
    assert outcomes(_only_saves, 1, tmp_path, backend=None)[0].exit_code == 143
    assert steps_in(tmp_path) == [1, 2]


def _handlers(directory):
    calls = []
    signal.signal(signal.SIGUSR1, lambda *_: calls.append("mine"))
    before = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
    first, second = Checkpointer(directory, {}), Checkpointer(directory, {})
    with first:
        pass
    with second:
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(SystemExit):
            second.maybe_save(1)
    Checkpointer(directory, {}).restore()  # Dropped without `with`.
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)] == before
    third = Checkpointer(directory, {})
    ThreadPoolExecutor().submit(third.__exit__, None, None, None).result(60)
    signal.raise_signal(signal.SIGUSR1)
    return calls


def test_the_previous_handlers_come_back_with_the_last_checkpointer(tmp_path):
    assert run_alone(_handlers, tmp_path) == ["mine"]


def test_off_the_main_thread_it_saves_and_says_that_it_catches_no_signal(tmp_path, caplog):
    def job():
        with Checkpointer(tmp_path, {}, every_steps=1) as checkpoints:
            checkpoints.maybe_save(1)

    thread = threading.Thread(target=job)
    thread.start()
    thread.join(60)
    assert steps_in(tmp_path) == [1]
    assert "only the main thread" in caplog.text


def _with_skewed_clocks(directory):
    now = 0
    with (
        mock.patch("time.monotonic", side_effect=lambda: now * (1 + 5 * rank())),
        Checkpointer(directory, {}, every_seconds=3, keep=None) as checkpoints,
    ):
        for now in range(1, 14):
            checkpoints.maybe_save(now)


def test_every_seconds_makes_all_ranks_save_the_same_steps(tmp_path):
    run_ranks(_with_skewed_clocks, 3, tmp_path)
    assert steps_in(tmp_path) == [4, 8, 12, 13]


def _one_at_a_time(directory):
    token = torch.zeros(1)
    with Checkpointer(directory, {}, every_seconds=600) as checkpoints:
        for step in range(1, 4):
            # A rank gets here only once the one before it has returned from this step's call.
            if rank() > 0:
                dist.recv(token, rank() - 1)
            checkpoints.maybe_save(step)
            if rank() < 2:
                dist.send(token, rank() + 1)
    return step


def test_maybe_save_does_not_wait_for_this_steps_slowest_rank(tmp_path):
    assert run_ranks(_one_at_a_time, 3, tmp_path) == [3, 3, 3]


def test_a_script_without_with_or_wait_finishes_its_last_write(tmp_path):
    script = (
        "import os, sys, time, torch, tk_ckpt\n"
        "real = os.ftruncate\n"
        "os.ftruncate = lambda *args: (time.sleep(0.3), real(*args))\n"
        "tk_ckpt.Checkpointer(sys.argv[1], {'x': torch.ones(9_000_000)}).save(7)\n"
    )
    ended = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, timeout=200
    )
    assert (ended.returncode, ended.stderr) == (0, b"")
    assert restore(tmp_path, {"x": None}) == 7


SCRIPT = """
import os, pathlib, sys, time, torch, torch.distributed as dist, tk_ckpt
out = pathlib.Path(sys.argv[1])
dist.init_process_group("gloo")
state = {"total": torch.zeros(1)}
try:
    with tk_ckpt.Checkpointer(out, state, every_seconds=600) as checkpoints:
        for step in range(1, 10_000):
            part = torch.ones(1)
            dist.all_reduce(part)
            state["total"] += part
            checkpoints.maybe_save(step)
            if step == 3 and dist.get_rank() == 0:
                os.kill(os.getppid(), 15)  # As a scheduler signals torchrun.
            time.sleep(0.02)
except SystemExit as stop:
    (out / f"rank{dist.get_rank()}").write_text(f"{stop.code} at {step}")
    raise
"""


def test_sigterm_to_torchrun_makes_all_ranks_save_one_step(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    forked.run([*command, tmp_path / "train.py", tmp_path], env=environment, timeout=250)
    [step] = steps_in(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("rank?")] == [f"143 at {step}"] * 3
    assert loaded(tmp_path, "total").item() == 3 * step


TIMES_OUT_ONCE = """
import os, pathlib, signal, sys, time, torch.distributed as dist, tk_ckpt
out, attempt = pathlib.Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
dist.barrier()
rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
for key in store.list_keys() if rank == 0 else ():
    if "cpu/" in key:  # Or torch's own group could dial this attempt's addresses in the next.
        assert store.delete_key(key)
with tk_ckpt.Checkpointer(out, {}, timeout=60 if attempt else 3) as checkpoints:
    checkpoints.restore()
    if (attempt, rank) == (0, 1):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(100)
    checkpoints.save(attempt + 1)
"""


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch lists no keys")
def test_a_timeout_does_not_fail_torchruns_later_restarts(tmp_path):
    (tmp_path / "train.py").write_text(TIMES_OUT_ONCE)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={_free_port()}"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", **os.environ}
    ended = forked.run([*command, tmp_path / "train.py", tmp_path], env=environment, timeout=250)
    assert "Gave up after 3 s of waiting for rank" in ended.stderr
    assert (ended.returncode, steps_in(tmp_path)) == (0, [2]), ended.stderr


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
