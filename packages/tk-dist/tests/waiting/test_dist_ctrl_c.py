"""Ctrl-C at any line of tk-dist ends that rank with KeyboardInterrupt, whatever its peer does."""

import contextlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from dist_models import Net, batch

import tk_dist
from ranks import outcomes
from tk_dist._launch.closing import close

SOURCE = str(Path(tk_dist.__file__).parent)


def job():
    model = tk_dist.parallelize(Net())
    for step in range(2):
        model(batch(step)).sum().backward()
    for index, _ in tk_dist.accumulate(model, [None]):
        model(batch(index)).sum().backward()
    with tk_dist.main_first():
        pass
    tk_dist.all_gather(tk_dist.all_reduce(tk_dist.broadcast(torch.ones(3))))
    tk_dist.barrier()


def run_with_ctrl_c_at(target):
    """Return the lines that ran, or None if Ctrl-C ended the job."""
    lines = set()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line":
            lines.add(line := (frame.f_code.co_filename, frame.f_lineno))
            if line == target:
                sys.settrace(None)
                signal.raise_signal(signal.SIGINT)
        return trace

    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid())
    if dist.get_rank() == 1:
        with contextlib.suppress(RuntimeError):
            job()
        time.sleep(600)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.settrace(trace)
        job()
    except KeyboardInterrupt:
        close(failing=True)  # As at the exit, which these processes skip.
        return None
    finally:
        sys.settrace(None)
        os.kill(pids[1], signal.SIGKILL)  # As a launcher would.
    return lines


@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_ctrl_c_at_any_line():
    lines = sorted(outcomes(run_with_ctrl_c_at, 2, None)[0].value)
    assert len(lines) > 200
    if os.environ.get("TK_FULL_SWEEP") != "1":
        lines = random.Random(0).sample(lines, 12)
    for line in lines:
        interrupted, _ = outcomes(run_with_ctrl_c_at, 2, line, timeout=60)
        assert (interrupted.exit_code, interrupted.error) == (0, None), line
        # A few lines run only if the other rank happens to be the slower.
        assert interrupted.value is None or line not in interrupted.value, line
