"""Each library after a restart, and with a bad checkpoint: `compare_training.py [LIBRARY...]`."""

import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ranks import CONTEXT, outcomes, run_alone, run_ranks

STEPS, SAVED_AT, MICRO_BATCHES = 6, 3, 6


class Library:
    """`load()` takes the checkpoint that a restarted script would get.

    `unused` is DDP's `find_unused_parameters`, with which it keeps its first buckets.
    """

    def __init__(self, folder, unused=False):
        torch.manual_seed(0)
        self.folder, self.unused = folder, unused
        self.net = nn.Sequential(
            nn.Linear(32, 200), nn.Tanh(), nn.Linear(200, 50), nn.Linear(50, 4)
        )
        self.model, self.optimizer = self.net, torch.optim.AdamW(self.net.parameters())
        self.set_up()

    def accumulate(self, micro_batches):
        for x in micro_batches:
            self.backward(self.model(x).square().mean() / len(micro_batches))

    def backward(self, loss):
        loss.backward()

    def update(self, step, accumulate=False):
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        batch = torch.randn(MICRO_BATCHES, 4, 32, generator=torch.Generator().manual_seed(step))
        share = batch.chunk(size)[rank]
        self.optimizer.zero_grad()
        if accumulate:
            self.accumulate(list(share))
        else:
            self.backward(self.model(share).square().mean())
        self.optimizer.step()

    def weights(self):
        return b"".join(weight.detach().numpy().tobytes() for weight in self.net.parameters())


class Tk(Library):
    def set_up(self):
        import tk_all as tk

        self.model = tk.parallelize(self.net, find_unused_parameters=self.unused)
        state = {"model": self.model, "optimizer": self.optimizer}
        self.checkpoints = tk.Checkpointer(self.folder, state)

    def accumulate(self, micro_batches):
        import tk_all as tk

        for _, x in tk.accumulate(self.model, micro_batches):
            self.model(x).square().mean().backward()

    def save(self, step):
        self.checkpoints.save(step)
        self.checkpoints.wait()

    def load(self):
        self.checkpoints.restore()


class Accelerate(Library):
    def set_up(self):
        from accelerate import Accelerator
        from accelerate.utils import DistributedDataParallelKwargs, ProjectConfiguration

        project = ProjectConfiguration(str(self.folder), automatic_checkpoint_naming=True)
        ddp = DistributedDataParallelKwargs(find_unused_parameters=self.unused)
        self.accelerator = Accelerator(cpu=True, project_config=project, kwargs_handlers=[ddp])
        self.model, self.optimizer = self.accelerator.prepare(self.net, self.optimizer)
        self.backward = self.accelerator.backward

    def save(self, step):
        self.accelerator.save_state()

    def load(self):
        self.accelerator.load_state()


class Fabric(Library):
    def set_up(self):
        import lightning_fabric

        size = dist.get_world_size() if dist.is_initialized() else 1
        ddp = "ddp_find_unused_parameters_true" if self.unused else "ddp"
        strategy = ddp if size > 1 else "auto"
        self.fabric = lightning_fabric.Fabric(accelerator="cpu", devices=size, strategy=strategy)
        self.fabric.launch()
        self.model, self.optimizer = self.fabric.setup(self.net, self.optimizer)
        self.backward = self.fabric.backward
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def save(self, step):
        self.fabric.save(self.folder / "last.ckpt", self.state)

    def load(self):
        self.fabric.load(self.folder / "last.ckpt", self.state)


class Dcp(Library):
    """DCP leaves the choice of a checkpoint to the script. It writes `.metadata` last."""

    def set_up(self):
        if dist.is_initialized():
            self.model = nn.parallel.DistributedDataParallel(
                self.net, find_unused_parameters=self.unused
            )

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model_state_dict": model, "optim_state_dict": optimizer}

    def save(self, step):
        dcp.save(self.state(), checkpoint_id=self.folder / str(step))

    def load(self):
        state = self.state()
        dcp.load(state, checkpoint_id=max(self.folder.glob("*/.metadata")).parent)
        set_state_dict(self.model, self.optimizer, **state)


LIBRARIES = {"tk_all": Tk, "accelerate": Accelerate, "lightning_fabric": Fabric, "dcp": Dcp}


def train(library, folder, unused, accumulate, resume):
    rank, size = dist.get_rank(), dist.get_world_size()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    job = library(folder, unused)
    assert job.model is not job.net
    if resume:
        job.load()
    for step in range(SAVED_AT * resume + 1, STEPS + 1):
        job.update(step, accumulate)
        if step == SAVED_AT and not resume:
            job.save(step)
    return torch.frombuffer(bytearray(job.weights()), dtype=torch.float32).tolist()


def restart(library, folder, ranks, unused=False):
    """Save on 3 ranks and resume on `ranks`. Another number needs micro-batches of one size."""
    whole, resumed = (
        torch.tensor(run_ranks(train, size, library, folder, unused, ranks != 3, resume)[0])
        for size, resume in [(3, False), (ranks, True)]
    )
    if torch.equal(whole, resumed):
        return "the same bits"
    count, gap = (whole != resumed).sum(), (whole - resumed).abs().max()
    return f"{count} of {len(whole)} weights differ, by up to {gap:.0e}"


def save(library, folder, die_in_the_next):
    job = library(folder)
    job.update(1)
    job.save(1)
    if die_in_the_next:  # The kernel ends the process once it has written 10 kB to a file.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        job.update(2)
        job.save(2)
    return job.weights()


def load(library, folder):
    job = library(folder)
    job.load()
    return job.weights()


def verdict(library, folder, saved):
    [ended] = outcomes(load, 1, library, folder, backend=None)
    if ended.error:
        return f"an error: {ended.error.strip().splitlines()[-1][:200]}"
    return "loads the saved weights" if ended.value == saved else "loads other weights, no error"


def killed_save(library, folder):
    saved = run_alone(save, library, folder / "unbroken", False)
    [ended] = outcomes(save, 1, library, folder / "killed", True, backend=None)
    assert ended.exit_code == -signal.SIGXFSZ, ended
    return verdict(library, folder / "killed", saved)


def flipped_bit(library, folder):
    saved = run_alone(save, library, folder, False)
    [file] = [
        path for path in folder.rglob("*") if path.is_file() and saved[:64] in path.read_bytes()
    ]
    file.write_bytes(file.read_bytes().replace(saved[:64], bytes([saved[0] ^ 1]) + saved[1:64]))
    return verdict(library, folder, saved)


CASES = {
    "restart on 3 ranks": lambda library, folder: restart(library, folder, 3),
    "the same, with find_unused_parameters": lambda library, folder: restart(
        library, folder, 3, True
    ),
    "restart on 2 ranks": lambda library, folder: restart(library, folder, 2),
    "killed in a save": killed_save,
    "one bit flipped": flipped_bit,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(LIBRARIES)
    CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.checkpoint", *names])
    for name in names:
        for case, run in CASES.items():
            with tempfile.TemporaryDirectory() as folder:
                os.environ["TMPDIR"] = folder
                print(f"{name}, {case}: {run(LIBRARIES[name], Path(folder, 'run'))}", flush=True)
