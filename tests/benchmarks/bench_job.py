"""One whole training job, with loading, metrics and checkpoints: plain torch, accelerate and tk."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from harness import describe_machine, measure, report
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet18

import tk_all as tk

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
SIZE, BATCH, WORKERS = (224, 128, 8) if CUDA else (32, 32, 1)
EPOCHS, STEPS_PER_EPOCH, SAVE_EVERY, LOG_EVERY = (2, 200, 100, 10) if CUDA else (2, 20, 10, 5)
FOLDER = Path(tempfile.gettempdir()) / f"tk-bench-job-{os.getpid()}"


class Pictures(Dataset):
    pool = torch.randint(256, (64, 3, SIZE + 8, SIZE + 8), dtype=torch.uint8)

    def __len__(self):
        return BATCH * STEPS_PER_EPOCH

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        return self.pool[index % 64, :, top : top + SIZE, left : left + SIZE] / 255, index % 10


def stock_parts():
    """The peers get the same fused optimizer as tk, and persistent workers."""
    model = resnet18(num_classes=10).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [STEPS_PER_EPOCH])
    loader = DataLoader(
        Pictures(), BATCH, True, num_workers=WORKERS, pin_memory=CUDA, persistent_workers=True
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


def stock_loop(loader, learn, save):
    step, total = 0, 0.0
    with (FOLDER / "metrics.jsonl").open("w") as log:
        for _ in range(EPOCHS):
            for x, y in loader:
                total += learn(x, y).item()
                step += 1
                if step % LOG_EVERY == 0:
                    print(json.dumps({"step": step, "loss": total / LOG_EVERY}), file=log)
                    total = 0.0
                if step % SAVE_EVERY == 0:
                    save()


def plain():
    *parts, loader = stock_parts()
    stock_loop(
        loader,
        lambda *batch: update(*parts, *(t.to(DEVICE, non_blocking=True) for t in batch)),
        lambda: torch.save([part.state_dict() for part in parts], FOLDER / "last.pt"),
    )


def with_accelerate():
    project = ProjectConfiguration(str(FOLDER), automatic_checkpoint_naming=True, total_limit=3)
    accelerator = Accelerator(project_config=project)
    *parts, loader = accelerator.prepare(*stock_parts())
    stock_loop(
        loader, lambda x, y: update(*parts, x, y, accelerator.backward), accelerator.save_state
    )


def with_tk(deterministic=False):
    run, meters = tk.Run(FOLDER), tk.Meters()
    tk.seed_everything(0, deterministic=deterministic, per_rank=True)
    model = tk.parallelize(resnet18(num_classes=10).to(DEVICE))
    loader = tk.Loader(Pictures(), BATCH, shuffle=True, seed=0, num_workers=WORKERS, device=DEVICE)
    optimizer = tk.build_optimizer(model, {"lr": 1e-3})
    scheduler = tk.build_lr_scheduler(optimizer, {"milestones": [1]}, len(loader))
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
    state |= {"rng": tk.RandomState(), "meters": meters, "run": run}
    with run, tk.Checkpointer(FOLDER / "checkpoints", state, every_steps=SAVE_EVERY) as checkpoints:
        step = checkpoints.restore()
        for _ in loader.epochs(EPOCHS):
            for x, y in loader:
                meters.update(loss=update(model, optimizer, scheduler, x, y), n=len(y))
                step += 1
                if step % LOG_EVERY == 0:
                    run.log(step, meters.flush())
                checkpoints.maybe_save(step)


def floor():
    *parts, _ = stock_parts()
    x, y = torch.rand(BATCH, 3, SIZE, SIZE, device=DEVICE), torch.arange(BATCH, device=DEVICE) % 10
    for _ in range(EPOCHS * STEPS_PER_EPOCH):
        update(*parts, x, y)


def start_afresh():
    tk.set_deterministic(False)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.sync()


def main():
    describe_machine()
    torch.set_num_threads(1)
    contenders = {
        "plain torch": plain,
        "accelerate": with_accelerate,
        "tk": with_tk,
        "tk, deterministic kernels": lambda: with_tk(deterministic=True),
        "floor: the updates alone, on a resident batch": floor,
    }
    try:
        seconds = measure(contenders, setup=start_afresh)
    finally:
        shutil.rmtree(FOLDER, ignore_errors=True)
    title = f"ResNet-18, {EPOCHS * STEPS_PER_EPOCH} steps, a checkpoint every {SAVE_EVERY}"
    report(title, seconds, peer=min("plain torch", "accelerate", key=seconds.get), target=1)


if __name__ == "__main__":
    main()
