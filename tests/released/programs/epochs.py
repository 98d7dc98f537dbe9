"""A training script written for release 0.1.0: `program.py FOLDER [STEP_TO_DIE_AFTER]`.

Its results are recorded, so never edit it. They are the same on any CPU: it draws only integers,
sums at most two numbers at a time outside tk, and each optimizer factor is a power of two.
"""

import json
import os
import random
import signal
import sys

import numpy as np
import torch

import tk_all as tk


class Points:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        x = torch.randint(1, 9, (5,)) + random.getrandbits(2) + int(np.random.randint(3))
        return x.float() / 7, torch.full((5,), index) / 11


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(9, (5,)) / 3)

    def forward(self, x):
        return self.weight * x * torch.randint(2, x.shape)


def backward(x, y):
    error = model(x) - y
    (error * error).sum().backward()
    meters.update(worst=error.abs().max(), n=len(x))
    state["seen"].obj += len(x)


folder, *last_step = sys.argv[1:]
world = tk.init()
run, meters, recent = tk.Run(folder, {"epochs": 4}), tk.Meters(), tk.AverageMeter(window=2)
table = tk.Table(run.dir / "epochs.tsv", ["epoch", "drawn"], append=False)
tk.seed_everything(0, deterministic=True, per_rank=True)
loader = tk.Loader(Points(), 6, micro_batch_size=2, shuffle=True, seed=1, num_workers=1)
weighted = tk.Loader(range(9), 3, weights=range(1, 10), seed=2)
model = tk.parallelize(Scale())
optimizer = tk.build_optimizer(model, {"name": "SGD", "lr": 2**-5, "momentum": 0.5})
scheduler = tk.build_lr_scheduler(optimizer, {"milestones": [1, 3], "gamma": 0.5}, len(loader))
ema = tk.EMA(model, decay=0.5)
state = {"rng": tk.RandomState()}
state.update(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema)
state.update(loader=loader, weighted=weighted, seen=tk.PerRank(0), drawn=[])
state.update(run=run, meters=meters, recent=recent, table=table)

checkpoints = tk.Checkpointer(
    run.dir / "checkpoints", state, every_steps=5, keep=1, best=("drawn", "max")
)
with run, table, checkpoints:
    step = checkpoints.restore()
    first_step, draws = step, weighted.steps(100)
    for epoch in loader.epochs(4):
        for micro_batches in tk.progress(loader, meters):
            optimizer.zero_grad()
            if epoch % 2:
                for x, y in micro_batches:
                    backward(x, y)
            else:
                for index, (x, y) in tk.accumulate(model, micro_batches):
                    with tk.seeded(0, step, index):
                        backward(x, y)
            tk.clip_grads(model, 1000)
            optimizer.step()
            scheduler.step()
            ema.update()
            state["drawn"] += tk.all_gather(next(draws)).tolist()
            recent.update(state["drawn"][-1])
            step += 1
            if step % 3 == 0:
                run.log(step, {**meters.flush(), "lr": scheduler.get_last_lr()[0]})
            checkpoints.maybe_save(step)
            if last_step == [str(step)]:
                checkpoints.wait()
                tk.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        if world.is_main:
            table.log({"epoch": epoch, "drawn": recent.avg})
        if epoch in (0, 3):
            checkpoints.save(step, {"drawn": -step})

seen = tk.all_gather(state["seen"].obj)
if world.is_main:
    [weight] = model.parameters()
    tensors = weight, ema.module.weight, optimizer.state[weight]["momentum_buffer"]
    result = {
        "first_step": first_step,
        "tensors": [[number.hex() for number in tensor.tolist()] for tensor in tensors],
        "drawn": state["drawn"],
        "seen": seen,
        "best": checkpoints.best_path.name,
        "rows": [row | {"time": 0} for row in tk.read_metrics(folder)],
        "table": (run.dir / "epochs.tsv").read_text(),
    }
    (run.dir / "result.json").write_text(json.dumps(result) + "\n")
