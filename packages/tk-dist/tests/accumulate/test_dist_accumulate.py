"""`accumulate` gives the whole batch's gradient, with the same bits on any number of ranks."""

import functools

import pytest
import torch
from dist_models import Net, batch, bits, gradients, state_bits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tk_dist
from ranks import run_ranks

COUNT = 12
WRAPPERS = {
    "parallelized": tk_dist.parallelize,
    "bare": lambda net: net,
    "stock DDP": DistributedDataParallel,
    "bucket view": lambda net: tk_dist.parallelize(net, gradient_as_bucket_view=True),
    "static graph": lambda net: tk_dist.parallelize(net, static_graph=True),
}


def share():
    rank, size = tk_dist.get_rank(), tk_dist.get_world_size()
    return range(COUNT * rank // size, COUNT * (rank + 1) // size)


def train(wrap, *, autocast=False, scale=False, dtype=torch.float32):
    net = Net(branches=True).to(dtype)
    model, optimizer = wrap(net), torch.optim.AdamW(net.parameters(), 0.01)
    # So large that the first step overflows, and is skipped.
    scaler = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=2.0**-18, enabled=scale)
    for step, rows in enumerate([5, 5, 5, 2]):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.half if scale else torch.bfloat16, enabled=autocast):
            for index, given in tk_dist.accumulate(model, share()):
                assert index == given
                x = batch(step, index, rows=rows).to(dtype)
                loss = model(x, (step + index) % 7 == 5).float().square().mean()
                scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
    assert net.never.weight.grad is None
    assert optimizer.state[net.head.bias]["step"] == 4 - scale
    assert net.body[1].num_batches_tracked == net.sometimes[1].num_batches_tracked == 4
    return state_bits(net, optimizer)


def train_every_way():
    digests = {name: train(wrap) for name, wrap in WRAPPERS.items()}
    assert len(set(digests.values())) == 1, digests
    return (
        digests["bare"],
        train(tk_dist.parallelize, autocast=True),
        train(tk_dist.parallelize, autocast=True, scale=True),
        train(tk_dist.parallelize, dtype=torch.bfloat16),
    )


@functools.cache
def on_one_rank(function):
    return run_ranks(function, 1)[0]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7])
def test_weights_buffers_and_optimizer_have_the_bits_of_one_rank(size):
    assert set(run_ranks(train_every_way, size)) == {on_one_rank(train_every_way)}


def accumulate_compiled():
    graphs, small = [], {"bucket_cap_mb": 0.001}

    def backend(graph, inputs):
        # A graph that DDP had cut at its buckets would be fused differently.
        graphs.append([node.op for node in graph.graph.nodes])
        return graph

    outside = torch.compile(tk_dist.parallelize(Net(), **small), backend=backend)
    inside = tk_dist.parallelize(torch.compile(Net(), backend=backend), **small)
    for model in outside, inside:
        for index, _ in tk_dist.accumulate(model, share()):
            model(batch(index)).square().mean().backward()
    return set(map(tuple, graphs)), [bits(*gradients(m), *m.buffers()) for m in (outside, inside)]


def test_a_compiled_model_has_the_graphs_and_the_bits_of_one_rank():
    assert run_ranks(accumulate_compiled, 3) == [on_one_rank(accumulate_compiled)] * 3


def whole_batch_gradients(net):
    losses = [net(batch(index), index == 7).square().mean() for index in range(COUNT)]
    torch.stack(losses).mean().backward()
    return gradients(net)


def accumulate_once(model):
    for index, _ in tk_dist.accumulate(model, share()):
        model(batch(index), index == 7).square().mean().backward()


def compare_with_plain_torch():
    expected = whole_batch_gradients(Net(branches=True))
    model = tk_dist.parallelize(Net(branches=True))
    accumulate_once(model)
    torch.testing.assert_close(gradients(model), expected)
    # As with backward(), a second pass adds to the same tensors.
    first = gradients(model)
    accumulate_once(model)
    torch.testing.assert_close(first, [None if grad is None else 2 * grad for grad in expected])
    assert all(a is b for a, b in zip(first, gradients(model), strict=True))


@pytest.mark.parametrize("size", [1, 3])
def test_the_gradient_is_the_whole_batchs_and_adds_to_an_earlier_one(size):
    run_ranks(compare_with_plain_torch, size)


def shard_and_compare():
    def loss(net, index):
        return net(batch(index)).square().mean()

    plain, net = Net(), Net()
    (sum(loss(plain, index) for index in range(COUNT)) / COUNT).backward()
    mesh = init_device_mesh("cpu", (3,))
    fully_shard(net.body, mesh=mesh)
    fully_shard(net, mesh=mesh)
    with torch.no_grad():
        net.eval()(batch(0))
    for times in 1, 2:
        for index, _ in tk_dist.accumulate(net.train(), share()):
            loss(net, index).backward()
        ours = [grad.full_tensor() / times for grad in gradients(net)]
        torch.testing.assert_close(ours, gradients(plain))
    with pytest.raises(ValueError, match="sharded"):
        tk_dist.parallelize(net)
    with pytest.raises(ValueError, match=r"\[3, 3, 2\]\. 8 micro-batches .* sizes: 1, 2, 4, 8\."):
        list(tk_dist.accumulate(net, range((3, 3, 2)[tk_dist.get_rank()])))
    return bits(*net.buffers())


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU")
def test_fsdp2_gets_the_mean_even_right_after_an_evaluation():
    assert len(set(run_ranks(shard_and_compare, 3))) == 1


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(20, 3, sparse=True)
        self.sometimes_dense = nn.Embedding(20, 3, sparse=True)
        self.conv = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.left, self.right = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))
        self.turn = nn.Parameter(torch.randn(21, dtype=torch.complex64))
        self.half_max = nn.Parameter(torch.ones(1, dtype=torch.half))

    def forward(self, index):
        rows = torch.tensor([index, 19, 19])
        x = batch(index, rows=2, width=3)
        terms = [
            self.table(rows) * x[0] + self.sometimes_dense(rows) * x[1],
            self.sometimes_dense.weight if index == 5 else x,
            self.conv(torch.randn(1, 3, 2, 2)),
            (self.left.view(2, 3) + self.right.view(2, 3)) * x,  # Both get views of one gradient.
            (self.turn * x[0, 0]).abs(),
        ]
        return sum(term.square().sum() for term in terms) + 60000 * self.half_max.float().sum()


def accumulate_odd_gradients():
    model, plain = Odd(), Odd()
    (sum(plain(index) for index in range(COUNT)) / COUNT).backward()
    for index, _ in tk_dist.accumulate(model, share()):
        model(index).backward()
    assert model.half_max.grad.item() == 60000
    plain.half_max.grad.fill_(60000)
    for ours, expected in zip(gradients(model), gradients(plain), strict=True):
        torch.testing.assert_close(ours.to_dense(), expected.to_dense())
    assert model.table.weight.grad.is_sparse
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()
    return bits(*gradients(model))


@pytest.mark.parametrize("size", [3, 5])
def test_sparse_strided_shared_complex_and_half_gradients(size):
    assert set(run_ranks(accumulate_odd_gradients, size)) == {on_one_rank(accumulate_odd_gradients)}


def two_models_and_two_backward_passes():
    first, second = (tk_dist.parallelize(nn.Linear(1, 1, bias=False)) for _ in range(2))
    both = nn.ModuleList([first, second])
    for index, _ in tk_dist.accumulate(both, share()):
        first(torch.tensor([float(index)])).backward()
        first(torch.ones(1)).backward()
        second(torch.ones(1)).backward()
    results = [grad.item() for grad in gradients(both)]
    both.zero_grad()
    first(torch.tensor([float(tk_dist.get_rank())])).backward()
    return [*results, gradients(first)[0].item()]


def test_several_models_go_in_a_module_list_and_are_ordinary_ddp_afterwards():
    assert run_ranks(two_models_and_two_backward_passes, 3) == [[6.5, 1, 1]] * 3
