"""Ordered sums, average_gradients and accumulate against their stock equivalents.

Parts: ordered, average, bytes, accumulate, memory. With enough GPUs the ranks use NCCL.
"""

import contextlib
import ctypes
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from harness import describe_machine, measure, report
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tk_dist
from ranks import run_ranks

MICRO_BATCHES = 12


def launch(function, size, *args):
    """Return each rank's result."""
    backend = "nccl" if torch.cuda.device_count() >= size else "gloo"
    return run_ranks(function, size, *args, backend=backend, timeout=900)


def device():
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def measure_slowest(contenders, rounds):
    """Time each call until the last rank has finished it. Also return the CPU time of a rank."""
    cpu = {name: [] for name in contenders}

    def run(name):
        start = time.process_time()
        contenders[name]()
        tk_dist.barrier()
        cpu[name].append(time.process_time() - start)

    timed = {name: lambda name=name: run(name) for name in contenders}
    elapsed = measure(timed, rounds=rounds, setup=tk_dist.barrier)
    medians = {name: statistics.median(times[1:]) for name, times in cpu.items()}
    return elapsed, tk_dist.all_reduce(medians, "mean")


def report_both(title, function, size, *args, peer, target=None):
    """Other work on the machine disturbs the CPU time much less than the elapsed time."""
    elapsed, cpu = launch(function, size, *args)[0]
    report(title, elapsed, peer=peer, target=target)
    report("The same, in CPU time", cpu, peer=peer)


def deep_stack(width=558):
    """25 million parameters in 160 tensors."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(80))).to(device())


def transformer():
    """10 million parameters."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(384, 6, 1536, 0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(*layers).to(device())


def training_step(model, width=558):
    # One small batch and no optimizer: nothing hides the cost of communication.
    batch = torch.randn(8, width, device=device())

    def step():
        model.zero_grad()
        model(batch).sum().backward()

    return step


def time_ordered():
    steps = {
        "tk": training_step(tk_dist.parallelize(deep_stack())),
        "stock DDP": training_step(DistributedDataParallel(deep_stack())),
        "no communication": training_step(deep_stack()),
    }
    for step in steps.values():
        step()  # DDP rearranges its buckets in the second step, which `measure` does not count.
    return measure_slowest(steps, 11)


def time_average():
    model = deep_stack()
    training_step(model)()
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    def one_by_one():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()

    contenders = {
        "tk": lambda: tk_dist.average_gradients(model),
        "one all_reduce a parameter": one_by_one,
        "one all_reduce of a flat tensor": lambda: dist.all_reduce(flat.mul_(0.25)),
    }
    return measure_slowest(contenders, 9)


def bytes_sent():
    """Return what the kernel has seen this process write, which includes gloo's sockets."""
    return int(Path("/proc/self/io").read_text().split()[3])


def sent_by(step):
    step(), step()
    tk_dist.barrier()
    before = bytes_sent()
    step()
    tk_dist.barrier()
    return bytes_sent() - before


def count_ddp_bytes():
    wrappers = tk_dist.parallelize, DistributedDataParallel
    return [sent_by(training_step(wrap(deep_stack()))) for wrap in wrappers]


def count_accumulate_bytes(counts):
    model = nn.Linear(1000, 1000, bias=False)
    shares = [[torch.ones(1, 1000)] * (count // dist.get_world_size()) for count in counts]
    return [sent_by(lambda share=share: with_accumulate(model, share)) / 4e6 for share in shares]


def with_accumulate(model, share):
    model.zero_grad()
    for _, batch in tk_dist.accumulate(model, share):
        model(batch).square().mean().backward()


def with_no_sync(model, share):
    model.zero_grad()
    for left, batch in enumerate(share, 1 - len(share)):
        with model.no_sync() if left and hasattr(model, "no_sync") else contextlib.nullcontext():
            (model(batch).square().mean() / len(share)).backward()


ACCUMULATORS = {
    "tk": (tk_dist.parallelize, with_accumulate),
    "stock DDP with no_sync": (DistributedDataParallel, with_no_sync),
    "no communication": (lambda model: model, with_no_sync),
}


def accumulating_step(name):
    wrap, run = ACCUMULATORS[name]
    model = wrap(transformer())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randn(4, 32, 384, device=device())
    share = [batch] * (MICRO_BATCHES // dist.get_world_size())
    return lambda: (run(model, share), optimizer.step())


def time_accumulate():
    steps = {name: accumulating_step(name) for name in ACCUMULATORS}
    for step in steps.values():
        step()
    return measure_slowest(steps, 5)


def peak_memory(name):
    """Return the most bytes that the model, its optimizer and three steps held at once."""

    def resident(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))

    # M_MMAP_THRESHOLD: freed tensors then leave the process at once.
    ctypes.CDLL(None).mallopt(-3, 2**16)
    before = resident("VmRSS")
    step = accumulating_step(name)
    for _ in range(3):
        step()
    if device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resident("VmHWM") - before


def ordered():
    title = "A step on 25 million parameters in 160 tensors, 3 ranks"
    report_both(title, time_ordered, 3, peer="stock DDP", target=1.05)


def average():
    title = "average_gradients on the same model, 3 ranks"
    report_both(title, time_average, 3, peer="one all_reduce a parameter", target=0.7)


def traffic():
    print("\nMB that the busiest rank sends in a step, for 100 MB of gradients (gloo)")
    for size in 2, 4, 8:
        ours, stock = map(max, zip(*run_ranks(count_ddp_bytes, size, timeout=900), strict=True))
        print(f"  {size} ranks: tk {ours / 1e6:.1f}, stock DDP {stock / 1e6:.1f}", flush=True)
    counts = 12, 24, 48, 96
    print(f"\nGradients that the busiest rank sends in accumulate, for {counts} micro-batches")
    for size in 2, 3, 4, 6:
        most = map(max, zip(*run_ranks(count_accumulate_bytes, size, counts), strict=True))
        print(f"  {size} ranks: {', '.join(f'{sent:.2f}' for sent in most)}", flush=True)


def accumulate():
    for size in 1, 2:
        title = f"{MICRO_BATCHES} micro-batches of 128 tokens on a transformer, world size {size}"
        report_both(title, time_accumulate, size, peer="stock DDP with no_sync", target=1.1)


def memory():
    for size in 1, 2:
        print(f"\nPeak MB of a rank in that step, with 43 MB of weights, world size {size}")
        for name in ACCUMULATORS:
            print(f"  {name:52}{max(launch(peak_memory, size, name)) / 1e6:12.0f}", flush=True)


if __name__ == "__main__":
    describe_machine()
    parts = {
        "ordered": ordered,
        "average": average,
        "bytes": traffic,
        "accumulate": accumulate,
        "memory": memory,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
