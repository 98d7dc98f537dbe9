"""`accumulate` with FSDP2, tensor parallelism and pipeline stages, on four ranks."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

from ranks import run_ranks
from tk_dist import accumulate, average_gradients

pytestmark = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="no FSDP2 on the CPU"
)

COUNT = 12
ROWS = [3, 1, 0, 5, 2, 2, 7, 1, 4, 0, 6, 3]  # Of each micro-batch, where they are weighted.
TENSOR_PARALLEL = {"first": ColwiseParallel(), "second": RowwiseParallel()}


class Net(nn.Module):
    """It has rows that split unevenly, a layer that is used twice, and experts, one unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.twice = nn.Linear(5, 12), nn.Linear(12, 7), nn.Linear(7, 7)
        self.experts = nn.ModuleList(nn.Linear(7, 1) for _ in range(4))
        self.second.bias.requires_grad_(False)

    def forward(self, index, rows=4):
        torch.manual_seed(index)
        x = torch.randn(rows, 5).to(self.experts[0].weight.dtype) * 10.0 ** (index % 5 - 3)
        x = nn.functional.dropout(self.second(self.first(x).tanh()), 0.2)
        return self.experts[index // 4](self.twice(self.twice(x).tanh())).float().square().mean()


def sharded(net, mesh, **options):
    for module in net.first, net.second, net.twice, net:
        fully_shard(module, mesh=mesh, **options)
    return net


def whole(net):
    grads = (parameter.grad for parameter in net.parameters())
    return [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]


def expected(weighted=False):
    net, rows = Net(), ROWS if weighted else [4] * COUNT
    (sum(net(index, n) * n for index, n in enumerate(rows) if n) / sum(rows)).backward()
    return whole(net)


def step(net, group, weighted=False, before=lambda index: None):
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    share = (ROWS if weighted else [4] * COUNT)[rank * COUNT // size : (rank + 1) * COUNT // size]
    for index, rows in accumulate(net, share, weight=int if weighted else None, group=group):
        before(index)
        # The mean of no rows is NaN, and this makes its gradients NaN too.
        (net(index, rows or 1) * (1 if rows else torch.nan)).backward()
    return whole(net)


def fsdp2_on_any_number_of_ranks():
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2, 3], [0], [0, 1], [0, 1, 2])]
    layouts = [(mesh, mesh.get_group()) for mesh in meshes if mesh.get_coordinate()]
    layouts.append((init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")), None))
    by_columns = {"shard_placement_fn": lambda p: Shard(1) if p.shape == (7, 12) else None}
    half = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    for weighted, options in (False, {}), (True, by_columns), (False, half):
        results = [step(sharded(Net(), mesh, **options), g, weighted) for mesh, g in layouts]
        for result in results[1:]:
            assert_close(result, results[0], rtol=0, atol=0)
        tolerance = {"rtol": 0.05, "atol": 0.01} if options is half else {}
        assert_close(results[0], expected(weighted), **tolerance)


def no_rank_holds_the_whole_gradient():
    net, gathered, held = sharded(Net(), init_device_mesh("cpu", (4,))), [], []
    # In a forward pass, a layer has its gathered weights.
    net.twice.register_forward_pre_hook(lambda layer, _: gathered.append(layer.weight))
    net.second = checkpoint_wrapper(net.second)

    def watch(layer, inputs, output):
        output.register_hook(lambda _: held.append(gathered[-1].grad))

    net.first.register_forward_hook(watch)
    assert_close(step(net, None), expected())
    assert not isinstance(gathered[-1], DTensor)
    assert held == [None] * 3  # A later layer's is gone before the backward pass ends.


def fsdp2_told_not_to_reduce():
    net = sharded(Net(), init_device_mesh("cpu", (4,)))
    for weighted in False, True:
        net.zero_grad()
        result = step(net, None, weighted, lambda i: net.set_requires_gradient_sync(i % 3 == 2))
        assert_close(result, expected(weighted))


class Routed(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, index, x):
        return self.experts[index](x)


def experts_that_differ_by_rank():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("other", "dp"))["dp"]
    group, rank = mesh.get_group(), mesh.get_local_rank()

    def run(net):
        for index, x in accumulate(net, [torch.tensor([[1.0, 10.0][rank]])], group=group):
            net(index, x).sum().backward()

    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
    run(net := fully_shard(Routed(copy.deepcopy(layers)), mesh=mesh))
    assert whole(net) == [0.5, 5.0, None]

    for layer in layers:
        fully_shard(layer, mesh=mesh)
    with pytest.raises(RuntimeError, match=r"different FSDP2 modules.*layer that holds them"):
        run(fully_shard(Routed(layers), mesh=mesh))


def tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group = mesh["dp"].get_group()

    def split(mesh=mesh["tp"]):
        return parallelize_module(Net(), mesh, TENSOR_PARALLEL)

    for weighted in False, True:
        assert_close(step(split(), group, weighted), expected(weighted))
        assert_close(step(sharded(split(), mesh["dp"]), group, weighted), expected(weighted))

    net, indices = split(), range(COUNT)[group.rank() :: 2]
    (sum(map(net, indices)) / len(indices)).backward()
    average_gradients(net, group=group)
    assert_close(whole(net), expected())

    with pytest.raises(ValueError, match=r"tensor parallelism.*group=mesh"):
        step(split(), None)
    with pytest.raises(ValueError, match=r"tensor parallelism.*group=mesh"):
        average_gradients(split())
    for net in sharded(split(), mesh["dp"]), split(init_device_mesh("cpu", (4,))):
        assert_told(net, "'first.weight' is split by tensor parallelism")


def partial_gradients_of_sequence_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    data, plain = torch.randn(2, 1, 6, 3), nn.LayerNorm(3)
    norm = parallelize_module(copy.deepcopy(plain), mesh["tp"], SequenceParallel())
    (plain(data).exp().sum() / 2).backward()
    own = data[mesh["dp"].get_local_rank()].chunk(2, 1)[mesh["tp"].get_local_rank()]
    for _, x in accumulate(norm, [own], group=mesh["dp"].get_group()):
        norm(x).to_local().exp().sum().backward()
    assert_close(whole(norm), whole(plain))


def assert_told(net, text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            list(accumulate(net, [None]))
    assert len(caught) == (dist.get_rank() == 0)
    for warning in caught:
        assert text in str(warning.message)
        assert "group=mesh" in str(warning.message)
        assert warning.filename == __file__


def pipeline_stages_without_a_group():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage = mesh["pp"].get_local_rank()
    torch.manual_seed(0)
    layer = [nn.Linear(3, 3), nn.Linear(3, 3)][stage]
    assert_told(layer, "weights differ, such as rank 0 and rank 2")
    assert_told(fully_shard(copy.deepcopy(layer), mesh=mesh["dp"]), "as in a pipeline")
    with pytest.raises(ValueError, match=r"pipeline stages.*group=mesh"):
        list(accumulate(nn.Linear(3, 3 + stage), [None]))


def a_dropped_step_leaves_fsdp2_as_it_was():
    net = sharded(Net(), init_device_mesh("cpu", (4,)))

    def leave_early():
        for index, _ in accumulate(net, [None] * 3):
            net(index).backward()
            break

    with pytest.warns(UserWarning, match="left the accumulate loop"):
        leave_early()
    assert whole(net) == [None] * len(whole(net))
    net(0).backward()
    (plain := Net())(0).backward()
    assert_close(whole(net), whole(plain))


def run_each(cases):
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # A Linear returns a view.
    for case in cases:
        case()


def test_fsdp2_gives_the_whole_batchs_gradient_with_the_same_bits_on_any_mesh():
    cases = [fsdp2_on_any_number_of_ranks, no_rank_holds_the_whole_gradient]
    cases += [fsdp2_told_not_to_reduce, experts_that_differ_by_rank]
    run_ranks(run_each, 4, [*cases, a_dropped_step_leaves_fsdp2_as_it_was])


def test_peers_count_once_with_a_group_and_its_absence_is_told():
    cases = [tensor_parallelism, partial_gradients_of_sequence_parallelism]
    run_ranks(run_each, 4, [*cases, pipeline_stages_without_a_group])
