"""Fine-tune a pretrained timm model: a new head, frozen BatchNorm, layer decay and an EMA.

python finetune.py --out runs/pets --images pets/    with one subfolder for each class
python finetune.py --out runs/digits-tuned           on scikit-learn's digits

tk-ckpt export runs/pets ema pets.safetensors --best ema_accuracy:max
"""

import argparse
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import tk_all as tk


class Transformed(Dataset):
    def __init__(self, pictures, indices, transform):
        self.pictures, self.indices, self.transform = pictures, indices, transform

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        picture, label = self.pictures[self.indices[index]]
        return self.transform(picture), label


def load_pictures(folder):
    """Return a sequence of (picture, label), and the number of classes."""
    if folder:
        pictures = ImageFolder(folder)
        return pictures, len(pictures.classes)
    from sklearn.datasets import load_digits

    digits = load_digits()
    pictures = [Image.fromarray((15 * x).astype("uint8")).convert("RGB") for x in digits.images]
    return list(zip(pictures, digits.target.tolist(), strict=True)), 10


def split(pictures, size, pretraining):
    """Hold out every fifth picture, and augment the others."""
    as_tensor = transforms.ToTensor(), transforms.Normalize(pretraining["mean"], pretraining["std"])
    random_crop = transforms.RandomResizedCrop(size, scale=(0.7, 1.0))
    centre_crop = transforms.Resize(size), transforms.CenterCrop(size)
    every = range(len(pictures))
    training = [index for index in every if index % 5]
    return (
        Transformed(pictures, training, transforms.Compose([random_crop, *as_tensor])),
        Transformed(pictures, every[::5], transforms.Compose([*centre_crop, *as_tensor])),
    )


def build_model(name, weights, classes):
    model = timm.create_model(name, num_classes=classes)
    with tk.main_first():  # One download, and not one for each rank.
        weights = weights or hf_hub_download(model.pretrained_cfg["hf_hub_id"], "model.safetensors")
    head = model.pretrained_cfg["classifier"]
    tk.load_weights(model, weights, drop=head, strict=True, ignore=head)
    tk.freeze_batchnorm(model)
    return model


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    meters = tk.Meters()
    for x, y in loader:
        meters.update(right=(model(x).argmax(1) == y).double().mean(), n=len(y))
    return meters.flush()["right"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/finetune", help="the run's folder")
    parser.add_argument("--images", type=Path, help="default: scikit-learn's digits")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a timm name")
    parser.add_argument("--weights", type=Path, help="default: the model's own, from the hub")
    parser.add_argument("--size", type=int, help="pixels; default: 224, or 32 for the digits")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=48)
    parser.add_argument("--lr", type=float, default=2e-3, help="the head's learning rate")
    parser.add_argument("--workers", type=int, default=0)
    return parser.parse_args()


def main():
    args = parse_arguments()
    world = tk.init()
    run, meters = tk.Run(args.out, args), tk.Meters()
    tk.seed_everything(0, deterministic="warn", per_rank=True)

    pictures, classes = load_pictures(args.images)
    network = build_model(args.model, args.weights, classes)
    size = args.size or (224 if args.images else 32)
    train_set, test_set = split(pictures, size, network.pretrained_cfg)
    reading = {"num_workers": args.workers, "device": world.device}
    loader = tk.Loader(train_set, args.batch_size, shuffle=True, seed=0, **reading)
    test_loader = tk.Loader(test_set, args.batch_size, **reading)

    model = tk.parallelize(network.to(world.device))
    ema = tk.EMA(model, decay=0.9)
    optimizer = tk.build_optimizer(
        model, {"lr": args.lr, "weight_decay": 0.05, "no_decay": True, "layer_decay": 0.9}
    )
    schedule = {"policy": "Cosine", "epochs": args.epochs, "warmup_epochs": args.epochs / 10}
    scheduler = tk.build_lr_scheduler(optimizer, schedule, len(loader))
    state = {
        "model": model,
        "ema": ema,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "meters": meters,
        "run": run,
    }

    checkpoints = tk.Checkpointer(run.dir / "checkpoints", state, best=("ema_accuracy", "max"))
    with run, checkpoints:
        checkpoints.restore()
        for epoch in loader.epochs(args.epochs):
            model.train()
            for x, y in tk.progress(loader, meters):
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                tk.clip_grads(model, 1.0)
                optimizer.step()
                scheduler.step()
                ema.update()
                meters.update(loss=loss, n=len(y))
                checkpoints.maybe_save(loader.step)
            scores = {
                **meters.flush(),
                "accuracy": accuracy(model, test_loader),
                "ema_accuracy": accuracy(ema.module, test_loader),
            }
            run.log(loader.step, scores)
            run.logger.info("epoch %d: EMA accuracy %.1f%%", epoch, 100 * scores["ema_accuracy"])
            checkpoints.save(loader.step, scores)


if __name__ == "__main__":
    main()
