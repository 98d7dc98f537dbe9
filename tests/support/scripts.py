"""Run the examples as they are, and kill them at chosen instants."""

import json
import os
import runpy
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import forked
import tk_all as tk
from ranks import CONTEXT, PRELOADED, outcomes
from tk_ckpt._cli import main as tk_ckpt

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "docs" / "examples"

CONTEXT.set_forkserver_preload([*PRELOADED, "sklearn.datasets"])


@dataclass
class Kill:
    """SIGKILL around `maybe_save(step)`: "before" it, "writing" a checkpoint, or once "durable"."""

    step: int
    moment: str = "before"


def _die():
    os.killpg(0, signal.SIGKILL)


def _arm(kill):
    maybe_save, fsync = tk.Checkpointer.maybe_save, os.fsync

    def fsync_or_die(descriptor):
        if ".safetensors" in str(Path(f"/proc/self/fd/{descriptor}").readlink()):
            _die()
        fsync(descriptor)

    def maybe_save_or_die(self, step):
        if step != kill.step:
            return maybe_save(self, step)
        self.wait()
        if kill.moment == "writing":
            os.fsync = os.fdatasync = fsync_or_die
            self.save(step)
            threading.Event().wait(60)
            raise AssertionError("no file of the checkpoint was flushed")
        if kill.moment == "durable":
            self.save(step)
            self.wait()
        if dist.is_initialized():
            dist.barrier()  # Or a slower rank would fail before it is killed.
        _die()

    tk.Checkpointer.maybe_save = maybe_save_or_die


def _leave_out(name):
    create = tk.Checkpointer.__init__

    def create_without(self, directory, state, **options):
        del state[name]
        create(self, directory, state, **options)

    tk.Checkpointer.__init__ = create_without


def _run_script(argv, kill, without):
    if kill:
        _arm(kill)
    if without:
        _leave_out(without)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def train(script, out, *options, ranks=1, kill=None, without=None, backend="gloo"):
    """Run one attempt of an example, and check that it ends or dies as planned."""
    argv = [str(word) for word in (EXAMPLES / script, "--out", out, *options)]
    group = backend if ranks > 1 else None
    ended = outcomes(_run_script, ranks, argv, kill, without, backend=group, timeout=560)
    codes = {outcome.exit_code for outcome in ended}
    errors = "\n".join(outcome.error or "" for outcome in ended)
    assert (-signal.SIGKILL in codes) if kill else (codes == {0}), f"{codes}\n{errors}"


def torchrun(ranks, *options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, f"--nproc-per-node={ranks}", *options]


def succeed(*command, timeout=560, **options):
    """Run a command that must exit with 0, and return all that it printed."""
    result = forked.run(command, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def history(run):
    """Return metrics.jsonl without its times."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    rows = [{**json.loads(line), "time": 0} for line in lines]
    assert rows
    return rows


def same_bits(first, second, *entries):
    """Compare the newest checkpoints of two folders or URLs."""
    only = ["--only", *entries] if entries else []
    code = tk_ckpt(["diff", str(first), str(second), *only])
    assert code in (0, 1)
    return code == 0


def same_checkpoint(first, second, *entries):
    return same_bits(first / "checkpoints", second / "checkpoints", *entries)


def weight_bytes(run):
    """Return the newest model's bytes, for a comparison that does not rest on `diff`."""
    out = run / "exported.safetensors"
    assert tk_ckpt(["export", str(run / "checkpoints"), "model", str(out)]) == 0
    tensors = load_file(out)
    assert tensors
    return {name: t.flatten().view(torch.uint8).numpy().tobytes() for name, t in tensors.items()}


def assert_same_run(first, second):
    assert weight_bytes(first) == weight_bytes(second)
    assert same_checkpoint(first, second)
    assert history(first) == history(second)


def tiny_finetuning(folder):
    """Write pictures of three classes and a small model's weights. Return options that use them."""
    import timm
    from PIL import Image

    pixels = torch.Generator().manual_seed(0)
    for index in range(30):
        path = folder / "pictures" / f"class {index % 3}" / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = torch.randint(256, (36, 40 + index, 3), dtype=torch.uint8, generator=pixels)
        Image.fromarray(picture.numpy()).save(path)
    model = timm.create_model("test_resnet")
    model(torch.randn(4, 3, 32, 32, generator=pixels))  # Gives BatchNorm statistics of its own.
    save_file(model.state_dict(), folder / "weights.safetensors")
    files = ["--images", folder / "pictures", "--weights", folder / "weights.safetensors"]
    return [*files, "--model", "test_resnet", "--size", 32, "--batch-size", 6, "--epochs", 3]
