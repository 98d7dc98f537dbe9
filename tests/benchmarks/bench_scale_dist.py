"""What tk-dist costs one rank's host at 8, 64, 1,024 and 16,384 simulated ranks.

tk's real code runs in one process, on torch's fake process group, whose calls return at once. The
tensors are small, so a time is CPU time for Python and torch's dispatch, with no network in it.
"""

import collections
import concurrent.futures
import statistics
import sys
import time

import torch
import torch.distributed as dist
from harness import describe_machine
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import tk_dist
from tk_dist._sums.workspace import Workspace

TENSORS = 291  # As in a Llama of 32 layers.
BUCKET = 2**15  # Elements: enough for each rank to own some.


class Traffic(TorchDispatchMode):
    """Counts the calls that reach the process group."""

    def __init__(self):
        super().__init__()
        self.calls, self.sent, self.off_node = collections.Counter(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            name = op.overloadpacket.__name__
            self.calls[name if name in ("send", "recv_") else "collective"] += 1
            if name == "send":
                (tensor,), peer = args[0], args[2]
                self.sent += tensor.nbytes
                self.off_node += tensor.nbytes * (peer // 8 != dist.get_rank() // 8)
        return op(*args, **(kwargs or {}))


def counted(function):
    with Traffic() as traffic:
        function()
    return traffic


def cpu_ms(function, calls):
    times = []
    for _ in range(calls + 1):
        start = time.thread_time()
        function()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times[1:])


def measure_rank():
    size, bucket = dist.get_world_size(), torch.zeros(BUCKET)
    workspace = Workspace(None)
    model = nn.ParameterList(torch.zeros(BUCKET // TENSORS) for _ in range(TENSORS))
    model.register_buffer("mean", torch.zeros(8))

    def ordered_sum():
        workspace.reduce([bucket], range(size + 1), divisor=size)

    def planned_sum():
        Workspace(None).reduce([bucket], range(size + 1), divisor=size)

    def step():
        model.zero_grad()
        for _ in tk_dist.accumulate(model, range(2)):
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)

    def step_with_everything():
        model.mean.zero_()
        for _ in tk_dist.accumulate(model, range(2), weight=lambda index: index + 1):
            model.mean.fill_(-1)

    traffic = counted(ordered_sum)
    return {
        "Ordered sum of a bucket, ms": cpu_ms(ordered_sum, 200),
        "  planned anew each time": cpu_ms(planned_sum, 200),
        "  torch's all_reduce": cpu_ms(lambda: dist.all_reduce(bucket), 200),
        "  messages sent": traffic.calls["send"],
        "  bytes sent, in buckets": traffic.sent / bucket.nbytes,
        "  of those, to other nodes of 8 ranks": traffic.off_node / bucket.nbytes,
        f"accumulate on {TENSORS} tensors, ms a step": cpu_ms(step, 20),
        "  collectives besides the sums": counted(step).calls["collective"],
        "  with weight= and changed buffers": counted(step_with_everything).calls["collective"],
        "all_reduce of a number, ms": cpu_ms(lambda: tk_dist.all_reduce(1.0), 10),
    }


def simulate(size):
    dist.init_process_group("fake", store=FakeStore(), rank=size // 3, world_size=size)
    try:
        # Off the main thread, as DDP's sums are. There a wait needs no helper thread for Ctrl-C.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(measure_rank).result()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    describe_machine()
    torch.set_num_threads(1)
    columns = {size: simulate(size) for size in map(int, sys.argv[1:] or (8, 64, 1024, 16384))}
    print(f"\n{'Simulated ranks':44}" + "".join(f"{size:10}" for size in columns))
    for row in next(iter(columns.values())):
        print(f"{row:44}" + "".join(f"{column[row]:10.3g}" for column in columns.values()))
    if {8, 1024} <= columns.keys():
        few, many = (columns[size]["Ordered sum of a bucket, ms"] for size in (8, 1024))
        verdict = "met" if many <= 4 * few else "MISSED"
        print(
            f"\nAn ordered sum at 1,024 ranks takes {many / few:.1f} of 8's; at most 4: {verdict}"
        )
