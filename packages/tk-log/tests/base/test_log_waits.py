"""Waits for sinks and for other ranks say what they wait for, and heed Ctrl-C."""

import logging
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from log_support import history, warned
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ranks import run_ranks
from tk_log import AverageMeter, Histogram, Meters, Run, Table, _torch
from tk_log._base import collectives
from tk_log._common import waiting


class Listener(logging.Handler):
    """Keeps tk's warnings, and calls `action` when it has `count` of them."""

    def __init__(self, count=0, action=None):
        super().__init__(logging.WARNING)
        self.lines, self.count, self.action = [], count, action

    def emit(self, record):
        self.lines.append(record.getMessage())
        if len(self.lines) == self.count:
            self.action()


def _until(path):
    deadline = time.monotonic() + 100
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_stuck_sink_is_named_again_and_again_and_leaves_no_thread(tmp_path, monkeypatch, caplog):
    def upload(step, values):
        assert told.wait(100)

    monkeypatch.setattr(waiting, "FIRST_NOTICE", 0.1)
    told = threading.Event()
    monkeypatch.setattr(logging.getLogger("tk.log"), "handlers", [Listener(2, told.set)])
    with Run(tmp_path, sinks=[upload]) as run:
        run.log(1, {})
    assert all(
        line.endswith("for the sink 'upload' to take a row.") for line in warned(caplog)[-2:]
    )
    for thread in threading.enumerate():
        if thread.name == "tk-log waits":
            thread.join(100)
            assert not thread.is_alive()


def _flush_with_a_late_rank(folder):
    rank, meters, listener = dist.get_rank(), Meters(), Listener()
    waiting.FIRST_NOTICE, collectives._SLOW_SECONDS = 0.2, 0.01
    logging.getLogger("tk.log").addHandler(listener)
    assert _torch.collective_device() in ("cpu", torch.device("cpu"))
    meters.update(x=rank)

    def release(record):
        if "for rank 1 to" in record.getMessage():
            (folder / "named").touch()
        return True

    listener.addFilter(release)
    if rank == 1:
        _until(folder / "named")
    means, lines = meters.flush(), list(listener.lines)

    if rank == 0:  # Alone, it gets Ctrl-C with its first line.
        listener.count = len(listener.lines) + 1
        listener.action = lambda: os.kill(os.getpid(), signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            meters.flush()
        (folder / "interrupted").touch()
    _until(folder / "interrupted")
    return means, lines


def test_flush_names_the_late_rank_waits_for_it_and_heeds_ctrl_c(tmp_path):
    means, lines = zip(*run_ranks(_flush_with_a_late_rank, 3, tmp_path), strict=True)
    assert means == ({"x": 1.0},) * 3
    named = [any("rank 1 to call Meters.flush" in line for line in some) for some in lines]
    assert any(named)
    assert not named[1]


def _log_dtensors(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (3,))
    weight = distribute_tensor(torch.tensor([3.0, 0.0, 0.0, 4.0]), mesh, [Shard(0)])
    norm, meters, errors = weight.norm(), Meters(), []
    replicated = norm.redistribute(mesh, [Replicate()])
    with Run(folder) as run, Table(folder / "a.tsv", ["alone"]) as table:
        run.log(1, {"norm": norm, "weight": weight, "spread": Histogram(weight, bins=2)})
        meters.update(norm=norm)
        means = meters.flush()
        collectives._ALONE_SECONDS = 0.05
        if rank == 0:
            run.log(2, {"replicated": replicated})
            for call in [
                lambda: run.log(3, {"alone": norm}),
                lambda: meters.update(alone=norm),
                lambda: AverageMeter().update(norm),
                lambda: table.log({"alone": norm}),
            ]:
                with pytest.raises(TimeoutError) as caught:
                    call()
                errors.append(str(caught.value))
            time.sleep(0.2)  # The others wait for a late rank 0, and do not give up.
            collectives._ALONE_SECONDS = 100
        meters.update(late=norm)
        return means | meters.flush(), errors


def test_a_dtensor_is_logged_by_all_ranks_and_rank_0_alone_is_told(tmp_path):
    means, errors = zip(*run_ranks(_log_dtensors, 3, tmp_path), strict=True)
    assert means == ({"norm": 5.0, "late": 5.0},) * 3
    first, second = history(tmp_path)
    assert (first["norm"], first["weight"]) == (5, [3, 0, 0, 4])
    assert first["spread"]["$histogram"]["counts"] == [2, 2]
    assert second == {"step": 2, "replicated": 5}
    callers = ["Run.log", "Meters.update", "AverageMeter.update", "Table.log"]
    for error, caller in zip(errors[0], callers, strict=True):
        assert "for ranks 1, 2 to give" in error
        assert f"to {caller}. It is a DTensor" in error
