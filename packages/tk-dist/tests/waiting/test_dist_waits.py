"""Every wait for another rank names who is late, yields to Ctrl-C and ends with the true cause."""

import contextlib
import functools
import logging
import math
import os
import signal
import socket
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from dist_models import Net, batch, free_port, wait_until
from torch import nn

import tk_dist
from ranks import outcomes, run_alone, run_ranks
from tk_dist._common import attendance, groups, logger, waiting

SOON = 0.1


def report_soon(log, then=lambda: None):
    """Report waits after a moment, to a file that all ranks share."""

    class Handler(logging.Handler):
        def emit(self, record):
            assert record.levelno == logging.WARNING
            with log.open("a") as file:
                file.write(record.getMessage() + "\n")
            then()

    log.touch()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    waiting.FIRST_NOTICE = SOON
    logger.handlers = [Handler()]


def press_ctrl_c():
    logger.handlers = [logging.NullHandler()]
    os.kill(os.getpid(), signal.SIGINT)


def step(model, pause=lambda: None):
    loss = model(batch(0)).sum()
    pause()
    loss.backward()


def after(function):
    return lambda pause: (pause(), function())


def main_first(pause):
    pause()
    with tk_dist.main_first():
        pass


def end_of_accumulate(pause):
    for _ in tk_dist.accumulate(Net(), [None]):
        pause()


def backward(pause, **options):
    step(tk_dist.parallelize(Net(), **options), pause)


def rebuilding_forward(pause, steps=1, **options):
    model = tk_dist.parallelize(Net(), **options)
    for _ in range(steps):
        step(model)
    pause()
    step(model)


def second_forward(pause):
    model = tk_dist.parallelize(Net())
    model(batch(0))
    pause()
    step(model)


SUMS, FORWARD = "the gradient sums of backward()", "the model's forward pass"
# What a wait is called in messages, and a body in which a late rank calls `pause`.
WAITS = {
    "barrier": ("barrier()", after(tk_dist.barrier)),
    "all_reduce": ("all_reduce(op='sum')", after(lambda: tk_dist.all_reduce(torch.ones(3)))),
    "all_gather": ("all_gather()", after(lambda: tk_dist.all_gather(torch.ones(3)))),
    "broadcast": ("broadcast(src=0)", after(lambda: tk_dist.broadcast("text"))),
    "main_first": ("main_first()", main_first),
    "average": ("average_gradients()", after(lambda: tk_dist.average_gradients(Net()))),
    "parallelize": ("parallelize()", after(lambda: tk_dist.parallelize(Net()))),
    "accumulate": (
        "the start of the accumulate loop",
        after(lambda: list(tk_dist.accumulate(Net(), [None]))),
    ),
    "end of accumulate": ("the end of the accumulate loop", end_of_accumulate),
    "backward": (SUMS, backward),
    "unordered backward": (SUMS, functools.partial(backward, ordered=False)),
    "static backward": (SUMS, functools.partial(backward, static_graph=True)),
    "rebuild": (FORWARD, rebuilding_forward),
    "static rebuild": (FORWARD, functools.partial(rebuilding_forward, steps=2, static_graph=True)),
    "second forward": (FORWARD, second_forward),
}


def be_late_for_each(folder):
    for name, (call, body) in WAITS.items():
        report_soon(log := folder / name)

        def pause(line=f" in {call}. Missing: rank 1, ", log=log):
            if tk_dist.get_rank() == 1:
                wait_until(lambda: line in log.read_text(), line)

        body(pause)
    return tk_dist.all_reduce(1)


def test_each_wait_names_the_late_rank_and_goes_on_when_it_comes(tmp_path):
    assert run_ranks(be_late_for_each, 3, tmp_path) == [3] * 3


def interrupt(name, folder):
    def pause():
        if tk_dist.get_rank() == 0:
            report_soon(folder / "log", press_ctrl_c)
        else:
            wait_until((folder / "interrupted").exists, "KeyboardInterrupt")
            raise SystemExit

    with pytest.raises(KeyboardInterrupt):
        WAITS[name][1](pause)
    # The next collective must not be taken for the one that was cut short.
    with pytest.raises(RuntimeError):
        tk_dist.all_reduce(1)
    (folder / "interrupted").touch()


@pytest.mark.parametrize("name", WAITS)
def test_ctrl_c_interrupts_each_wait(name, tmp_path):
    run_ranks(interrupt, 2, name, tmp_path)


def stall_in_the_transfer(folder):
    if tk_dist.get_rank() == 1:
        report_soon(folder / "log")
        with mock.patch("tk_dist._reduce.reduce_dense") as transfer:
            transfer.side_effect = lambda *_, **__: wait_until((folder / "done").exists, "the end")
            tk_dist.all_reduce(torch.ones(3))
        return
    report_soon(folder / "log")
    signal.signal(signal.SIGALRM, lambda *_: stop_if_told(folder / "log"))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    with pytest.raises(KeyboardInterrupt):
        tk_dist.all_reduce(torch.ones(3))
    (folder / "done").touch()


def stop_if_told(log):
    if "All ranks have come, so one of them is stopped" in log.read_text():
        signal.setitimer(signal.ITIMER_REAL, 0)
        raise KeyboardInterrupt


def test_a_stalled_transfer_blames_no_rank_and_still_runs_signal_handlers(tmp_path):
    run_ranks(stall_in_the_transfer, 2, tmp_path)


def count_reports(log):
    tk_dist.barrier()
    start = time.monotonic()
    report_soon(log)
    if tk_dist.get_rank() == 3:
        wait_until(lambda: log.read_text().count("\n") >= 4, "four reports")
    tk_dist.barrier()
    return time.monotonic() - start


def test_one_rank_reports_for_all_and_at_doubling_intervals(tmp_path):
    seconds = max(run_ranks(count_reports, 4, tmp_path / "log"))
    assert len((tmp_path / "log").read_text().splitlines()) <= math.log2(seconds / SOON) + 2


def wait_in_a_subgroup(log):
    group = dist.new_group([1, 2, 3])
    report_soon(log)
    if tk_dist.get_rank() == 3:
        wait_until(lambda: "parallelize(). Missing: rank 3," in log.read_text(), "the report")
    if tk_dist.get_rank():
        tk_dist.parallelize(nn.Linear(1, 1), process_group=group)


def test_a_subgroups_late_ranks_go_by_their_global_numbers(tmp_path):
    run_ranks(wait_in_a_subgroup, 4, tmp_path / "log")


def test_ranks_beyond_one_counter_of_the_store_are_told_apart():
    store, late = dist.HashStore(), {0, 61, 62, 149}
    sheets = [attendance.Attendance(lambda: store, range(150), rank) for rank in range(150)]
    for sheet in sheets:
        sheet.enter()
    for rank in late:
        sheets[rank].leave()
    assert sheets[1].absent() == sorted(late)
    assert attendance.name_ranks(range(1000)).endswith("14, 15 and 984 more")


def give_up(name, folder):
    def pause():
        rank = tk_dist.get_rank()
        dist.barrier()
        if rank == 1:
            wait_until(lambda: len(list(folder.glob("gave up*"))) == 2, "both timeouts")
            raise SystemExit
        report_soon(folder / "log")
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))

    with pytest.raises(TimeoutError) as caught:
        WAITS[name][1](pause)
    (folder / f"gave up {tk_dist.get_rank()}").touch()
    assert isinstance(caught.value, RuntimeError)  # As torch's own error is.
    return str(caught.value)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this gloo ignores a timeout set later")
def test_a_timeout_names_the_late_rank_on_every_rank_and_does_not_call_it_dead(tmp_path):
    first, _, last = run_ranks(give_up, 3, "all_reduce", tmp_path)
    for message in first, last:
        assert "in all_reduce(op='sum'). Missing: rank 1, " in message
        assert "died" not in message


def die_before(name):
    def pause():
        if tk_dist.get_rank() == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)

    WAITS[name][1](pause)


@pytest.mark.parametrize("name", ["barrier", "backward"])
def test_a_dead_rank_is_not_called_late(name):
    error = outcomes(die_before, 3, name)[0].error
    assert f" s in {WAITS[name][0]}." in error
    assert "Another rank has died" in error
    assert "TimeoutError" not in error


def call_different_functions():
    with pytest.raises(RuntimeError, match=r"Rank 0 is in all_gather\(\), but rank 1 is in all_r"):
        (tk_dist.all_reduce if tk_dist.get_rank() else tk_dist.all_gather)(1)
    with pytest.raises(RuntimeError, match=r"op='sum'.*rank 2 is in all_reduce\(op='max'\)"):
        tk_dist.all_reduce(1, "max" if tk_dist.get_rank() == 2 else "sum")
    with pytest.raises(RuntimeError, match=r"src=0.*rank 1 is in broadcast\(src=1\)"):
        tk_dist.broadcast(1, src=tk_dist.get_rank())


def test_ranks_in_different_calls_all_raise():
    run_ranks(call_different_functions, 3)


def never_be_late():
    waiting.FIRST_NOTICE = 3600
    with mock.patch.object(groups, "default_store") as store:
        for _, body in WAITS.values():
            body(lambda: None)
    assert not store.called
    assert not waiting._watched


def test_healthy_ranks_never_use_the_store_and_leave_no_wait_behind():
    run_ranks(never_be_late, 3)


def address(port, rank, size):
    return f"tcp://127.0.0.1:{port}?rank={rank}&world_size={size}"


def stop_the_stores_host(port, folder):
    rank = dist.get_rank()
    dist.barrier()
    pids = tk_dist.all_gather(os.getpid())
    time.sleep(0.2)
    dist.destroy_process_group()
    tk_dist.init(init_method=address(port, rank, 2), timeout=90)
    if rank == 1:
        groups._STORE_SECONDS = 0.2
        os.kill(pids[0], signal.SIGSTOP)
        report_soon(folder / "log", lambda: os.kill(pids[0], signal.SIGCONT))
    else:
        wait_until((folder / "log").exists, "the signal")
    tk_dist.barrier()


def test_a_wait_is_reported_although_the_stores_host_is_stopped(tmp_path):
    run_ranks(stop_the_stores_host, 2, free_port(), tmp_path)
    assert "in barrier(). The job's store does not answer" in (tmp_path / "log").read_text()


def interrupt_init(port, rank, log, line):
    report_soon(log, lambda: line in log.read_text() and press_ctrl_c())
    groups._STORE_SECONDS = 0.5
    with pytest.raises(KeyboardInterrupt):
        tk_dist.init(init_method=address(port, rank, 3), timeout=90)
    assert f" s for the other ranks in init(), at 127.0.0.1:{port}: {line}" in log.read_text()


@pytest.mark.parametrize(
    ("rank", "stranger", "line"),
    [
        (0, False, "ranks 1, 2 never came"),
        (1, False, "nothing answered there"),
        (1, True, "the store there does not answer"),
    ],
)
def test_init_says_what_it_waits_for_and_yields_to_ctrl_c(rank, stranger, line, tmp_path):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)) if stranger else contextlib.nullcontext():
        run_alone(interrupt_init, port, rank, tmp_path / "log", line)


def meet_a_mute_server(port):
    with (
        mock.patch("tk_dist._launch.rendezvous._LAST_ANSWER_SECONDS", 0),
        pytest.raises(TimeoutError, match="but the store there does not answer"),
    ):
        tk_dist.init(init_method=address(port, 1, 2), timeout=0.5)


def test_init_times_out_when_another_program_has_the_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        run_alone(meet_a_mute_server, server.getsockname()[1])
