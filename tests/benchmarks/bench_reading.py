"""Listing, reading and exporting checkpoints, against a full restore of 1.5 GB."""

import contextlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from bench_weights import extra_memory
from harness import describe_machine, measure, report
from safetensors.torch import save_file

from tk_ckpt import Checkpointer, list_checkpoints, read_checkpoint
from tk_ckpt._cli import main as tk_ckpt
from tk_ckpt._format.manifest import seal

RESTORE, COUNT = "full restore", 2000


def training_state():
    """Return 126 million parameters with AdamW's moments: 1.5 GB in 864 tensors."""
    layers = (torch.nn.TransformerEncoderLayer(768, 12, 3008) for _ in range(18))
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        parameter.grad = None
    return {"model": model, "optimizer": optimizer, "losses": torch.rand(100)}


def long_run(directory):
    """Save one small checkpoint, and copy it to the other steps, which spares their fsyncs."""
    with Checkpointer(directory, {"x": torch.ones(1)}) as checkpoints:
        checkpoints.save(0, {"loss": 1.0})
    first = directory / "step-000000000"
    fields = json.loads((first / "manifest.json").read_bytes())
    del fields["checksum"], fields["head_checksum"]
    for step in range(1, COUNT):
        copy = shutil.copytree(first, directory / f"step-{step:09}")
        (copy / "manifest.json").write_bytes(seal(fields | {"step": step}))


def compare(root):
    state = training_state()
    with Checkpointer(root / "large", state) as checkpoints:
        checkpoints.save(1, {"loss": 1.0})
    long_run(root / "long")

    def restore():
        with Checkpointer(root / "large", state) as checkpoints:
            checkpoints.restore()

    listing, entry = f"list {COUNT} checkpoints", "open, and read one small entry"
    seconds = measure(
        {
            RESTORE: restore,
            listing: lambda: [each.step for each in list_checkpoints(root / "long")],
            "floor: the folder's names": lambda: list((root / "long").iterdir()),
            "list, with all their metrics": lambda: [
                each.metrics for each in list_checkpoints(root / "long")
            ],
            entry: lambda: read_checkpoint(root / "large")["losses"],
        },
        rounds=7,
    )
    report("Listing", seconds, peer=RESTORE, target=0.1, ours=listing)
    alone = {name: seconds[name] for name in (RESTORE, entry)}
    report("One entry", alone, peer=RESTORE, target=0.1, ours=entry)

    def export():
        options = "--dtype", "bfloat16", "--max-shard-size", "100MB"
        with contextlib.redirect_stdout(io.StringIO()):
            assert not tk_ckpt(["export", str(root / "large"), "model", f"{root}/out/", *options])

    def in_memory():
        weights = read_checkpoint(root / "large")["model"]
        save_file({key: value.bfloat16() for key, value in weights.items()}, root / "one")
        with (root / "one").open("rb") as file:
            os.fsync(file.fileno())

    exports = {"tk": export, "read whole, convert, save_file and fsync": in_memory}
    report("Export in shards of 100 MB", measure(exports, rounds=3), peer=list(exports)[1])
    print("  extra MiB:", ", ".join(f"{n} {extra_memory(f):.0f}" for n, f in exports.items()))


if __name__ == "__main__":
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder))
