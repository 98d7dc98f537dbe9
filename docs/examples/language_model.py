"""Train a small GPT on the bytes of a text file, by steps.

python language_model.py --out runs/gpt --text book.txt
torchrun --nproc-per-node 3 language_model.py --out runs/gpt --text book.txt

Without --fsdp, a run may move to any number of ranks up to 6, and keeps its bits.
"""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import Dataset

import tk_all as tk

VOCABULARY = 256
HEAD_WIDTH = 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp(x))


class GPT(nn.Module):
    def __init__(self, width, layers, context):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)))


class Windows(Dataset):
    """Consecutive pieces of the token file, each with the token that follows it."""

    def __init__(self, tokens, context):
        self.tokens, self.context = tokens, context

    def __len__(self):
        return (len(self.tokens) - 1) // self.context

    def __getitem__(self, index):
        start = index * self.context
        return torch.from_numpy(self.tokens[start : start + self.context + 1].astype(np.int64))


def write_tokens(text, path):
    """A token is a byte here. Put your tokenizer in this place."""
    partial = path.with_suffix(".partial")  # A kill must not leave half a file under the name.
    if text:
        shutil.copyfile(text, partial)
    else:
        partial.write_text("\n".join(topics.values()), "utf-8")
    partial.replace(path)


def load_data(args, path):
    # Whole batches are held out: under FSDP2 every rank must make the same number of forwards.
    held_out = args.eval_batches * args.batch_size * args.context + 1
    with tk.main_first():
        if not path.exists():
            write_tokens(args.text, path)
    if (size := path.stat().st_size) < 2 * held_out:
        raise SystemExit(
            f"{path} has {size} tokens, and {2 * held_out} are needed. Lower --eval-batches or "
            "--context, or start a new run on a longer --text."
        )
    tokens = np.memmap(path, np.uint8, "r")
    return Windows(tokens[:-held_out], args.context), Windows(tokens[-held_out:], args.context)


def build_model(args, world):
    model = GPT(args.width, args.layers, args.context).to(world.device)
    if args.compile:
        for block in model.blocks:
            block.compile(dynamic=False)  # Or its kernels would depend on the shapes seen so far.
    if not args.fsdp or world.size == 1:
        return tk.parallelize(model)
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def next_token_loss(model, windows):
    with torch.autocast(windows.device.type, torch.bfloat16):
        logits = model(windows[:, :-1])
    return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    meters = tk.Meters()
    for windows in loader:
        meters.update(held_out_loss=next_token_loss(model, windows), n=len(windows))
    model.train()
    return meters.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="runs/gpt", help="the run's folder")
    parser.add_argument("--text", type=Path, help="default: Python's own language reference")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--micro-batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--eval-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--eval-batches", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    args = parser.parse_args()
    if args.text and not args.text.is_file():
        parser.error(f"--text {args.text} is not a file")
    if args.width % HEAD_WIDTH:
        parser.error(f"--width {args.width} is not a multiple of {HEAD_WIDTH}")
    return args


def main():
    args = parse_arguments()
    torch.set_num_threads(1)  # The thread count changes bits, and torchrun changes the default.
    world = tk.init()
    run, meters = tk.Run(args.out, args), tk.Meters()
    # One seed for all ranks, as fully_shard broadcasts no weights. `seeded` varies the dropout.
    tk.seed_everything(0, deterministic=True)

    train_set, held_out_set = load_data(args, run.dir / "tokens.bin")
    loader = tk.Loader(
        train_set,
        args.batch_size,
        micro_batch_size=args.micro_batch,
        shuffle=True,
        seed=0,
        num_workers=args.workers,
        device=world.device,
    )
    held_out_loader = tk.Loader(held_out_set, args.batch_size, device=world.device)
    model = build_model(args, world)
    optimizer = tk.build_optimizer(
        model, {"lr": args.lr, "betas": (0.9, 0.95), "weight_decay": 0.1, "no_decay": True}
    )
    scheduler = tk.build_lr_scheduler(
        optimizer, {"policy": "Cosine", "steps": args.steps, "warmup_steps": args.steps // 10}
    )
    state = {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "loader": loader,
        "meters": meters,
        "run": run,
    }

    checkpoints = tk.Checkpointer(
        run.dir / "checkpoints", state, keep=2, best=("held_out_loss", "min")
    )
    with run, checkpoints:
        step = checkpoints.restore()
        for micro_batches in tk.progress(loader.steps(args.steps), meters):
            optimizer.zero_grad()
            for index, windows in tk.accumulate(model, micro_batches):
                with tk.seeded(0, step, index):
                    loss = next_token_loss(model, windows)
                    loss.backward()
                meters.update(loss=loss, n=len(windows))
            tk.clip_grads(model, 1.0)
            optimizer.step()
            scheduler.step()
            step += 1
            if step % 10 == 0:
                run.log(step, {**meters.flush(), "lr": scheduler.get_last_lr()[0]})
            # All of a step's work comes before its checkpoint, since a restart begins after it.
            if step % args.eval_every == 0 or step == args.steps:
                scores = evaluate(model, held_out_loader)
                run.log(step, scores)
                run.logger.info("step %d: held-out loss %.3f", step, scores["held_out_loss"])
                checkpoints.save(step, scores)
            checkpoints.maybe_save(step)
        checkpoints.wait()
        run.logger.info("best checkpoint: %s", checkpoints.best_path)


if __name__ == "__main__":
    main()
