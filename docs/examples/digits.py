"""Train a small network on scikit-learn's digits. Kill it at any time and start it again.

python digits.py --out runs/digits
torchrun --nproc-per-node 3 digits.py --out runs/digits-on-3
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import tk_all as tk


class Jittered(Dataset):
    """Random shifts and noise. The Loader seeds the global generators for each sample."""

    def __init__(self, images, labels):
        self.images, self.labels = F.pad(images, (1, 1, 1, 1)), labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        top, left = torch.randint(3, (2,)).tolist()
        image = self.images[index, :, top : top + 8, left : left + 8]
        return image + 0.05 * torch.randn_like(image), self.labels[index]


def load_data():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    labels = torch.tensor(digits.target)
    held_out = torch.arange(len(labels)) % 5 == 0
    train_set = Jittered(images[~held_out], labels[~held_out])
    return train_set, TensorDataset(images[held_out], labels[held_out])


def build_network():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    head = nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)
    return nn.Sequential(*block(1, 16), *block(16, 32), nn.MaxPool2d(2), *head)


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    meters = tk.Meters()
    for x, y in loader:
        meters.update(accuracy=(model(x).argmax(1) == y).double().mean(), n=len(y))
    return meters.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/digits", help="the run's folder")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument(
        "--micro-batch", type=int, metavar="SIZE", help="16 gives the same bits on 1 to 6 ranks"
    )
    return parser.parse_args()


def main():
    args = parse_arguments()
    config = {
        "batch_size": 96,
        "bf16": args.bf16,
        "micro_batch_size": args.micro_batch,
        "optimizer": {"name": "AdamW", "lr": 1e-2, "weight_decay": 0.05, "no_decay": True},
        "scheduler": {"policy": "CosineAnnealingWarm", "epochs": args.epochs, "warmup_epochs": 1},
    }
    torch.set_num_threads(1)  # The thread count changes bits, and torchrun changes the default.
    world = tk.init()
    run, meters = tk.Run(args.out, config), tk.Meters()
    tk.seed_everything(0, deterministic=True, per_rank=True)

    train_set, test_set = load_data()
    loader = tk.Loader(
        train_set,
        config["batch_size"],
        micro_batch_size=config["micro_batch_size"],
        shuffle=True,
        seed=0,
        num_workers=args.workers,
        device=world.device,
    )
    test_loader = tk.Loader(test_set, 128, device=world.device)
    model = tk.parallelize(build_network().to(world.device))
    optimizer = tk.build_optimizer(model, config["optimizer"])
    scheduler = tk.build_lr_scheduler(optimizer, config["scheduler"], len(loader))
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "meters": meters,
        "run": run,
    }

    def backward(x, y):
        with torch.autocast(world.device.type, torch.bfloat16, enabled=args.bf16):
            loss = F.cross_entropy(model(x), y)
        loss.backward()
        meters.update(loss=loss, n=len(y))

    checkpoints = tk.Checkpointer(run.dir / "checkpoints", state, every_steps=args.save_every)
    with run, checkpoints:
        step = checkpoints.restore()
        for epoch in loader.epochs(args.epochs):
            model.train()
            for batch in tk.progress(loader, meters):
                optimizer.zero_grad()
                if args.micro_batch:
                    for index, micro_batch in tk.accumulate(model, batch):
                        with tk.seeded(0, step, index):  # Dropout must not depend on the rank.
                            backward(*micro_batch)
                else:
                    backward(*batch)
                tk.clip_grads(model, 5.0)
                optimizer.step()
                scheduler.step()
                step += 1
                if step % 6 == 0:
                    run.log(step, {**meters.flush(), "lr": scheduler.get_last_lr()[0]})
                checkpoints.maybe_save(step)
            scores = evaluate(model, test_loader)
            run.log(step, scores)
            run.logger.info("epoch %d: held-out accuracy %.1f%%", epoch, 100 * scores["accuracy"])
        checkpoints.save(step)


if __name__ == "__main__":
    main()
