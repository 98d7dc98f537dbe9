"""A spot instance's job as release 0.2.0 documents it: `bucket.py FOLDER [STEP_TO_DIE_AFTER]`.

FSDP2 under `accumulate`, a Stream, tokens and unshuffled shards, with the checkpoints and the rows
at the URL in CHECKPOINTS. Its results are recorded, so never edit it. It sums at most two numbers
at a time outside tk, and each optimizer factor is a power of two, so no CPU rounds in another way.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tk_all as tk

DATA = Path(__file__).parents[1] / "samples/data"


class Numbers:
    def __init__(self, lane, lanes, epoch):
        self.numbers, self.done = [7 * n % 90 + epoch for n in range(90)][lane::lanes], 0

    def __iter__(self):
        for number in self.numbers[self.done :]:
            self.done += 1
            if number % 5:
                yield torch.cat(
                    [torch.tensor([number, random.randrange(9)]), torch.randint(9, (3,))]
                )

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(9, (5,)) / 3)

    def forward(self, x):
        return self.weight * x * torch.randint(2, x.shape)


folder, *last_step = sys.argv[1:]
world = tk.init()
if not dist.is_initialized():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
run, meters = tk.Run(folder, {"steps": 12}, carry_rows=True), tk.Meters()
tk.seed_everything(0, deterministic=True)
model = fully_shard(Scale(), mesh=init_device_mesh("cpu", (world.size,)))
optimizer = tk.build_optimizer(model, {"name": "SGD", "lr": 2**-5, "momentum": 0.5})
scheduler = tk.build_lr_scheduler(optimizer, {"milestone_steps": [3, 9], "gamma": 0.5})
ema = tk.EMA(model, decay=0.5)
loader = tk.Loader(tk.Stream(Numbers, lanes=3), 12, micro_batch_size=2, seed=5, num_workers=1)
web = tk.Tokens(DATA / "tokens.bin", 2, dtype="uint16")
code = tk.Tokens(DATA / "tokens.npy", 2)
tokens = tk.Loader(tk.Mix({"web": (web, 0.7), "code": (code, 0.3)}), 6, shuffle=True, seed=6)
lines = tk.Files(f"{DATA}/lines-*.jsonl*", transform=lambda row: row["x"], cache=run.dir / "cache")
held_out = tk.Loader(lines, 6)
state = {"rng": tk.RandomState()}
state.update(model=model, optimizer=optimizer, scheduler=scheduler, ema=ema, loader=loader)
state.update(tokens=tokens, held_out=held_out, run=run, meters=meters)

with run, tk.Checkpointer(os.environ["CHECKPOINTS"], state, every_steps=5, keep=1) as checkpoints:
    first_step, others = checkpoints.restore(), zip(tokens.steps(), held_out.steps(), strict=True)
    for micro_batches in loader.steps(12):
        optimizer.zero_grad()
        for index, x in tk.accumulate(model, micro_batches, weight=lambda x: 1 + x[0, 0] % 3):
            with tk.seeded(0, loader.step, index):
                error = model(x / 16) - x % 3
                (error * error).sum().backward()
            meters.update(worst=error.abs().max(), n=len(x))
        norm = tk.clip_grads(model, 20)
        optimizer.step()
        scheduler.step()
        ema.update()
        words, numbers = map(tk.all_gather, next(others))
        row = {"norm": norm, "words": words[:, 0], "lines": numbers}
        run.log(loader.step, row | (meters.flush() if loader.step % 3 == 0 else {}))
        checkpoints.maybe_save(loader.step)
        if last_step == [str(loader.step)]:
            checkpoints.wait()
            tk.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

tensors = model.weight, ema.module.weight, optimizer.state[model.weight]["momentum_buffer"]
tensors = [tensor.full_tensor() for tensor in tensors]
if world.is_main:
    result = {
        "first_step": first_step,
        "tensors": [[number.hex() for number in tensor.tolist()] for tensor in tensors],
        "rows": [row | {"time": 0} for row in tk.read_metrics(folder)],
    }
    (run.dir / "result.json").write_text(json.dumps(result) + "\n")
