"""What it costs to save state that a script does not list, and a replay buffer beside pickle.

Parts: blocked, step, replay. `--small` only checks that the script runs.
Files go to the temporary folder (TMPDIR).
"""

import itertools
import pickle
import sys
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import torch
from harness import describe_machine, measure, report
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from tk_ckpt import Checkpointer

SMALL = "--small" in sys.argv


def encoder():
    """The model of bench_ckpt.py."""
    count, words = (1, 100) if SMALL else (12, 50257)
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(count)]
    return nn.Sequential(nn.Embedding(words, 768), *layers)


def gpt2():
    return GPT2LMHeadModel(GPT2Config(n_embd=48) if SMALL else GPT2Config())


def blocked(root):
    """The peer saves the two state dicts as plain data, so that nothing is implied."""
    for make in (encoder, gpt2):
        compare_saves(root / make.__name__, make())


def compare_saves(root, model):
    optimizer, steps = torch.optim.AdamW(model.parameters(), fused=True), itertools.count(1)
    objects, dicts = {"model": model, "optimizer": optimizer}, {}
    with (
        Checkpointer(root / "tk", objects, keep=1) as ours,
        Checkpointer(root / "state dicts", dicts, keep=1) as plain,
    ):
        ours.restore()
        for parameter in model.parameters():
            parameter.grad = parameter.detach().clone()
        optimizer.step()
        optimizer.zero_grad()
        output = model(torch.zeros(1, 64, dtype=torch.long))  # Its graph stays alive.

        def save_dicts():
            dicts.update({name: obj.state_dict() for name, obj in objects.items()})
            plain.save(next(steps))

        contenders = {"tk": lambda: ours.save(next(steps)), "state dicts": save_dicts}
        seconds = measure(contenders, rounds=7, setup=lambda: (ours.wait(), plain.wait()))
        del output
    report(f"Blocked by a save of {root.name}", seconds, peer="state dicts", target=1.05)
    size, least = (sum(f.stat().st_size for f in root.glob(f"{n}/step-*/*")) for n in contenders)
    print(f"  size: {size / 1e6:.0f} MB, {size / least - 1:+.4%}")


def step(root):
    """Only the hook that marks used gradients differs. bench_ckpt.py times `maybe_save`."""

    def trainer():
        layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(4)]
        model, batch = nn.Sequential(*layers), torch.randn(8, 32, 64)
        optimizer = torch.optim.AdamW(model.parameters())

        def train():
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        return {"model": model, "optimizer": optimizer}, train

    (state, watched), (_, bare) = trainer(), trainer()
    with Checkpointer(root, state):
        seconds = measure({"tk": watched, "not in state": bare}, rounds=3 if SMALL else 300)
    report("A step of a small transformer", seconds, peer="not in state", target=1.01)


def replay(root):
    rng, count = np.random.default_rng(0), 20_000 if SMALL else 200_000
    rows = ((rng.random(4), i % 2, 1.0, rng.random(4), False) for i in range(count))
    state, steps = {"replay": deque(rows, count)}, itertools.count(1)
    file = root / "replay.pkl"

    def restore():
        with Checkpointer(root / "tk", {"replay": deque()}) as reader:
            reader.restore()

    with Checkpointer(root / "tk", state, keep=1) as saver:
        saves = {
            "tk": lambda: (saver.save(next(steps)), saver.wait()),
            "pickle": lambda: file.write_bytes(pickle.dumps(state)),
        }
        report(f"Saving {count} tuples", measure(saves, rounds=3), peer="pickle", target=2)
    loads = {"tk": restore, "pickle": lambda: pickle.loads(file.read_bytes())}
    report(f"Restoring {count} tuples", measure(loads, rounds=3), peer="pickle", target=2)
    print(f"  manifest: {next(root.glob('tk/step-*/manifest.json')).stat().st_size} bytes")


if __name__ == "__main__":
    describe_machine()
    for part in (blocked, step, replay):
        if part.__name__ in sys.argv or len(sys.argv) == 1 + SMALL:
            with tempfile.TemporaryDirectory() as directory:
                part(Path(directory))
