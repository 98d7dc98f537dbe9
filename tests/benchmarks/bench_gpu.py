"""The targets on one GPU. Arguments select parts: checkpoint, loader, meters, ema, checks.

On simulated GPUs the sizes are small and the times mean nothing: that only tries the script.
"""

import os
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import torch
import xxhash
from harness import describe_machine, measure, report
from torch import nn

import tk_all as tk
from simulated_gpus import ACTIVE as SMALL
from tk_ckpt._save.guard import worst_value
from tk_ckpt._save.weights import Sampler, Weights
from tk_dist._sums import exact

ROUNDS = 1 if SMALL else 5


def resnet50():
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1] * 4, 10, width_per_group=4) if SMALL else None
    model = model or ResNet(Bottleneck, [3, 4, 6, 3])
    return model.to("cuda", memory_format=torch.channels_last)


def checkpoint():
    """A transformer of 124 million parameters, which with AdamW's moments make 1.5 GB."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    words, width, depth, length = (99, 24, 1, 4) if SMALL else (50257, 768, 12, 1024)
    layers = [nn.TransformerEncoderLayer(width, 12, 4 * width, 0) for _ in range(depth)]
    model = nn.Sequential(nn.Embedding(words, width), *layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(words, (length, 16), device="cuda")
    state, staging, writing = {"model": model, "optimizer": optimizer}, [], []

    def train(save):
        for step in range(4 if SMALL else 80):  # Until the write ends, so that slowed steps count.
            if step == 2:
                save()
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens).float().square().mean()
            loss.backward()
            while staging:
                staging.pop().result()  # DCP's copy must end before the weights change.
            optimizer.step()
            optimizer.zero_grad()

    def plain():
        return {name: entry.state_dict() for name, entry in state.items()}

    def save_with_dcp():
        if torch.__version__ < "2.14":  # In 2.11 a stager serves only one save.
            stagers.append(DefaultStager(StagingOptions()))
        started = dcp.async_save(plain(), checkpoint_id=root / "dcp", async_stager=stagers[-1])
        staging.append(started.staging_completion)
        writing.append(started.upload_completion)

    def finish_writing():
        checkpoints.wait()
        while writing:
            writing.pop().result()

    train(lambda: None)
    moments = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    sources = [*model.state_dict().values(), *moments]
    pinned = [torch.empty_like(source, device="cpu", pin_memory=True) for source in sources]
    stagers, steps = [DefaultStager(StagingOptions())], iter(range(1, 99))
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with tk.Checkpointer(root / "tk", state, keep=1) as checkpoints:
            saves = {
                "no checkpoint": lambda: None,
                "tk": lambda: checkpoints.save(next(steps)),
                "torch.save": lambda: torch.save(plain(), root / "plain.pt"),
                "DCP async_save with its stager": save_with_dcp,
                "floor: copy to pinned memory": lambda: torch._foreach_copy_(pinned, sources, True),
            }
            runs = {name: lambda save=save: train(save) for name, save in saves.items()}
            seconds = measure(runs, rounds=min(ROUNDS, 3), setup=finish_writing)
            finish_writing()
    for stager in stagers:
        stager.close()
    base = seconds.pop("no checkpoint")
    lost = {name: value - base for name, value in seconds.items()}
    peer = min("torch.save", "DCP async_save with its stager", key=lost.get)
    size = sum(source.nbytes for source in sources) / 1e9
    report(f"Training time lost to a checkpoint of {size:.2f} GB", lost, peer=peer, target=0.25)


class Pictures:
    def __init__(self, count, size):
        self.count, self.picture = count, torch.randn(3, size, size)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.picture, index % 10


def loader():
    batch, size, warm_up, timed = (2, 32, 1, 1) if SMALL else (128, 224, 20, 70)
    workers = 1 if SMALL else min(8, os.cpu_count())
    torch.backends.cudnn.benchmark = True
    model, data = resnet50(), Pictures(batch * (warm_up + timed), size)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def seconds_a_step(batches):
        for number, (x, y) in enumerate(batches):
            if number == warm_up:
                torch.cuda.synchronize()
                start = time.perf_counter()
            x = x.cuda(non_blocking=True).contiguous(memory_format=torch.channels_last)
            with torch.autocast("cuda", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x), y.cuda(non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if number == warm_up + timed - 1:
                torch.cuda.synchronize()
                seconds = (time.perf_counter() - start) / timed
        return seconds

    resident = [tensor.cuda() for tensor in next(iter(tk.Loader(data, batch)))]
    sources = {
        "floor: a resident batch": [resident] * (warm_up + timed),
        "tk": tk.Loader(data, batch, num_workers=workers, device="cuda"),
        "DataLoader with pin_memory": torch.utils.data.DataLoader(
            data, batch, num_workers=workers, pin_memory=True
        ),
    }
    rounds = [
        {name: seconds_a_step(source) for name, source in sources.items()}
        for _ in range(min(ROUNDS, 3))
    ]
    seconds = {name: median(times[name] for times in rounds) for name in sources}
    title = f"A ResNet-50 step, batch {batch}, bf16"
    report(title, seconds, peer="floor: a resident batch", target=1.05)


def meters():
    from torchmetrics import MeanMetric

    loss = torch.tensor(0.5, device="cuda")
    ours, peer, total = tk.Meters(), MeanMetric().cuda(), torch.zeros_like(loss)
    contenders = {
        "tk": lambda: ours.update(loss=loss, n=128),
        "torchmetrics MeanMetric": lambda: peer.update(loss, 128),
        "floor: one add_": lambda: total.add_(loss, alpha=128),
    }
    seconds = measure(contenders, rounds=ROUNDS, calls=5 if SMALL else 2000)
    report("A meter update", seconds, peer="torchmetrics MeanMetric", target=0.2)


def ema():
    from timm.utils import ModelEmaV3

    model = resnet50()
    ours, peer = tk.EMA(model), ModelEmaV3(model)
    sources = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    targets = [tensor.clone() for tensor in sources]
    contenders = {
        "tk": ours.update,
        "timm ModelEmaV3": lambda: peer.update(model),
        "floor: one _foreach_lerp_": lambda: torch._foreach_lerp_(targets, sources, 1e-4),
    }
    seconds = measure(contenders, rounds=ROUNDS, calls=1 if SMALL else 100)
    report("An EMA update of ResNet-50", seconds, peer="timm ModelEmaV3", target=0.2)


def checks():
    """What exactness adds on a GPU: FSDP2's integer sums, the NaN scan and the fingerprint."""
    rows = torch.randn(8, 2**10 if SMALL else 2**23, device="cuda")
    total = exact.ExactSum(rows.shape[1], rows.dtype, rows.device)
    bins, stock = torch.zeros_like(rows[0], dtype=torch.uint8), torch.zeros_like(rows[0])
    digits = [torch.zeros_like(bins, dtype=torch.int32) for _ in range(2)]
    contenders = {
        "tk": lambda: total.add(rows),
        "not fused": lambda: exact._add_in_pieces(rows, bins, *digits),
        "floor: a float sum": lambda: stock.add_(rows.sum(0)),
    }
    title = f"Adding 8 ranks' gradients of {rows.shape[1]:,} elements as integers"
    report(title, measure(contenders, rounds=ROUNDS), peer="not fused", target=0.25)

    snapshot = memoryview(rows.cpu().numpy()).cast("B")  # The scan reads the host's copy.
    contenders = {
        "tk": lambda: worst_value(snapshot, rows.dtype),
        "the checksum": lambda: xxhash.xxh3_128_digest(snapshot),
    }
    title = f"Scanning {snapshot.nbytes / 1e6:.0f} MB for NaN"
    report(title, measure(contenders, rounds=ROUNDS), peer="the checksum")

    model = resnet50()
    sampler = Sampler(Weights({"model": model}).parameters, spread=True)
    contenders = {
        "tk": lambda: [values.to("cpu", non_blocking=True) for _, values in sampler.take()],
        "a norm of each tensor": lambda: torch._foreach_norm(list(model.parameters())),
    }
    seconds = measure(contenders, rounds=ROUNDS, calls=1 if SMALL else 20)
    report("A restart's fingerprint of ResNet-50", seconds, peer="a norm of each tensor")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="torch.distributed")
    parts = {part.__name__: part for part in (checkpoint, loader, meters, ema, checks)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"Unknown parts {sorted(unknown)}; choose from {list(parts)}.")
    describe_machine()
    if not torch.cuda.is_available():
        print("Not run: these need a GPU.")
        sys.exit()
    for name in sys.argv[1:] or parts:
        parts[name]()
