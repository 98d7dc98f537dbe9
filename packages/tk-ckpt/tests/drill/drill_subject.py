"""A training script for the drill's tests: `drill_subject.py FOLDER FAULT`."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from tk_ckpt import Checkpointer, PerRank


class Attributes:
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Batches(Attributes):
    def __init__(self):
        self.position = 0

    def take(self):
        self.position += 1
        return torch.randn(8, 4, generator=torch.Generator().manual_seed(self.position))


class Halving(Attributes):
    def __init__(self):
        self.steps = 0

    def next_rate(self):
        self.steps += 1
        return 0.1 if self.steps < 15 else 0.05


class Average(Attributes):
    def __init__(self, model):
        self.weight = model[0].weight.detach().clone()

    def update(self, model):
        self.weight.lerp_(model[0].weight.detach(), 0.1)


class Forgetful:
    """It saves its rows, each with the time, and never loads them."""

    def __init__(self, form):
        self.form, self.rows = form, [0.0] * 20

    def state_dict(self):
        return {"rows": self.form(self.rows)}

    def load_state_dict(self, state):
        pass


def batches(loader):
    while True:
        yield loader.take()


def one_ahead(source):
    waiting = next(source)
    for batch in source:
        yield waiting
        waiting = batch


def drill_output():
    return Path(os.environ["DRILL_OUTPUT"]).read_text()


def main(folder, fault):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if pids := os.environ.get("PID_FILE"):
        started = [os.getpid()]
        if fault != "endless":
            started.append(subprocess.Popen(["sleep", "300"], start_new_session=True).pid)
        with Path(pids).open("a") as file:
            file.write("".join(f"{pid} " for pid in started))
    if fault != "no-seed":
        torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 1))
    loader, scheduler, ema = Batches(), Halving(), Average(model)
    noise = np.random.default_rng(None if fault == "late-no-seed" else 0)
    timing = Attributes()  # Differs in every run, and is rightly not saved.
    state = {
        "model": model,
        "loader": loader,
        "scheduler": scheduler,
        "ema": ema,
        "generators": PerRank(torch.default_generator),
        "config": {"folder": folder},
    }
    memory = Forgetful(pickle.dumps if fault == "lost-bytes" else list)
    if fault in ("odd-times", "dates"):
        state["dt"] = timing
    if fault in ("lost-bytes", "lost-numbers"):
        state["memory"] = memory
    state.pop(fault, None)
    if fault == "elsewhere":
        folder = os.environ["ELSEWHERE"]
    if fault == "wipes-its-folder":
        shutil.rmtree(folder)

    with Checkpointer(Path(folder) / "deep" / "down", state, every_seconds=600) as checkpoints:
        step = resumed = 0 if fault == "no-restore" else checkpoints.restore()
        if step and fault == "crash-on-resume":
            raise KeyError("lost on resume")
        hits, total, source = 0, 0.0, batches(loader)
        waiting = next(source) if fault == "ahead" else None
        for x in () if step == 20 else one_ahead(source) if fault == "wrapper" else source:
            if fault == "ahead":
                x, waiting = waiting, x
            if fault == "private" or (fault == "late-no-seed" and step > 17):
                x += noise.normal()
            while fault == "slow-crash" and step == 3 and "at step 3" not in drill_output():
                time.sleep(0.02)
            if fault == "hang-on-resume" and resumed:
                time.sleep(300)
            if fault in ("crash", "slow-crash") and step == 3:
                raise ZeroDivisionError("at step three")
            model.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            total += loss.item()  # Never saved, and of no consequence.
            rate = scheduler.next_rate()
            for parameter in model.parameters():
                if dist.is_initialized():
                    dist.all_reduce(parameter.grad)
                parameter.data -= rate * parameter.grad
            ema.update(model)
            timing.last = f"{time.time()} s" if fault == "dates" else time.time()
            timing.recent = [*getattr(timing, "recent", []), time.perf_counter()][-12:]
            memory.rows[0], memory.rows[step % 20] = time.time(), loss.item()
            step += 1
            hits += 1
            if fault == "only-save" and step % 5 == 0:
                checkpoints.save(step)
            elif fault not in ("no-checkpoint", "only-at-the-end", "only-save"):
                checkpoints.maybe_save(step)
            if step == 20 and fault != "endless":
                break
        if fault != "no-checkpoint":
            checkpoints.save(step)
        if fault == "wall_hits":
            Path(folder, "result.json").write_text(json.dumps({"wall_hits": hits}))
        if fault == "pickle":
            Path(folder, "hits.pkl").write_bytes(pickle.dumps(hits))
        if fault == "odd-times":
            Path(folder, "when.pkl").write_bytes(pickle.dumps(time.time()))
            Path(folder, "train.log").write_text(f"{hits} steps")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
