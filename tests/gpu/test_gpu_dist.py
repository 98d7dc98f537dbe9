"""tk_dist on each back end. The bodies are the same, so gloo tries them in every run."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import tk_dist
from ranks import CONTEXT, run_ranks
from simulated_gpus import ACTIVE, library
from tk_dist._launch.closing import close

gpus = pytest.mark.gpus
on_each_back_end = pytest.mark.parametrize(
    ("backend", "device", "size"),
    [
        pytest.param("gloo", "cpu", 3, id="gloo"),
        pytest.param("gloo", "cuda", 2, marks=gpus(1), id="gloo-2-ranks-on-1-gpu"),
        pytest.param("nccl", "cuda", 1, marks=gpus(1), id="nccl-1"),
        pytest.param("nccl", "cuda", 2, marks=gpus(2), id="nccl-2"),
        pytest.param("nccl", "cuda", 3, marks=gpus(3), id="nccl-3"),
        pytest.param("nccl", "cuda", 4, marks=gpus(4), id="nccl-4"),
    ],
)


def as_rank(body, backend, device, size, counter, folder):
    with counter.get_lock():
        rank, counter.value = counter.value, counter.value + 1
    local_rank = rank if backend == "nccl" else 0
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), WORLD_SIZE=str(size))
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # With GPUs, NCCL must be the default.
    asked = "gloo" if (backend, device) == ("gloo", "cuda") else None
    world = tk_dist.init(backend=asked, init_method=(folder / "store").as_uri(), timeout=90)
    assert (dist.get_backend(), world.device.type) == (backend, device)
    if device == "cuda":
        assert world.device.index == torch.cuda.current_device() == local_rank
        torch.use_deterministic_algorithms(True)
    result = body(world)
    close(failing=False)  # These processes end without running their exit handlers.
    assert not dist.is_initialized()
    return result


@pytest.fixture
def run(tmp_path_factory, backend, device, size):
    def run(body, ranks=size):
        arguments = backend, device, ranks, CONTEXT.Value("i", 0), tmp_path_factory.mktemp("meet")
        return run_ranks(as_rank, ranks, body, *arguments, backend=None, timeout=240)

    return run


def each_collective(world):
    rank, size = world.rank, world.size
    total = size * (size - 1) // 2
    assert (tk_dist.gpu_architecture(world.device) >= 50) == (world.device.type == "cuda")
    for device in world.device, torch.device("cpu"):
        own = torch.full((5,), float(rank), device=device)
        for op, value in ("sum", total), ("mean", total / size), ("max", size - 1), ("min", 0):
            result = tk_dist.all_reduce({"tensor": own, "number": rank}, op)
            assert (result["tensor"].tolist(), result["number"]) == ([value] * 5, value)
            assert result["tensor"].device == device
        big = torch.tensor(2**59 + rank, device=device)
        assert tk_dist.all_reduce(big).item() == size * 2**59 + total
        rows = tk_dist.all_gather(own[:rank].short())
        assert (rows.tolist(), rows.device) == ([r for r in range(size) for _ in range(r)], device)
        last = tk_dist.broadcast(own, src=size - 1)
        assert (last.tolist(), last.device) == ([size - 1] * 5, device)
        objects = tk_dist.all_gather({"x": own})
        assert [(o["x"][0].item(), o["x"].device) for o in objects] == [
            (r, device) for r in range(size)
        ]
    assert tk_dist.broadcast(f"from {rank}") == "from 0"
    with tk_dist.main_first():
        model = nn.Linear(1, 1).to(world.device)
    if world.is_main:
        model.weight.grad = torch.full_like(model.weight, 12)
    tk_dist.average_gradients(model)
    assert (model.weight.grad.item(), model.bias.grad) == (pytest.approx(12 / size), None)
    tk_dist.barrier()
    return rank


@on_each_back_end
def test_start_up_and_each_collective(run, size):
    assert sorted(run(each_collective)) == list(range(size))


def network(device):
    torch.manual_seed(0)
    layers = [nn.Linear(16, 701), nn.BatchNorm1d(701), nn.Dropout(0.1), nn.Linear(701, 701)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(701, 3)).to(device)


def backward(model, device, seed, weight=1):
    torch.manual_seed(seed)
    (model(torch.randn(8, 16).to(device)).square().mean() * weight).backward()


def as_bytes(model):
    return b"".join(value.cpu().numpy().tobytes() for value in model.state_dict().values())


def assert_whole_batch_gradients(net, device, count):
    plain = network(device)
    for seed in range(count):
        backward(plain, device, seed, 1 / count)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (net, plain)))


def ordered_sums(world):
    ends = []
    for restart in None, 2:
        net = network(world.device)
        model = tk_dist.parallelize(net, bucket_cap_mb=0.1)
        for step in range(4):
            if step == restart:
                net = copy.deepcopy(net)
                model = tk_dist.parallelize(net, bucket_cap_mb=0.1)
            model.zero_grad()
            backward(model, world.device, 100 * step + world.rank)
            if step == 0:
                assert_whole_batch_gradients(net, world.device, world.size)
            torch.optim.SGD(net.parameters(), 0.1).step()
        with torch.no_grad():
            for _ in range(world.rank):
                model.eval()(torch.ones(1, 16, device=world.device))
        ends.append(as_bytes(net))
    return ends


@on_each_back_end
def test_ordered_sums_are_right_and_survive_a_restart(run):
    assert len({end for ends in run(ordered_sums) for end in ends}) == 1


def accumulated(world):
    net = network(world.device)
    model, optimizer = tk_dist.parallelize(net), torch.optim.AdamW(net.parameters())
    for step in range(3):
        optimizer.zero_grad()
        for index, _ in tk_dist.accumulate(model, range(12 // world.size)):
            with torch.autocast(world.device.type, torch.bfloat16, enabled=step == 2):
                backward(model, world.device, 100 * step + index)
        if step == 0:
            assert_whole_batch_gradients(net, world.device, 12)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    return as_bytes(net)


@on_each_back_end
def test_accumulate_is_right_and_has_the_bits_of_one_rank(run):
    assert len({*run(accumulated), *run(accumulated, 1)}) == 1


def weighted_and_gathered(world):
    model, weights = (
        nn.Linear(1, 1, bias=False).to(world.device),
        torch.arange(12.0).to(world.device),
    )
    share = weights.view(world.size, -1, 1)[world.rank]
    for _, x in tk_dist.accumulate(model, share, weight=torch.sum):
        (model(x) * x / x).backward()  # NaN for the micro-batch of weight 0.
    own = torch.ones(1, device=world.device, dtype=torch.bfloat16, requires_grad=True)
    (tk_dist.all_gather(own, grad=True) * (world.rank + 1)).sum().backward()
    return model.weight.grad.item(), own.grad.item()


@on_each_back_end
def test_weights_and_gathered_gradients_on_the_device(run, size):
    assert run(weighted_and_gathered) == [(pytest.approx(506 / 66), sum(range(size + 1)))] * size


def count_host_syncs(world):
    counts = []
    for layers in 1, 5:
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(layers))).cuda()
        share = list(torch.randn(2, 3, 2).cuda())
        for _ in range(2):  # A model's first step also compares it between the ranks.
            before = library().simulator_host_syncs()
            for _, x in tk_dist.accumulate(model, share, weight=lambda x: (x > -9).sum()):
                model(x).sum().backward()
        counts.append(library().simulator_host_syncs() - before)
    return counts


@gpus(4)
@pytest.mark.skipif(not ACTIVE, reason="only the simulator counts every wait")
@pytest.mark.parametrize(("backend", "device", "size"), [("nccl", "cuda", 4)])
def test_accumulate_waits_for_the_gpu_as_often_whatever_the_ranks_and_buffers(run):
    counts = {n for ranks in (2, 4) for own in run(count_host_syncs, ranks) for n in own}
    assert len(counts) == 1
    assert 0 < counts.pop() < 20


def leave_early(world):
    model = tk_dist.parallelize(network(world.device))
    quits = world.rank == world.size - 1
    with (pytest.warns if quits else pytest.raises)(
        Warning if quits else RuntimeError, match="early"
    ):
        for index, _ in tk_dist.accumulate(model, range(2)):
            backward(model, world.device, index)
            if quits:
                break
    return tk_dist.all_reduce(1)


@on_each_back_end
def test_a_break_on_one_rank_hangs_no_other(run, size):
    assert run(leave_early) == [size] * size


def report_place():
    world = tk_dist.init()
    return dist.get_backend(), world.device.index, tk_dist.all_reduce(torch.ones(1).cuda()).item()


@gpus(2)
def test_spawn_gives_each_rank_its_own_gpu():
    assert tk_dist.spawn(report_place, 2) == [("nccl", 0, 2), ("nccl", 1, 2)]


def memory_of_each_kind_of_step():
    """Return what stays allocated, in multiples of the weights."""
    net = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).cuda()
    weights = torch.cuda.memory_allocated()
    model, x = tk_dist.parallelize(net, bucket_cap_mb=0.25), torch.ones(1, 256, device="cuda")
    held = [torch.cuda.memory_allocated()]
    list(tk_dist.accumulate(model, [None]))
    held.append(torch.cuda.memory_allocated())
    for _ in range(4):
        model(x).sum().backward()
        model.zero_grad()
    torch.cuda.synchronize()
    return [round(each / weights) for each in (*held, torch.cuda.memory_allocated())]


@gpus(3)
def test_accumulate_frees_the_buckets_of_ddp_and_plans_keep_no_old_ones():
    assert run_ranks(memory_of_each_kind_of_step, 3, backend="nccl") == [[2, 1, 2]] * 3
