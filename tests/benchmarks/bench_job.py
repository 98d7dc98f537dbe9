"""One whole training job, with loading, metrics and checkpoints: plain torch, accelerate and tk.

Parts: resnet, mlp.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from harness import describe_machine, measure, report
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18

import tk_all as tk

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
BATCH, WORKERS, LONGER = (128, 8, 10) if CUDA else (32, 1, 1)
EPOCHS, LOG_EVERY = 2, 5
FOLDER = Path(tempfile.gettempdir()) / f"tk-bench-job-{os.getpid()}"


class Job(NamedTuple):
    build: Callable[[], nn.Module]
    size: int
    steps_per_epoch: int
    save_every: int
    rounds: int = 5


def mlp():
    hidden = nn.Linear(3 * 32 * 32, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(2048, 10))


# Both have some 11 million parameters. The MLP's short step leaves more time to the rest.
JOBS = {
    "resnet": Job(lambda: resnet18(num_classes=10), 224 if CUDA else 32, 20 * LONGER, 10 * LONGER),
    "mlp": Job(mlp, 32, 40 * LONGER, 20 * LONGER, rounds=3),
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


def update(model, optimizer, scheduler, x, y, backward=torch.Tensor.backward):
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=CUDA):
        loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()
    scheduler.step()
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


def compare(name):
    job = JOBS[name]
    contenders = {
        "plain torch": lambda: plain(job),
        "accelerate": lambda: with_accelerate(job),
        "tk": lambda: with_tk(job),
        "tk, deterministic kernels": lambda: with_tk(job, deterministic=True),
        "floor: the updates alone, on a resident batch": lambda: floor(job),
    }
    try:
        seconds = measure(contenders, rounds=job.rounds, setup=start_afresh)
    finally:
        shutil.rmtree(FOLDER, ignore_errors=True)
    title = f"{name}: {EPOCHS * job.steps_per_epoch} steps, a checkpoint every {job.save_every}"
    report(title, seconds, peer=min("plain torch", "accelerate", key=seconds.get), target=1)


if __name__ == "__main__":
    describe_machine()
    torch.set_num_threads(1)
    for part in sys.argv[1:] or JOBS:
        compare(part)
