"""A run and its cooldown as release 0.2.0 documents them: `fork.py FOLDER [STEP_TO_DIE_AFTER]`.

Rich values in `state`, torch's scheduler, `best`, `fork`, and rows that are logged after the save.
Its results are recorded, so never edit it. It sums at most two numbers at a time outside tk, and
each optimizer factor is a power of two, so no CPU rounds in another way.
"""

import collections
import dataclasses
import enum
import json
import os
import random
import signal
import sys
import typing
from pathlib import Path

import numpy as np
import torch

import tk_all as tk


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


class Record(typing.NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM
    stale: int = 0
    records: list = dataclasses.field(default_factory=list)


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randint(9, (5,)) / 3)
        self.noise = torch.Generator().manual_seed(1)

    def forward(self, x):
        return self.weight * x + torch.randint(2, (5,), generator=self.noise)


def share(counts, rank, world_size):
    return sum(counts) if rank == 0 else 0


def change(values, step):
    values["progress"].stale += values["python"].getrandbits(2)
    values["progress"].phase = phase = Phase(1 + step % 2)
    values["progress"].records.append(Record(step, phase))
    values["recent"].append(int(values["numpy"].bit_generator.random_raw() % 100))
    values["counts"][step % 3] += 1
    values["lists"][f"key {step % 2}"].append(np.float32(step) / 3)
    values["seen"].add(step * 2)
    values["array"][step % 3] += step
    values["half"] += step / 8
    values["odd"] = complex(step, -1), bytes([step]), range(step), Path(f"a/{step}"), 2**70 + step
    values["later"] = {"dtype": torch.bfloat16, "size": torch.Size([step]), "limit": float("inf")}


def describe(values):
    arrays = {name: [str(values[name].dtype), values[name].tolist()] for name in ("array", "half")}
    plain = {name: repr(values[name]) for name in ("progress", "recent", "odd", "later")}
    lists = {key: [n.tobytes().hex() for n in each] for key, each in values["lists"].items()}
    counts = sorted(values["counts"].items())
    return arrays | plain | {"lists": lists, "counts": counts, "seen": sorted(values["seen"])}


def train(name, lr, last, source=None):
    tk.seed_everything(0, deterministic=True, per_rank=True)
    run, meters, recent = tk.Run(folder / name, {"lr": lr}), tk.Meters(), tk.AverageMeter(window=3)
    table = tk.Table(run.dir / "steps.tsv", ["step", "note"], append=False)
    model = tk.parallelize(Scale())
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma=0.5)
    data = torch.utils.data.TensorDataset(torch.arange(25).reshape(5, 5).repeat(3, 1) / 7)
    loader = tk.Loader(data, 6, micro_batch_size=2, shuffle=True, seed=7)
    loader.skip(1, at_step=7)
    values = {"progress": Progress(), "python": random.Random(2), "numpy": np.random.default_rng(3)}
    values.update(recent=collections.deque(maxlen=3), counts=collections.Counter(), seen=set())
    values.update(lists=collections.defaultdict(list), array=np.zeros(3, "int16"), odd=None)
    values.update(half=torch.zeros(2, dtype=torch.bfloat16), later=None)
    state = {"rng": tk.RandomState()}
    state.update(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader, run=run)
    state.update(meters=meters, recent=recent, table=table, values=values)
    state["tokens"] = tk.PerRank(0, reshard=share)

    options = {"every_steps": 2, "keep": 1, "best": ("loss", "min")}
    with run, table, tk.Checkpointer(run.dir / "checkpoints", state, **options) as checkpoints:
        first_step = checkpoints.fork(source) if source else checkpoints.restore()
        for micro_batches in loader.steps(last):
            step = loader.step
            optimizer.zero_grad()
            for (x,) in micro_batches:
                error = model(x) - torch.randint(3, x.shape)
                (error * error).sum().backward()
                meters.update(worst=error.abs().max(), n=len(x))
                state["tokens"].obj += x.numel()
            optimizer.step()
            scheduler.step()
            change(values, step)
            recent.update(values["recent"][-1])
            checkpoints.maybe_save(step)
            if step % 2 == 0:
                histogram = tk.Histogram(values["array"], bins=2)
                run.log(step, {**meters.flush(), "recent": recent.avg, "array": histogram})
                if world.is_main:
                    table.log({"step": step, "note": f"={scheduler.get_last_lr()[0]}"})
            if step in (6, 12):
                checkpoints.save(step, {"loss": 1 / step})
            if last_step == [str(step)]:
                checkpoints.wait()
                tk.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    tokens = tk.all_gather(state["tokens"].obj)
    if not world.is_main:
        return None
    return {
        "first_step": first_step,
        "tensors": [number.hex() for number in tk.unwrap(model).weight.tolist()],
        "values": describe(values),
        "tokens": tokens,
        "best": checkpoints.best_path.name,
        "rows": [row | {"time": 0} for row in tk.read_metrics(run.dir)],
        "table": table.path.read_text(),
    }


folder, last_step = Path(sys.argv[1]), sys.argv[2:]
world = tk.init()
base = train("base", 2**-6, 6)
cooldown = train("cooldown", 2**-7, 12, source=folder / "base")
if world.is_main:
    first_steps = base.pop("first_step"), cooldown.pop("first_step")
    first_step = first_steps[first_steps[0] == 6]
    result = {"first_step": first_step, "base": base, "cooldown": cooldown}
    (folder / "result.json").write_text(json.dumps(result) + "\n")
