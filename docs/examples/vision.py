"""Train a timm classifier on tar shards, with albumentations, an EMA and early stopping.

python vision_data.py data/digits
python vision.py --out runs/vision
torchrun --nproc-per-node 3 vision.py --out runs/vision --checkpoints s3://bucket/runs/vision \
    --train 's3://bucket/digits/train-*.tar' --val 's3://bucket/digits/val-*.tar'

Kill it at any time and start it again. The best three checkpoints stay; this exports the first:

tk-ckpt export runs/vision ema best.safetensors --best accuracy:max
"""

import argparse
import functools

import albumentations as A
import cv2
import numpy as np
import timm
import torch
import torch.nn.functional as F

import tk_all as tk


def decode(sample, pipeline):
    """A sample is a `jpg` or a `png`, and its class as a number in `cls`."""
    encoded = np.frombuffer(sample.get("jpg") or sample["png"], np.uint8)
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    return pipeline(image=image)["image"], int(sample["cls"])


def load_data(args, mean, std):
    resize = [A.SmallestMaxSize(args.size), A.CenterCrop(args.size, args.size)]
    # The Loader seeds these for each sample, so they need no seed and no place in the checkpoint.
    augment = [
        A.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-10, 10), p=0.8),
        A.RandomBrightnessContrast(),
        A.CoarseDropout(p=0.25),
    ]

    def shards(paths, steps):
        pipeline = A.Compose([*steps, A.Normalize(mean, std), A.ToTensorV2()])
        return tk.Files(paths, transform=functools.partial(decode, pipeline=pipeline))

    return shards(args.train, resize + augment), shards(args.val, resize)


@torch.no_grad()
def evaluate(model, loader):
    """Each sample counts once, on any number of ranks, and all ranks get the same scores."""
    meters = tk.Meters()
    for x, y in loader:
        logits = model(x)
        right = (logits.argmax(1) == y).double().mean()
        meters.update(val_loss=F.cross_entropy(logits, y), accuracy=right, n=len(y))
    return meters.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/vision", help="the run's folder")
    parser.add_argument("--checkpoints", help="a folder or an s3:// URL; default: inside --out")
    parser.add_argument("--train", default="data/digits/train-*.tar", help="local or s3://")
    parser.add_argument("--val", default="data/digits/val-*.tar", help="local or s3://")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--model", default="resnet10t", help="a timm name")
    parser.add_argument("--size", type=int, default=32, help="pixels")
    parser.add_argument("--epochs", type=int, default=30, help="at most")
    parser.add_argument("--patience", type=int, default=4, help="epochs without a better accuracy")
    parser.add_argument("--batch-size", type=int, default=96, help="over all ranks")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--workers", type=int, default=2, help="for each rank")
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    return parser.parse_args()


def main():
    args = parse_arguments()
    cv2.setNumThreads(0)  # The workers are the parallelism, and OpenCV's threads may hang a fork.
    world = tk.init()
    run, meters = tk.Run(args.out, args), tk.Meters()
    tk.seed_everything(0, deterministic=True, per_rank=True)

    network = timm.create_model(args.model, num_classes=args.classes, drop_rate=0.1)
    model = tk.parallelize(network.to(world.device))
    ema = tk.EMA(model)
    colours = timm.data.resolve_model_data_config(network)
    train_set, val_set = load_data(args, colours["mean"], colours["std"])
    reading = {"num_workers": args.workers, "device": world.device}
    loader = tk.Loader(train_set, args.batch_size, shuffle=True, drop_last=True, seed=0, **reading)
    val_loader = tk.Loader(val_set, args.batch_size, **reading)

    optimizer = tk.build_optimizer(model, {"lr": args.lr, "weight_decay": 0.05, "no_decay": True})
    schedule = {"policy": "Cosine", "epochs": args.epochs, "warmup_epochs": 1}
    scheduler = tk.build_lr_scheduler(optimizer, schedule, len(loader))
    state = {
        "model": model,
        "ema": ema,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "meters": meters,
        "run": run,
        "best_accuracy": -1.0,
        "stale_epochs": 0,
    }

    checkpoints = tk.Checkpointer(
        args.checkpoints or run.dir / "checkpoints",
        state,
        every_steps=args.save_every,
        keep=2,
        best=("accuracy", "max", 3),
    )
    with run, checkpoints:
        checkpoints.restore()
        for epoch in loader.epochs(args.epochs):
            # Tested at the top, or a stopped run that is started again would train one more epoch.
            if state["stale_epochs"] >= args.patience:
                run.logger.info("Stopping early: %d epochs brought nothing.", args.patience)
                break
            model.train()
            for x, y in tk.progress(loader, meters):
                loss = F.cross_entropy(model(x), y, label_smoothing=0.1)
                optimizer.zero_grad()
                loss.backward()
                tk.clip_grads(model, 1.0)
                optimizer.step()
                scheduler.step()
                # The decay starts low, so that the average soon forgets the random weights.
                ema.update(min(0.999, loader.step / (loader.step + 9)))
                meters.update(loss=loss, n=len(y))
                checkpoints.maybe_save(loader.step)

            scores = evaluate(ema.module, val_loader)
            run.log(loader.step, meters.flush() | scores)
            run.logger.info("epoch %d: EMA accuracy %.1f%%", epoch, 100 * scores["accuracy"])
            if scores["accuracy"] > state["best_accuracy"]:
                state.update(best_accuracy=scores["accuracy"], stale_epochs=0)
            else:
                state["stale_epochs"] += 1
            checkpoints.save(loader.step, scores)  # Last, since a restart begins here.

        checkpoints.wait()
        run.logger.info("Best: %.1f%%, in %s", 100 * state["best_accuracy"], checkpoints.best_path)


if __name__ == "__main__":
    main()
