"""One whole training job, with loading, metrics and checkpoints: plain torch, accelerate and tk.

Parts: resnet, mlp. With `peers`, it also runs accelerate, and tk with deterministic kernels.

The machine's speed drifts by more than the contenders differ. They all do the same arithmetic, so
what each adds is its total time less the user CPU time of its updates, less the same for the floor.
"""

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
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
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
IN_UPDATES = np.zeros(3)  # The sums of `clocks` over the updates of this run.


class Job(NamedTuple):
    build: Callable[[], nn.Module]
    size: int
    steps_per_epoch: int
    save_every: int
    rounds: int = 4


# Both have some 11 million parameters. The MLP's short step leaves more time to the rest.
JOBS = {
    "resnet": Job(lambda: resnet18(num_classes=10), 224 if CUDA else 32, 20 * LONGER, 10 * LONGER),
    "mlp": Job(mlp, 32, 40 * LONGER, 20 * LONGER, rounds=6),
}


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


def clocks():
    """Return the time, and this thread's CPU time in user code and in the kernel."""
    used, kernel = time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_stime
    return np.array([time.perf_counter(), used - kernel, kernel])


def update(model, optimizer, scheduler, x, y, backward=torch.Tensor.backward):
    before = clocks()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=CUDA):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    scheduler.step()
    IN_UPDATES[:] += clocks() - before
    return loss


def stock_loop(job, loader, learn, save):
    step, total = 0, 0.0
    with (FOLDER / "metrics.jsonl").open("w") as log:
        for _ in range(EPOCHS):
            for x, y in loader:
                total += learn(x, y).item()
                step += 1
                if step % LOG_EVERY == 0:
                    print(json.dumps({"step": step, "loss": total / LOG_EVERY}), file=log)
                    total = 0.0
                if step % job.save_every == 0:
                    save()


def plain(job):
    *parts, loader = stock_parts(job)
    stock_loop(
        job,
        loader,
        lambda *batch: update(*parts, *(t.to(DEVICE, non_blocking=True) for t in batch)),
        lambda: torch.save([part.state_dict() for part in parts], FOLDER / "last.pt"),
    )


def with_accelerate(job):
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
        for _ in loader.epochs(EPOCHS):
            for x, y in loader:
                meters.update(loss=update(model, optimizer, scheduler, x, y), n=len(y))
                step += 1
                if step % LOG_EVERY == 0:
                    run.log(step, meters.flush())
                checkpoints.maybe_save(step)


def floor(job):
    *parts, _ = stock_parts(job)
    x, y = (
        torch.rand(BATCH, 3, job.size, job.size, device=DEVICE),
        torch.arange(BATCH, device=DEVICE) % 10,
    )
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
    IN_UPDATES[:] = 0
    start = time.perf_counter()
    contender(job)
    if CUDA:
        torch.cuda.synchronize()
    total, (wall, user, kernel) = time.perf_counter() - start, IN_UPDATES
    return total, total - wall, kernel, wall - user - kernel


def spread(values):
    """Return the mean and its standard error."""
    return f"{values.mean():5.2f} +- {values.std(ddof=1) / len(values) ** 0.5:4.2f}"


def compare(name):
    job = JOBS[name]
    contenders = {"plain torch": plain, "tk": with_tk, "floor": floor}
    if "peers" in sys.argv:
        contenders["accelerate"] = with_accelerate
        contenders["tk, deterministic"] = functools.partial(with_tk, deterministic=True)
    runs = {name: [] for name in contenders}
    try:
        for contender in contenders.values():
            time_run(contender, job._replace(steps_per_epoch=1, save_every=2))  # Warms up.
        for number in range(int(os.environ.get("ROUNDS", job.rounds))):
            for turn in sorted(contenders, reverse=number % 2):
                runs[turn].append(time_run(contenders[turn], job))
    finally:
        shutil.rmtree(FOLDER, ignore_errors=True)

    print(f"\n{name}: {EPOCHS * job.steps_per_epoch} steps, a checkpoint every {job.save_every}")
    heads = "total, s", "of plain", "adds, s", "= outside", "+ kernel", "+ off CPU"
    print(f"{'':20}" + "".join(f"{head:>15}" for head in heads))
    totals = {name: np.array(rows)[:, 0] for name, rows in runs.items()}
    parts = {name: np.subtract(rows, runs["floor"])[:, 1:] for name, rows in runs.items()}
    adds = {name: rows.sum(axis=1) for name, rows in parts.items()}
    for name, total in totals.items():
        columns = total, total / totals["plain torch"], adds[name], *parts[name].T
        print(f"  {name:18}" + "".join(f"{spread(column):>15}" for column in columns))
    shares = adds["tk"] / adds["plain torch"]
    verdict = "met" if shares.mean() <= 0.5 else "MISSED"
    print(f"  tk adds {spread(shares)} of what plain torch adds; target, at most 0.5: {verdict}")


if __name__ == "__main__":
    describe_machine()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    # Whether glibc gives the gradients back to the kernel at each step is otherwise a matter of
    # luck, which changes a run's time by as much as its saves do.
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**25)
    LIBC.mallopt(M_TRIM_THRESHOLD, 2**30)
    for part in [word for word in sys.argv[1:] if word != "peers"] or JOBS:
        compare(part)
