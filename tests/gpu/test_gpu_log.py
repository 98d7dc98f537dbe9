"""tk-log with CUDA tensors and NCCL."""

import itertools
import json
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from gpu_costs import no_host_sync
from ranks import run_alone, run_ranks
from tk_log import Histogram, Image, Meters, Run, read_metrics


@pytest.mark.gpus(1)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int64])
def test_update_never_synchronises(dtype):
    meters = Meters()
    one, three, zero = (torch.tensor([x], dtype=dtype, device="cuda") for x in (1, 3, 0))
    nan = torch.tensor(math.nan, device="cuda")
    meters.load_state_dict({"sums": {"a": [5.0, 1.0]}})
    with no_host_sync():
        for _ in range(1000):
            meters.update(a=one, b=2.0, n=2)
            meters.update(a=one, b=2.0, n=three)
            meters.update(a=nan, b=math.nan, n=zero)
    with pytest.raises(RuntimeError, match="synchroniz"), no_host_sync():
        meters.peek()  # Shows that the mode would have caught an update.
    assert meters.flush("sum") == {"a": 5005.0, "b": 10000.0}


@pytest.mark.gpus(2)
def test_update_never_synchronises_whatever_it_is_given():
    weight = torch.ones((1, 1), device="cuda", requires_grad=True)
    ones = [1, True, torch.tensor(1.0), weight * 1, torch.ones((), device="cuda:1")]
    ones += [torch.ones(3, device="cuda").to(dtype)[1] for dtype in (torch.bool, torch.half)]
    meters = Meters()
    with no_host_sync():
        for index, (value, n) in enumerate(itertools.product(ones, ones)):
            meters.update({"all": value, f"first {index}": value}, n=n)
            meters.update({f"first {index}": ones[index % 5]}, n=ones[index % 4])
    assert meters.flush("sum") == {"all": 49} | {f"first {index}": 2 for index in range(49)}


def _update_with_a_sharded_norm():
    mesh, meters = init_device_mesh("cuda", (3,)), Meters()
    norm = distribute_tensor(torch.tensor([3.0, 0, 4], device="cuda"), mesh, [Shard(0)]).norm()
    with no_host_sync():
        for _ in range(2):
            meters.update(norm=norm)
    return meters.flush()


@pytest.mark.gpus(3)
def test_update_never_synchronises_for_a_dtensor():
    assert run_ranks(_update_with_a_sharded_norm, 3, backend="nccl") == [{"norm": 5}] * 3


@pytest.mark.gpus(1)
def test_a_sink_leaves_the_gpus_generator_alone_and_media_may_be_on_the_gpu(tmp_path):
    def sink(step, values):
        torch.rand(5, device="cuda")

    values = torch.tensor([0.0, 1.0], device="cuda", dtype=torch.bfloat16)
    before = torch.cuda.get_rng_state()
    with Run(tmp_path, sinks=[sink]) as run:
        run.log(1, {"a": values, "b": Histogram(values, 2), "c": Image(values[None])})
    assert torch.equal(torch.cuda.get_rng_state(), before)
    (row,) = read_metrics(tmp_path)
    assert (row["a"], row["b"]["$histogram"]["counts"]) == ([0, 1], [1, 1])
    assert (tmp_path / row["c"]["$image"]).exists()


@pytest.mark.gpus(1)
def test_update_keeps_no_graph_and_no_growing_memory():
    meters, weight = Meters(), torch.ones(1000, device="cuda", requires_grad=True)
    meters.update(loss=weight.exp().mean())
    before = torch.cuda.memory_allocated()
    for _ in range(1000):
        meters.update(loss=weight.exp().mean())
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpus(1)
def test_the_bits_do_not_depend_on_restarts():
    draw, unbroken, restarted = random.Random(0), Meters(), Meters()
    for _ in range(200):
        value, n = draw.lognormvariate(0, 5), draw.random()
        if draw.random() < 0.8:
            value = torch.tensor(value, dtype=torch.float64, device="cuda")
        unbroken.update(x=value, n=n)
        restarted.update(x=value, n=n)
        restarted.load_state_dict(restarted.state_dict())
    assert restarted.flush() == unbroken.flush()


def _flush():
    meters, rank = Meters(), dist.get_rank()
    if rank:
        meters.update({f"only {rank}": 1}, loss=torch.tensor(float(rank), device="cuda"), n=rank)
    return meters.flush("sum")


@pytest.mark.parametrize("size", [pytest.param(n, marks=pytest.mark.gpus(n)) for n in (2, 3)])
def test_flush_over_nccl_covers_a_rank_without_updates(size):
    expected = {2: {"only 1": 1, "loss": 1}, 3: {"only 1": 1, "only 2": 2, "loss": 5}}[size]
    assert run_ranks(_flush, size, backend="nccl") == [expected] * size


def _log(folder):
    with Run(folder) as run:
        assert not torch.cuda.is_initialized()
        run.log(1, {"loss": torch.tensor(0.5, device="cuda")})
    return torch.cuda.get_device_name()


@pytest.mark.gpus(1)
def test_a_run_starts_no_cuda_and_records_the_gpu_that_is_used_later(tmp_path):
    name = run_alone(_log, tmp_path)
    assert json.loads((tmp_path / "environment.json").read_text())["device"] == name
    assert read_metrics(tmp_path)[0]["loss"] == 0.5
