"""load_weights against each format's own loader and load_state_dict: time and peak memory.

Arguments select models (`resnet`, `transformer`) and measures (`time`, `memory`).
"""

import ctypes
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
from harness import describe_machine, measure, report
from safetensors.torch import load_file, save_file

from tk_ckpt import Checkpointer, load_weights

PEER = "own loader + load_state_dict"
MODELS = {
    "resnet": torchvision.models.resnet50,
    "transformer": lambda: torch.nn.Sequential(
        *(torch.nn.TransformerEncoderLayer(1024, 16, 4096) for _ in range(8))
    ),
}


def write_shards(weights, folder):
    folder.mkdir()
    weight_map = {name: f"{4 * i // len(weights)}.safetensors" for i, name in enumerate(weights)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in weights.items() if weight_map[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def formats(model, folder):
    """Yield each format's name and path, and the usual ways to load it."""
    weights = model.state_dict()

    def torch_load(path, **options):
        return lambda: model.load_state_dict(torch.load(path, "cpu", weights_only=True, **options))

    def load_shards():
        for file in (folder / "shards").glob("*.safetensors"):
            model.load_state_dict(load_file(file), strict=False)

    def restore():
        with Checkpointer(folder / "run", {"model": model}) as checkpoints:
            checkpoints.restore()

    save_file(weights, one := folder / "one")
    yield "safetensors", one, {PEER: lambda: model.load_state_dict(load_file(one))}
    write_shards(weights, folder / "shards")
    yield "4 safetensors shards", folder / "shards", {PEER: load_shards}
    torch.save(weights, path := folder / "zip")
    yield "torch.save", path, {PEER: torch_load(path), "mmap=True": torch_load(path, mmap=True)}
    torch.save(weights, path := folder / "legacy", _use_new_zipfile_serialization=False)
    yield "legacy torch.save", path, {PEER: torch_load(path)}
    with Checkpointer(folder / "run", {"model": model}) as checkpoints:
        checkpoints.save(1)
    yield "checkpoint", folder / "run", {PEER: restore}


def extra_memory(function):
    """Return by how many MiB `function` raises the peak of resident memory, mapped pages too."""

    def status(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # Or memory that the last contender freed would be a gift.
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return status("VmHWM") - before


def compare(name, model, measures):
    weights = model.state_dict()
    sizes = [tensor.nbytes / 2**20 for tensor in weights.values()]
    print(f"\n{name}: {len(sizes)} tensors, {sum(sizes):.0f} MiB, the largest {max(sizes):.0f} MiB")
    copies = [tensor.to("cpu", copy=True) for tensor in weights.values()]

    def floor():
        for target, value in zip(weights.values(), copies, strict=True):
            target.copy_(value)

    with tempfile.TemporaryDirectory() as folder:
        for title, path, peers in formats(model, Path(folder)):
            contenders = {"tk": lambda path=path: load_weights(model, path, strict=True), **peers}
            if "time" in measures:
                seconds = measure({**contenders, "floor: copies from memory": floor}, rounds=7)
                report(f"{name}, {title}", seconds, peer=PEER, target=1)
            if "memory" in measures:
                extra = [f"{who} {extra_memory(load):.0f}" for who, load in contenders.items()]
                print(f"  extra MiB with {title}: {', '.join(extra)}", flush=True)


def chosen(options):
    return [option for option in options if option in sys.argv[1:]] or list(options)


if __name__ == "__main__":
    describe_machine()
    for name in chosen(MODELS):
        model = MODELS[name]().to("cuda" if torch.cuda.is_available() else "cpu")
        compare(name, model, chosen(["time", "memory"]))
