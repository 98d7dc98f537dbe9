"""Pretraining as release 0.2.0 documents it: `shards.py FOLDER [STEP_TO_DIE_AFTER]`.

Shuffled shards and tokens in a Mix, workers, `accumulate`, Muon beside AdamW, and an EMA. Its
results are recorded, so never edit it. Gradients are small integers and learning rates are powers
of two, so that no CPU rounds them in another way.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch

import tk_all as tk

DATA = Path(__file__).parents[1] / "samples/data"


def decode(row):
    number = int(row["cls"]) if "cls" in row else row["x"]
    return torch.tensor([number, random.randrange(8), int(torch.randint(8, ()))])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(torch.randint(9, (3, 3)) / 4)
        self.bias = torch.nn.Parameter(torch.randint(9, (3,)) / 4)

    def forward(self, x):
        return self.matrix.diagonal() * (x % 4) * torch.randint(2, x.shape) + self.bias


folder, *last_step = sys.argv[1:]
world = tk.init()
run, meters = tk.Run(folder, {"steps": 16}), tk.Meters()
tk.seed_everything(0, deterministic=True)
options = {"transform": decode, "cache": run.dir / "cache"}
data = tk.Mix(
    {
        "lines": (tk.Files(f"{DATA}/lines-*.jsonl*", **options), 2),
        "archives": (tk.Files(f"{DATA}/archive-{{0..1}}.tar.gz", **options), 1),
        "tokens": (tk.Tokens(DATA / "tokens.bin", 2, dtype="uint16"), 1),
    }
)
loader = tk.Loader(data, 12, micro_batch_size=2, shuffle=True, seed=3, num_workers=2)
table = tk.Loader(tk.Files(DATA / "table.parquet", **options), 6, shuffle=True, seed=4)
model = tk.parallelize(Net())
muon = {"match": "matrix", "name": "Muon", "momentum": 0.5}
optimizer = tk.build_optimizer(
    model, {"lr": 2**-4, "betas": (0.5, 0.5), "weight_decay": 0, "groups": [muon]}
)
scheduler = tk.build_lr_scheduler(
    optimizer, {"policy": "WarmupStableDecay", "steps": 16, "warmup_steps": 2, "decay_steps": 2}
)
ema = tk.EMA(model, decay=0.5)
state = {"rng": tk.RandomState()}
state.update(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, loader=loader)
state.update(table=table, run=run, meters=meters, batches=[])

with run, tk.Checkpointer(run.dir / "checkpoints", state, every_steps=5, keep=1) as checkpoints:
    first_step, records = checkpoints.restore(), table.steps()
    for micro_batches in tk.progress(loader.steps(16), meters):
        optimizer.zero_grad()
        for index, x in tk.accumulate(model, micro_batches):
            with tk.seeded(0, loader.step, index):
                error = (model(x) - x % 5).abs()
                (3 * error).sum().backward()
            meters.update(worst=error.max(), n=len(x))
        optimizer.step()
        scheduler.step()
        ema.update()
        both = tk.all_gather(torch.cat(micro_batches)), tk.all_gather(next(records))
        state["batches"].append(" ".join(map(str, torch.cat(both)[:, 0].tolist())))
        if loader.step % 3 == 0:
            run.log(loader.step, {**meters.flush(), "lr": scheduler.get_last_lr()})
        checkpoints.maybe_save(loader.step)
        if last_step == [str(loader.step)]:
            checkpoints.wait()
            tk.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

if world.is_main:
    tensors = *model.parameters(), *ema.module.parameters()
    rows = tk.read_metrics(folder)
    result = {
        "first_step": first_step,
        "tensors": [[number.hex() for number in tensor.flatten().tolist()] for tensor in tensors],
        "batches": state["batches"],
        "rows": [row | {"time": 0} for row in rows],
        "rates": [[row["step"], *row["lr"]] for row in rows],
    }
    (run.dir / "result.json").write_text(json.dumps(result) + "\n")
