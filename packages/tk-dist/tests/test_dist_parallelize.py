"""`parallelize` trains as stock DDP does, and leaves all ranks alike between steps."""

import copy
import functools
import gc
import inspect
import logging.handlers
import weakref

import pytest
import torch
from dist_models import Net, batch, bits, gradients, state_bits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import tk_dist
from ranks import run_alone, run_ranks


class Rescale(nn.Module):
    """Its output and its gradient both depend on a buffer that it has just updated."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale = 0.5 * self.scale + x.detach().abs().mean()
        return x * self.scale


class Checkpointed(nn.Sequential):
    def forward(self, x):
        x = self[0](x)
        for layer in list(self)[1:]:
            x = checkpoint(layer, x, use_reentrant=True)
        return x


def one_pass(model, x):
    model(x).square().mean().backward()


def two_forwards(model, x):
    (model(x) * model(x.flip(1))).mean().backward()


def with_no_sync(model, x):
    with model.no_sync():
        one_pass(model, x.flip(1))
    one_pass(model, x)


def with_gradient_penalty(model, x):
    output = model(x.requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (output.square().mean() + slope.square().mean()).backward()


def compare_with_stock(step, container, ordered):
    def build():
        torch.manual_seed(tk_dist.get_rank())
        norm = nn.BatchNorm1d(6) if step is not two_forwards else nn.Identity()
        return container(nn.Linear(6, 6), norm, Rescale(), nn.Tanh(), nn.Linear(6, 2))

    ours, stock = tk_dist.parallelize(build(), ordered=ordered), DistributedDataParallel(build())
    for n in range(3):
        for model in ours, stock:
            model.zero_grad()
            step(model, batch(n, tk_dist.get_rank()))
        torch.testing.assert_close(gradients(ours), gradients(stock))
        first_rank = tk_dist.broadcast(stock.state_dict())
        torch.testing.assert_close(ours.state_dict(), first_rank, rtol=0, atol=0)


def compare_each_kind_of_step(ordered):
    for step in one_pass, with_no_sync, with_gradient_penalty:
        compare_with_stock(step, nn.Sequential, ordered)


@pytest.mark.parametrize("ordered", [True, False])
def test_gradients_are_stock_ddps_and_every_rank_has_rank_0s_buffers(ordered):
    run_ranks(compare_each_kind_of_step, 3, ordered)


def test_buffers_are_copied_after_a_checkpointed_backward_has_changed_them_again():
    run_ranks(compare_with_stock, 3, one_pass, Checkpointed, True)


def train_on_two_views():
    model = tk_dist.parallelize(Net())
    for step in range(3):
        two_forwards(model, batch(step, tk_dist.get_rank()))
    return state_bits(model), bits(*gradients(model))


def test_batchnorm_bears_two_forward_passes_before_one_backward():
    assert len(set(run_ranks(train_on_two_views, 3))) == 1


def evaluate_unevenly(wrap):
    rank, net = tk_dist.get_rank(), Net()
    model, outputs = wrap(net), []

    def evaluate(mode, times):
        model.eval()
        with mode():
            results = [model(batch(0)) for _ in range(times)]
        model.train()
        return results

    evaluate(torch.no_grad, rank)
    for step in range(3):
        loss = model(batch(step, rank)).square().mean()
        evaluate(torch.no_grad, rank == 1)
        loss.backward()
        outputs.append(evaluate(torch.inference_mode, rank + 1)[-1])
    net.load_state_dict(Net().state_dict())
    evaluate(torch.no_grad, rank == 2)
    one_pass(model, batch(rank))
    return bits(*outputs), state_bits(net)


def compiled_outside(net):
    return torch.compile(tk_dist.parallelize(net), backend="eager")


@pytest.mark.parametrize("wrap", [tk_dist.parallelize, compiled_outside])
def test_ranks_may_evaluate_any_number_of_batches_at_any_time_and_get_the_same_outputs(wrap):
    assert len(set(run_ranks(evaluate_unevenly, 3, wrap))) == 1


def start_from_own_weights(trainable):
    torch.manual_seed(tk_dist.get_rank())
    net = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2)).requires_grad_(trainable)
    net.to(memory_format=torch.channels_last)[1].running_mean.normal_()
    before = state_bits(net)
    model = tk_dist.parallelize(net)
    assert isinstance(model, DistributedDataParallel) == trainable
    return before, state_bits(model)


@pytest.mark.parametrize("trainable", [True, False])
def test_all_ranks_start_from_rank_0s_weights(trainable):
    before, after = zip(*run_ranks(start_from_own_weights, 3, trainable), strict=True)
    assert len(set(before)) == 3
    assert set(after) == {before[0]}


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 4, sparse=True)
        dtypes = torch.float64, torch.bfloat16, torch.float16
        self.scales = nn.ParameterList(torch.randn(4).to(dtype) for dtype in dtypes)

    def forward(self, rank):
        rows = self.table(torch.tensor([rank, 7, 7]))
        return sum((rows * scale).abs().sum().float() for scale in self.scales)


def average_mixed():
    model, alone = tk_dist.parallelize(Mixed()), Mixed()
    (sum(alone(rank) for rank in range(3)) / 3).backward()
    for _ in range(2):
        model.zero_grad()
        model(tk_dist.get_rank()).backward()
        assert model.module.table.weight.grad.is_sparse
        for ours, expected in zip(gradients(model), gradients(alone), strict=True):
            torch.testing.assert_close(ours.to_dense(), expected.to_dense(), rtol=0.02, atol=0)
    return bits(*gradients(model))


def test_sparse_gradients_and_mixed_dtypes_are_averaged():
    assert len(set(run_ranks(average_mixed, 3))) == 1


def use_the_rest_of_ddp():
    rank = tk_dist.get_rank()
    model = tk_dist.parallelize(Net())
    with pytest.raises(RuntimeError, match="ordered=False"):
        model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="already"):
        tk_dist.parallelize(model)

    twin = copy.deepcopy(model)
    for each in model, twin:
        one_pass(each, batch(rank))
    assert (state_bits(twin), bits(*gradients(twin))) == (
        state_bits(model),
        bits(*gradients(model)),
    )

    with model.join():
        for step in range(rank + 1):
            one_pass(model, batch(step, rank))
    assert len(set(tk_dist.all_gather(state_bits(model)))) == 1

    hooked = tk_dist.parallelize(Net(), ordered=False)
    hooked.register_comm_hook(None, fp16_compress_hook)
    one_pass(hooked, batch(rank))
    assert all(torch.equal(grad, grad.half().float()) for grad in gradients(hooked))

    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    option = "forward_sync_buffers" if renamed else "broadcast_buffers"  # Before torch 2.13.
    apart = tk_dist.parallelize(Net(), **{option: False})
    one_pass(apart, batch(rank))
    assert len(set(tk_dist.all_gather(state_bits(apart)))) == 3

    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_hooks_copies_join_and_local_buffers_work_as_in_ddp():
    run_ranks(use_the_rest_of_ddp, 3)


def count_warnings():
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("tk.dist").addHandler(handler)
    sound = [tk_dist.parallelize(Net(), ordered=False, find_unused_parameters=True)]
    sound.append(tk_dist.parallelize(Net()))
    for model in sound:
        one_pass(model, batch(0))
    model = tk_dist.parallelize(Net(), ordered=False)
    for _ in tk_dist.accumulate(model, [None]):  # It adds in its own order.
        one_pass(model, batch(0))
    assert not handler.buffer
    for _ in range(2):
        one_pass(model, batch(0))
    return sum("leave out ordered=False" in record.getMessage() for record in handler.buffer)


def test_unordered_sums_warn_once_and_only_where_a_restart_would_change_bits():
    assert run_ranks(count_warnings, 3) == [1, 0, 0]
    assert run_ranks(count_warnings, 2) == [0, 0]


def test_one_rank_gets_the_model_itself_but_still_hears_of_a_misspelt_option():
    model = Net()
    assert tk_dist.parallelize(model, find_unused_parameters=True) is model
    with pytest.raises(TypeError, match="find_unused"):
        tk_dist.parallelize(model, find_unused=True)


def unwrap_everything():
    net = nn.ModuleDict({"module": nn.Linear(1, 1)})
    parallel = DistributedDataParallel if tk_dist.get_world_size() > 1 else nn.DataParallel
    compiled = functools.partial(torch.compile, backend="eager")
    for model in (
        net,
        compiled(net),
        tk_dist.parallelize(compiled(net)),
        compiled(tk_dist.parallelize(net)),
        compiled(parallel(compiled(net))),
    ):
        assert tk_dist.unwrap(model) is net


def test_unwrap_removes_wrappers_in_any_order_and_keeps_an_attribute_called_module():
    run_alone(unwrap_everything)
    run_ranks(unwrap_everything, 2)
