"""A first port as release 0.3.0 documents it: `plain.py FOLDER [STEP_TO_DIE_AFTER]`.

It lists no generators, saves a plain object and a module's attributes, has four micro-batches for
three ranks, and logs after the save. Its results are recorded, so never edit it. Gradients are
small integers and learning rates are powers of two, so that no CPU rounds them in another way.
"""

import collections
import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch

import tk_all as tk

DATA = Path(__file__).parents[1] / "samples/data"


class Replay:
    def __init__(self):
        self.items, self.generator = collections.deque(maxlen=300), np.random.default_rng(1)

    def add(self, step):
        self.items += [(np.full(2, step + n, "int16"), n / 4, n % 2 == 0) for n in range(80)]

    def draw(self):
        state, reward, done = self.items[self.generator.bit_generator.random_raw() % 40]
        return int(state[0]) + reward + done


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(9, (2,)) / 4)
        self.register_buffer("shift", torch.zeros(2), persistent=False)
        self.updates = 0

    def forward(self, x):
        return self.weight * (x % 4) * torch.randint(2, x.shape) + self.shift + self.updates


def decode(row):
    return torch.tensor([row["x"], random.randrange(8)])


folder, last_step = Path(sys.argv[1]), sys.argv[2:]
world = tk.init()
run, meters = tk.Run(folder / "logs", {"steps": 13, "hf_token": "not a real one"}), tk.Meters()
tk.seed_everything(0, deterministic=True)
data = tk.Files(f"{DATA}/lines-*.jsonl*", transform=decode, cache=folder / "cache")
loader = tk.Loader(data, 8, micro_batch_size=2, shuffle=True, seed=3)
model, replay = tk.parallelize(net := Net()), Replay()
optimizer = tk.build_optimizer(model, {"name": "SGD", "lr": 2**-5, "momentum": 0.5})
state = {"model": model, "optimizer": optimizer, "loader": loader}
state.update(replay=replay, run=run, meters=meters)

with run, tk.Checkpointer(folder / "checkpoints", state, every_steps=5, keep=1) as checkpoints:
    first_step = checkpoints.restore()
    for micro_batches in loader.steps(13):
        optimizer.zero_grad()
        for index, x in tk.accumulate(model, micro_batches):
            with tk.seeded(0, loader.step, index):
                (model(x) - x % 5).abs().sum().backward()
            meters.update(samples=1, numbers=x[:, 0].sum() / len(x), n=len(x))
        optimizer.step()
        net.updates += 1
        net.shift -= torch.randint(3, (2,))
        replay.add(loader.step)
        drawn = replay.draw() + random.randrange(9)
        checkpoints.maybe_save(loader.step)
        run.log(loader.step, {**meters.flush("sum"), "drawn": drawn})
        if last_step == [str(loader.step)]:
            checkpoints.wait()
            tk.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

if world.is_main:
    result = {
        "first_step": first_step,
        "tensors": [[number.hex() for number in t.tolist()] for t in (net.weight, net.shift)],
        "rows": [row | {"time": 0} for row in tk.read_metrics(run.dir)],
    }
    (folder / "result.json").write_text(json.dumps(result) + "\n")
