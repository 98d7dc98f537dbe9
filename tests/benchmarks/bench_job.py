"""One whole training job, with loading, metrics and checkpoints: plain torch, accelerate and tk.

python bench_job.py [resnet] [mlp] [peers] [ROUNDS]; `peers` adds accelerate, and tk with
deterministic kernels.

The machine's speed drifts by more than the contenders differ. They all do the same arithmetic, so
each run is also split into parts, and what a contender adds is the sum of all parts but that one.
"""

import collections
import ctypes
import functools
import gc
import json
import logging
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from harness import describe_machine
from killed_job import mlp
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18

import tk_all as tk

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
BATCH, WORKERS, LONGER = (128, 8, 10) if CUDA else (32, 1, 1)
EPOCHS, LOG_EVERY = 2, 5
FOLDER = Path(tempfile.gettempdir()) / f"tk-bench-job-{os.getpid()}"
LIBC, M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = ctypes.CDLL(None), -1, -3
ADDED = "start", "batches", "metrics", "saves", "end", "updates: kernel", "updates: off the CPU"


class Job(NamedTuple):
    build: Callable[[], nn.Module]
    size: int
    steps_per_epoch: int
    save_every: int
    rounds: int


# Both have some 11 million parameters. The MLP's short step leaves more time to the rest.
JOBS = {
    "resnet": Job(
        lambda: resnet18(num_classes=10), 224 if CUDA else 32, 20 * LONGER, 10 * LONGER, rounds=6
    ),
    "mlp": Job(mlp, 32, 40 * LONGER, 20 * LONGER, rounds=6),
}


class Watch:
    """Splits the time of a run into named parts."""

    def restart(self):
        self.parts, self._last = collections.Counter(), time.perf_counter()

    def lap(self, name):
        before, self._last = self._last, time.perf_counter()
        self.parts[name] += self._last - before

    def move(self, seconds, source, target):
        self.parts[source] -= seconds
        self.parts[target] += seconds


WATCH = Watch()


class Pictures(Dataset):
    def __init__(self, job):
        self.size, self.length = job.size, BATCH * job.steps_per_epoch
        self.pool = torch.randint(256, (64, 3, job.size + 8, job.size + 8), dtype=torch.uint8)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        picture = self.pool[index % 64, :, top : top + self.size, left : left + self.size]
        return picture / 255, index % 10


def stock_parts(job):
    """The peers get the same fused optimizer as tk, and persistent workers."""
    model = job.build().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [job.steps_per_epoch])
    loader = DataLoader(
        Pictures(job), BATCH, True, num_workers=WORKERS, pin_memory=CUDA, persistent_workers=True
    )
    return model, optimizer, scheduler, loader


def cpu_times():
    """Return this thread's CPU time in all, and in the kernel, where page faults count."""
    return np.array([time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_stime])


def update(model, optimizer, scheduler, x, y, backward=torch.Tensor.backward):
    WATCH.lap("batches")
    before = cpu_times()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=CUDA):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    scheduler.step()
    used, kernel = cpu_times() - before
    WATCH.lap("updates: off the CPU")
    WATCH.move(kernel, "updates: off the CPU", "updates: kernel")
    WATCH.move(used - kernel, "updates: off the CPU", "arithmetic")
    return loss


def stock_loop(job, loader, learn, save):
    step, total = 0, 0.0
    with (FOLDER / "metrics.jsonl").open("w") as log:
        WATCH.lap("start")
        for _ in range(EPOCHS):
            for x, y in loader:
                total += learn(x, y).item()
                step += 1
                if step % LOG_EVERY == 0:
                    print(json.dumps({"step": step, "loss": total / LOG_EVERY}), file=log)
                    total = 0.0
                WATCH.lap("metrics")
                if step % job.save_every == 0:
                    save()
                WATCH.lap("saves")


def plain(job):
    *parts, loader = stock_parts(job)
    stock_loop(
        job,
        loader,
        lambda *batch: update(*parts, *(t.to(DEVICE, non_blocking=True) for t in batch)),
        lambda: torch.save([part.state_dict() for part in parts], FOLDER / "last.pt"),
    )


def with_accelerate(job):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    project = ProjectConfiguration(str(FOLDER), automatic_checkpoint_naming=True, total_limit=3)
    accelerator = Accelerator(project_config=project)
    *parts, loader = accelerator.prepare(*stock_parts(job))
    stock_loop(
        job, loader, lambda x, y: update(*parts, x, y, accelerator.backward), accelerator.save_state
    )


def with_tk(job, deterministic=False):
    run, meters = tk.Run(FOLDER), tk.Meters()
    tk.seed_everything(0, deterministic=deterministic, per_rank=True)
    model = tk.parallelize(job.build().to(DEVICE))
    loader = tk.Loader(
        Pictures(job), BATCH, shuffle=True, seed=0, num_workers=WORKERS, device=DEVICE
    )
    optimizer = tk.build_optimizer(model, {"lr": 1e-3})
    scheduler = tk.build_lr_scheduler(optimizer, {"milestones": [1]}, len(loader))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"rng": tk.RandomState(), "meters": meters, "run": run}
    checkpoints = tk.Checkpointer(FOLDER / "checkpoints", state, every_steps=job.save_every)
    with run, checkpoints:
        step = checkpoints.restore()
        WATCH.lap("start")
        for _ in loader.epochs(EPOCHS):
            for x, y in loader:
                meters.update(loss=update(model, optimizer, scheduler, x, y), n=len(y))
                step += 1
                if step % LOG_EVERY == 0:
                    run.log(step, meters.flush())
                WATCH.lap("metrics")
                checkpoints.maybe_save(step)
                WATCH.lap("saves")


def floor(job):
    *parts, _ = stock_parts(job)
    x, y = (
        torch.rand(BATCH, 3, job.size, job.size, device=DEVICE),
        torch.arange(BATCH, device=DEVICE) % 10,
    )
    WATCH.lap("start")
    for _ in range(EPOCHS * job.steps_per_epoch):
        update(*parts, x, y)


def start_afresh():
    tk.set_deterministic(False)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.sync()
    gc.collect()
    LIBC.malloc_trim(0)


def time_run(contender, job):
    start_afresh()
    WATCH.restart()
    contender(job)
    if CUDA:
        torch.cuda.synchronize()
    WATCH.lap("end")
    return WATCH.parts


def show(runs):
    """Print means and their standard errors. Differences and ratios are taken within a round."""

    def seconds(name, parts):
        return np.array([sum(run[part] for part in parts) for run in runs[name]])

    def row(title, values):
        cells = (f"{v.mean():.2f} +- {v.std(ddof=1) / len(v) ** 0.5:.2f}" for v in values)
        print(f"  {title:34}" + "".join(f"{cell:>18}" for cell in cells))

    def above_floor(parts):
        return [seconds(name, parts) - seconds("floor", parts) for name in runs if name != "floor"]

    everything = *ADDED, "arithmetic"
    print(f"{'':36}" + "".join(f"{name:>18}" for name in runs))
    row("total, s", totals := [seconds(name, everything) for name in runs])
    row("of plain torch's", [total / totals[0] for total in totals])
    print("  above the floor, s")
    for part in everything:
        row(f"  {part}", above_floor([part]))
    row("  all but the arithmetic", added := above_floor(ADDED))
    row("of plain torch's", shares := [amount / added[0] for amount in added])
    verdict = "met" if shares[1].mean() <= 0.5 else "MISSED"
    print(f"  target, tk adds at most 0.5 of what plain torch adds: {verdict}", flush=True)


def compare(name, rounds, peers):
    job = JOBS[name]
    contenders = {"plain torch": plain, "tk": with_tk}
    if peers:
        contenders["accelerate"] = with_accelerate
        contenders["tk, deterministic"] = functools.partial(with_tk, deterministic=True)
    contenders["floor"] = floor
    runs = {turn: [] for turn in contenders}
    try:
        for contender in contenders.values():
            time_run(contender, job._replace(steps_per_epoch=1, save_every=2))  # Warms up.
        for number in range(rounds := rounds or job.rounds):
            for turn in sorted(contenders, reverse=number % 2):
                runs[turn].append(time_run(contenders[turn], job))
    finally:
        shutil.rmtree(FOLDER, ignore_errors=True)
    steps = EPOCHS * job.steps_per_epoch
    print(f"\n{name}: {steps} steps, a checkpoint every {job.save_every}, {rounds} rounds")
    show(runs)


if __name__ == "__main__":
    words = sys.argv[1:]
    if unknown := [word for word in words if not (word in (*JOBS, "peers") or word.isdecimal())]:
        sys.exit(f"Unknown parts {unknown}.\n\n{__doc__}")
    describe_machine()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    # Whether glibc gives the gradients back to the kernel at each step is otherwise a matter of
    # luck, which changes a run's time by as much as its saves do.
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**25)
    LIBC.mallopt(M_TRIM_THRESHOLD, 2**30)
    for part in [word for word in words if word in JOBS] or JOBS:
        compare(part, next((int(w) for w in words if w.isdecimal()), None), "peers" in words)
