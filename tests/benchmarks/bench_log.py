"""tk-log: python bench_log.py [meters] [memory] [log] [million] [progress]"""

import contextlib
import io
import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from harness import describe_machine, duration, measure, report
from tqdm import tqdm

from tk_log import Meters, Run, create_logger, progress, read_metrics

MILLION = 1_000_000
VALUES = {"loss": 0.1234567891234567, "accuracy": 0.8765432198765432, "lr": 0.001}
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def meters(folder):
    from torchmetrics import MeanMetric

    def on(device):
        loss = torch.tensor(0.5, device=device, requires_grad=True) * 2
        ours, peer = Meters(), MeanMetric().to(device)
        total, detached = torch.zeros((), dtype=torch.float64, device=device), loss.detach()
        contenders = {
            "tk": lambda: ours.update(loss=loss, n=128),
            "MeanMetric": lambda: peer.update(detached, 128),
            "one add_": lambda: total.add_(detached, alpha=128),
        }
        if device == "cpu":
            contenders["floor, one item()"] = loss.item
        seconds = measure(contenders, calls=2000)
        report(f"Meters.update, {device}", seconds, peer="MeanMetric", target=0.2)

    for device in DEVICES:
        on(device)


def memory(folder):
    for device in DEVICES:
        ours, loss = Meters(), torch.ones((), device=device)

        def held(device=device):
            on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
            return psutil.Process().memory_info().rss + on_gpu

        for count in (1000, MILLION):  # The first round warms up.
            before = held()
            for _ in range(count):
                ours.update(loss=loss, n=128)
        print(f"\nA million updates without a flush, {device}: {held() - before} bytes more")


def filled(folder, rows):
    """Make a run folder with that many rows, far faster than by logging them."""
    with Run(folder) as run:
        run.log(1, VALUES)
    with (folder / "metrics.jsonl").open("a") as file:
        rest = json.dumps(VALUES)[1:]
        for step in range(2, rows + 1):
            file.write(f'{{"step": {step}, "time": {time.time()}, {rest}\n')
        file.flush()
        os.fsync(file.fileno())
    return folder


def resumed(folder, rows, **options):
    run = Run(folder, **options)
    run.load_state_dict({"rows": rows, "step": rows})
    run.log(rows + 1, VALUES)
    return run


def log(folder):
    steps = itertools.count(2 * MILLION)
    with (
        resumed(filled(folder / "short", 1), 1) as short,
        resumed(filled(folder / "long", MILLION), MILLION) as long,
        resumed(filled(folder / "board", 1), 1, sinks=["tensorboard"]) as board,
        resumed(filled(folder / "function", 1), 1, sinks=[lambda step, values: None]) as function,
        resumed(filled(folder / "stepped", 1), 1) as stepped,
        (folder / "floor").open("ab", buffering=0) as file,
    ):

        def floor():
            file.write(json.dumps({"step": next(steps), "time": time.time(), **VALUES}).encode())

        def log_in_state():
            stepped._on_checkpoint("run", "step", step := next(steps))  # As maybe_save does.
            stepped.log(step, VALUES)

        contenders = {
            "tk, after a million rows": lambda: long.log(next(steps), VALUES),
            "tk, new file": lambda: short.log(next(steps), VALUES),
            "tk, with TensorBoard": lambda: board.log(next(steps), VALUES),
            "tk, with a function as sink": lambda: function.log(next(steps), VALUES),
            "tk, after each maybe_save": log_in_state,
            "floor, json.dumps and write": floor,
        }
        seconds = measure(contenders, rounds=9, calls=500)
        report("Run.log", seconds, peer="tk, new file", ours="tk, after a million rows", target=1.2)
        contenders = {
            "tk": lambda: (long.log(next(steps), VALUES), long.state_dict()),
            "floor, write and fsync": lambda: (floor(), os.fsync(file.fileno())),
        }
        report("A row, made durable", measure(contenders, calls=20), peer="floor, write and fsync")


def million(folder):
    folder = filled(folder / "run", MILLION)

    def floor():
        with (folder / "metrics.jsonl").open() as lines:
            for line in lines:
                json.loads(line)

    def restart_without_state():
        with Run(folder) as run:
            run.log(MILLION - 1000, VALUES)

    show = [Path(sys.executable).with_name("tk-log"), "show", folder]
    contenders = {
        "json.loads of each line": floor,
        "read_metrics": lambda: read_metrics(folder),
        "tk-log show": lambda: subprocess.run(show, check=True, capture_output=True),
        "restart": lambda: resumed(folder, MILLION - 100).close(),
        "restart without the Run in the state": restart_without_state,
    }
    seconds = {}
    for name, function in contenders.items():  # Once each, as a restart changes the file.
        start = time.perf_counter()
        function()
        seconds[name] = time.perf_counter() - start
    report("A million rows", seconds, peer="json.loads of each line")


def progress_lines(folder):
    items = range(200_000)
    contenders = {
        "tk": lambda: sum(progress(items)),
        "tqdm": lambda: sum(tqdm(items)),
        "floor, the bare loop": lambda: sum(items),
    }
    with contextlib.redirect_stderr(io.StringIO()):
        seconds = measure(contenders)
    report("progress over 200,000 items", seconds, peer="tqdm")
    print(f"  tk, for each item: {duration(seconds['tk'] / len(items))}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (meters, memory, log, million)}
    parts["progress"] = progress_lines
    describe_machine()
    create_logger(level=logging.WARNING)
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
