import logging
import multiprocessing
import os
import signal
import time
import traceback

import psutil
import pytest
import torch
from dist_models import wait_until

import tk_dist
from ranks import CONTEXT
from tk_dist._common import logger, waiting


@pytest.fixture
def _forked(monkeypatch):
    """For the tests that are not about how a rank's interpreter starts."""
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: CONTEXT)


def add_rank(tensor):
    world = tk_dist.init()
    tensor += world.rank
    return world.rank, tensor, tk_dist.all_reduce(tensor), torch.ones(500_000)


def test_results_come_in_rank_order_and_each_rank_has_its_own_arguments():
    given = torch.ones(1)
    results = tk_dist.spawn(add_rank, 3, given)
    assert [(r, own.item(), total.item()) for r, own, total, _ in results] == [
        (0, 1, 6),
        (1, 2, 6),
        (2, 3, 6),
    ]
    assert given.item() == 1


def fail_on_rank_1(folder, kill):
    (folder / str(os.getpid())).touch()
    tk_dist.barrier()
    if tk_dist.get_rank() == 1:
        if kill:
            os.kill(os.getpid(), signal.SIGKILL)
        raise KeyError("the real cause")
    if kill:
        tk_dist.barrier()
    time.sleep(600)


@pytest.mark.usefixtures("_forked")
def test_the_first_failure_is_raised_with_its_traceback_and_the_other_ranks_are_stopped(tmp_path):
    with pytest.raises(KeyError, match="the real cause") as caught:
        tk_dist.spawn(fail_on_rank_1, 2, tmp_path, False)
    shown = "".join(traceback.format_exception(caught.value))
    assert "on rank 1" in shown
    assert "in fail_on_rank_1" in shown
    assert [psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir()] == [False] * 2


@pytest.mark.usefixtures("_forked")
def test_a_killed_rank_is_blamed_and_not_the_peer_that_it_broke(tmp_path):
    with pytest.raises(RuntimeError, match="Rank 1 ended with signal SIGKILL"):
        tk_dist.spawn(fail_on_rank_1, 2, tmp_path, True)


def linger_on_rank_1(folder):
    (folder / str(os.getpid())).touch()
    if tk_dist.get_rank() == 1:
        time.sleep(600)
    torch.distributed.destroy_process_group()  # Or it would wait a little for rank 1.


@pytest.mark.usefixtures("_forked")
def test_a_rank_that_outlasts_the_others_is_named_and_ctrl_c_stops_it(
    tmp_path, monkeypatch, caplog
):
    ctrl_c = logging.Handler()
    ctrl_c.emit = lambda record: len(caplog.records) or os.kill(os.getpid(), signal.SIGINT)
    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.1)
    monkeypatch.setattr(logger, "handlers", [ctrl_c, caplog.handler])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tk_dist.spawn(linger_on_rank_1, 2, tmp_path)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: "for rank 1 of spawn() to end" in caplog.text, "the report")
    assert not any(psutil.pid_exists(int(path.name)) for path in tmp_path.iterdir())


def test_bad_arguments_are_refused_before_any_process_starts():
    with pytest.raises(ValueError, match="nprocs=0"):
        tk_dist.spawn(print, 0)
    with pytest.raises(TypeError, match="top level of a module"):
        tk_dist.spawn(lambda: None, 2)
