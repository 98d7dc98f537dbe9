"""Pretrain a Hugging Face Llama on the data that pretrain_data.py writes.

python pretrain.py --data data --out runs/llama
torchrun --nproc-per-node 4 pretrain.py --data s3://my-bucket/data --out runs/llama \
    --checkpoints s3://my-bucket/llama --tensor-parallel 2

With both in a bucket, the job may lose its machine at any instant: run the same command on another.
"""

import argparse
import itertools
import math
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import tk_all as tk

END, PAD = 256, 257  # The other tokens are bytes.

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", required=True, help="a folder or an s3:// URL")
parser.add_argument("--out", default="runs/llama", help="a local folder for logs and metrics")
parser.add_argument("--checkpoints", help="a folder or an s3:// URL; default: OUT/checkpoints")
parser.add_argument("--fork", metavar="CHECKPOINT", help="start from another run's checkpoint")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--warmup-steps", type=int, default=10)
parser.add_argument("--decay-steps", type=int, default=0, help="a cooldown over the last steps")
parser.add_argument("--lr", type=float, default=1e-2)
parser.add_argument("--batch-size", type=int, default=24)
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--tensor-parallel", type=int, default=1, choices=[1, 2, 4])
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
parser.add_argument("--eval-every", type=int, default=100, metavar="STEPS", help="these saves stay")
args = parser.parse_args()

torch.set_num_threads(1)  # The thread count changes bits, and torchrun changes the default.
world = tk.init()
if world.size % args.tensor_parallel:
    parser.error(f"--tensor-parallel {args.tensor_parallel} does not divide {world.size} ranks")
run = tk.Run(args.out, args)
tk.seed_everything(0, deterministic=True)  # One seed, as fully_shard broadcasts no weights.

tokenizer = {"vocab_size": PAD + 1, "bos_token_id": END, "eos_token_id": END}
widths = {"hidden_size": args.width, "intermediate_size": 3 * args.width, "num_attention_heads": 4}
lengths = {"num_hidden_layers": args.layers, "max_position_embeddings": args.context}
config = LlamaConfig(**tokenizer, **widths, **lengths)
model = LlamaForCausalLM(config).to(world.device)
group = None  # The ranks that get different data. Tensor-parallel peers get the same.
if world.size > 1:
    shape = (world.size // args.tensor_parallel, args.tensor_parallel)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("dp", "tp"))
    group = mesh["dp"].get_group()
    plan = {"self_attn.[qkv]_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.[gu]*_proj": ColwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    for layer in model.model.layers:
        if args.tensor_parallel > 1:
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])

# Muon takes the layers' matrices, and AdamW the rest. With match_rms_adamw, one rate suits both.
muon = {"match": "model.layers.*", "name": "Muon", "adjust_lr_fn": "match_rms_adamw"}
adamw = {"lr": args.lr, "betas": (0.9, 0.95), "weight_decay": 0.1, "no_decay": True}
optimizer = tk.build_optimizer(model, {**adamw, "groups": [muon]})
phases = {"steps": args.steps, "warmup_steps": args.warmup_steps, "decay_steps": args.decay_steps}
scheduler = tk.build_lr_scheduler(optimizer, {"policy": "WarmupStableDecay", **phases})


def encode(row, anywhere=True):
    """Return a sample of a document's tokens: any part of it or its start, padded if short."""
    tokens, length = [END, *row["text"].encode(), END], args.context + 1
    # The loader seeds `random` for each sample, so a resumed run takes the same parts.
    start = random.randint(0, max(0, len(tokens) - length)) if anywhere else 0
    return torch.tensor((tokens + [PAD] * length)[start : start + length])


# With its indexes in the bucket, a new machine need not read every shard before its first step.
indexes = f"{args.data}/indexes" if args.data.startswith("s3://") else None
prose = tk.Files(f"{args.data}/prose/*.jsonl", transform=encode, indexes=indexes)
code = tk.Tokens(f"{args.data}/code/*.bin", args.context, dtype="uint16")
held_out = tk.Files(f"{args.data}/held-out.jsonl", transform=partial(encode, anywhere=False))
mixture = tk.Mix({"prose": (prose, 0.7), "code": (code, 0.3)})
reading = {"micro_batch_size": args.micro_batch, "num_workers": args.workers, "group": group}
loader = tk.Loader(mixture, args.batch_size, shuffle=True, seed=0, device=world.device, **reading)


def count_targets(tokens):
    return (tokens[:, 1:] != PAD).sum()


def next_token_loss(tokens):
    # Padding comes last, so causal attention needs no mask to keep it from the real tokens.
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        logits = model(tokens[:, :-1], use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD)


@torch.no_grad()
def evaluate():
    batches = tk.Loader(held_out, args.batch_size, device=world.device, group=group)
    # Under FSDP2 a forward pass is a collective, so a rank with no last batch runs on padding.
    padding = torch.full((1, args.context + 1), PAD, device=world.device)
    turns, scores = range(math.ceil(len(held_out) / args.batch_size)), tk.Meters(group=group)
    model.eval()
    for _, tokens in itertools.zip_longest(turns, batches, fillvalue=padding):
        scores.update(loss=next_token_loss(tokens), tokens=1, n=count_targets(tokens))
    model.train()
    sums = scores.flush("sum")
    return {"held_out_loss": sums["loss"] / sums["tokens"], "held_out_tokens": sums["tokens"]}


meters = tk.Meters(group=group)
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
state |= {"rng": tk.RandomState(group=group), "meters": meters, "run": run}
place = args.checkpoints or run.dir / "checkpoints"
checkpoints = tk.Checkpointer(place, state, every_steps=args.save_every, keep_every=args.eval_every)
with run, checkpoints:
    step = checkpoints.fork(args.fork) if args.fork else checkpoints.restore()
    for micro_batches in tk.progress(loader.steps(args.steps), meters):
        for index, tokens in tk.accumulate(model, micro_batches, weight=count_targets, group=group):
            with tk.seeded(0, step, index):  # For dropout, if the config has any.
                loss = next_token_loss(tokens)
                loss.backward()
            meters.update(loss=loss, n=count_targets(tokens))
        meters.update(grad_norm=tk.clip_grads(model, 1.0), n=len(micro_batches))
        lr = scheduler.get_last_lr()[0]
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        step += 1
        # All of a step's work comes before its checkpoint, since a restart begins after it.
        if step % 5 == 0:
            run.log(step, {**meters.flush(), "lr": lr})
        if step % args.eval_every == 0 or step == args.steps:
            run.log(step, scores := evaluate())
            run.logger.info("step %d: held-out loss %.3f", step, scores["held_out_loss"])
            checkpoints.save(step, scores)
        checkpoints.maybe_save(step)
    if world.rank == 0:
        config.save_pretrained(run.dir / "model")  # `tk-ckpt export` adds the weights.
