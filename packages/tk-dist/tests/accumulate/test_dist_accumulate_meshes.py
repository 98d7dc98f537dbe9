"""`accumulate` with FSDP2, tensor parallelism and pipeline stages, on four ranks."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ranks import run_ranks
from tk_dist import accumulate, average_gradients, parallelize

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
        net.zero_grad()
        assert_close(step(net, None, weighted), result, rtol=0, atol=0)


def fsdp2_with_unreduced_gradients_from_before_the_loop():
    mesh, plain = init_device_mesh("cpu", (4,)), Net()
    (sum(plain(index) for index in range(4)) / 4).backward()
    earlier = [0 if grad is None else grad for grad in whole(plain)]
    total = [None if a is None else a + b for a, b in zip(expected(True), earlier, strict=True)]
    # FSDP2 keeps them in another place if it has cast them.
    for dtype in None, torch.float64:
        net = sharded(Net(), mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=dtype))
        net.set_requires_gradient_sync(False)
        net(dist.get_rank()).backward()
        net.set_requires_gradient_sync(True)
        with told("unreduced gradients"):
            assert_close(step(net, None, weighted=True), total)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2), nn.Tanh())


def stage_of(module, number, count, group, widths=(5, 2)):
    ends = torch.zeros(1, widths[0], requires_grad=number > 0), torch.zeros(1, widths[1])
    ends[1].requires_grad_()
    return PipelineStage(module, number, count, torch.device("cpu"), *ends, group=group)


def schedules_with_weights():
    alone, mesh = dist.new_subgroups(1)[0], init_device_mesh("cpu", (4,))
    data, plain = torch.randn(COUNT, 3, 5, generator=torch.Generator().manual_seed(0)), layers()
    losses = (plain(data) - data[..., :2]).square().mean((1, 2))
    (losses @ torch.tensor(ROWS).float() / sum(ROWS)).backward()

    def check(model, schedule):
        share = range(COUNT)[3 * dist.get_rank() :][:3]
        for index, _ in accumulate(model, share, weight=ROWS.__getitem__):
            schedule.step(data[index], target=data[index, :, :2])
        assert_close(whole(model), whole(plain))

    # A schedule makes DDP average in its last backward pass, even under no_sync.
    for wrap in parallelize, DistributedDataParallel:
        model = wrap(layers())
        check(model, ScheduleGPipe(stage_of(model, 0, 1, alone), 3, nn.MSELoss()))

    # This one computes the weights' gradients apart from the inputs'.
    model = nn.ModuleList(fully_shard(layers()[i : i + 2], mesh=mesh) for i in (0, 2))
    stages = [stage_of(model[i], i, 2, alone, (5, 7, 2)[i:]) for i in range(2)]
    if torch.__version__ >= "2.14":  # In 2.11 a rank with two stages sends to itself, and fails.
        check(model, ScheduleInterleavedZeroBubble(stages, 3, nn.MSELoss()))

    # A schedule that does not see FSDP2 divides gradients that have been reduced.
    model = nn.Sequential(fully_shard(layers(), mesh=mesh))
    with pytest.raises(RuntimeError, match="the very module"):
        check(model, ScheduleGPipe(stage_of(model, 0, 1, alone), 3, nn.MSELoss()))


def ddp_around_the_model_stays_out_of_the_loop():
    net = Net()
    wrapper, rows = parallelize(net, find_unused_parameters=True), ROWS[3 * dist.get_rank() :][:3]
    for index, count in accumulate(net, rows, weight=int):
        wrapper(index, count or 1).backward()
    assert_close(whole(net), expected(weighted=True))


def pipeline_schedules_on_any_number_of_ranks():
    alone = dist.new_subgroups(1)[0]
    meshes = [DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2, 3], [0], [0, 1, 2])]
    data = torch.randn(COUNT, 3, 5, generator=torch.Generator().manual_seed(0))

    def run(mesh, scale_grads, runs):
        net, group = layers(), mesh.get_group()
        for module in net[0], net[2], net:  # The last layer has no rows for two of four ranks.
            fully_shard(module, mesh=mesh)
        stage = stage_of(net, 0, 1, alone)
        schedule = ScheduleGPipe(stage, 3, nn.MSELoss(), scale_grads=scale_grads)
        for _, x in accumulate(net, data.chunk(group.size())[group.rank()], group=group):
            for _ in range(runs):
                schedule.step(x, target=x[:, :2])
        return whole(net)

    plain = layers()
    nn.functional.mse_loss(plain(data), data[..., :2]).backward()
    for scale_grads, runs, times in (True, 1, 1), (False, 1, 3), (True, 2, 2):
        results = [run(mesh, scale_grads, runs) for mesh in meshes if mesh.get_coordinate()]
        assert_close(results, results[:1] * len(results), rtol=0, atol=0)
        assert_close(results[0], [grad * times for grad in whole(plain)])


def sums_that_depend_on_the_ranks_are_told():
    mesh = init_device_mesh("cpu", (4,))
    hooked, unsynced = sharded(Net(), mesh), sharded(Net(), mesh)
    hooked.first.set_all_reduce_hook(lambda _: None)

    def backward_first(index):
        unsynced.set_requires_gradient_sync(index % 3 == 2)
        unsynced(index).backward()

    cases = (hooked, int, 1, "all-reduce hook"), (unsynced, backward_first, 2, "sync off")
    for net, before, times, text in cases:
        with told(text, "number of ranks"):
            for _ in range(2):
                net.zero_grad()
                assert_close(
                    step(net, None, before=before),
                    [grad if grad is None else grad * times for grad in expected()],
                )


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
    for make in lambda: sharded(split(), mesh["dp"]), lambda: split(init_device_mesh("cpu", (4,))):
        assert_refused(make, "'first.weight' is split by tensor parallelism")
    net = split(init_device_mesh("cpu", (4,)))
    with pytest.raises(ValueError, match="'first.weight' is split over ranks with different data"):
        list(accumulate(net, [1], weight=int, group=dist.group.WORLD))
    net = split()
    net.first.weight.data.to_local().add_(group.rank())
    with pytest.raises(ValueError, match="'first.weight' differ"):
        average_gradients(net, group=group)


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


@contextlib.contextmanager
def told(*texts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        yield
    assert len(caught) == (dist.get_rank() == 0)
    for warning in caught:
        assert all(text in str(warning.message) for text in texts)
        assert warning.filename == __file__


def assert_refused(make, text):
    for average in lambda net: list(accumulate(net, [None])), average_gradients:
        with pytest.raises(ValueError, match=f"{text}.*group=mesh"):
            average(make())


def pipeline_stages_without_a_group():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage = mesh["pp"].get_local_rank()
    torch.manual_seed(0)
    layer = [nn.Linear(3, 3), nn.Linear(3, 3)][stage]
    assert_refused(lambda: copy.deepcopy(layer), "differ between rank 0 and rank 2")
    assert_refused(lambda: fully_shard(copy.deepcopy(layer), mesh=mesh["dp"]), "as in a pipeline")
    with pytest.raises(ValueError, match="different names.*process_group=mesh"):
        parallelize(nn.ModuleDict({str(stage): layer}))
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
    cases += [pipeline_schedules_on_any_number_of_ranks, sums_that_depend_on_the_ranks_are_told]
    cases += [fsdp2_with_unreduced_gradients_from_before_the_loop]
    run_ranks(run_each, 4, [*cases, a_dropped_step_leaves_fsdp2_as_it_was])


def test_weights_hold_under_any_pipeline_schedule_and_wrapper():
    run_ranks(run_each, 4, [schedules_with_weights, ddp_around_the_model_stays_out_of_the_loop])


def test_peers_count_once_with_a_group_and_its_absence_is_refused():
    cases = [tensor_parallelism, partial_gradients_of_sequence_parallelism]
    run_ranks(run_each, 4, [*cases, pipeline_stages_without_a_group])
