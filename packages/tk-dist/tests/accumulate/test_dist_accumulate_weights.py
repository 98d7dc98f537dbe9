"""With `weight=`, unequal micro-batches give the whole batch's gradient on any number of ranks."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from dist_models import bits, gradients
from torch import nn
from torch.nn.functional import cross_entropy

import tk_dist
from ranks import run_ranks

TARGETS = [3, 60, 5, 60, 0, 0, 0, 0, 1, 17, 0, 33]  # On 3 ranks, rank 1 has none.


def language_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(11, 7, sparse=True), nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 11)
    )


def micro_batch(index):
    tokens, labels = torch.randint(11, (2, 60), generator=torch.Generator().manual_seed(index))
    labels[TARGETS[index] :] = -100
    return tokens, labels


def targets(batch):
    return (batch[1] != -100).sum()


def own(items, group=None):
    size, rank = (
        (dist.get_world_size(group), dist.get_rank(group)) if dist.is_initialized() else (1, 0)
    )
    return items[len(items) * rank // size : len(items) * (rank + 1) // size]


def weighted_gradients(weight, group=None):
    model, batches = language_model(), own([micro_batch(i) for i in range(12)], group)
    for _, (tokens, labels) in tk_dist.accumulate(model, batches, weight=weight, group=group):
        # Without targets this is 0 / 0, and so is its gradient.
        (
            cross_entropy(model(tokens), labels, reduction="sum") / targets((tokens, labels))
        ).backward()
    return [grad.to_dense() for grad in gradients(model)]


def whole_batch_gradients():
    model = language_model()
    tokens, labels = map(torch.cat, zip(*map(micro_batch, range(12)), strict=True))
    cross_entropy(model(tokens), labels).backward()
    return [grad.to_dense() for grad in gradients(model)]


@pytest.mark.parametrize("kind", [torch.Tensor.clone, int, float, np.int64, torch.Tensor.numpy])
def test_the_gradient_is_the_whole_batchs_whatever_kind_of_number_the_weight_is(kind):
    ours = weighted_gradients(lambda batch: kind(targets(batch)))
    torch.testing.assert_close(ours, whole_batch_gradients())


def in_groups_of_each_size():
    digests = []
    for size in 2, 3, 6:
        group, _ = dist.new_subgroups(size)
        digests.append(bits(*weighted_gradients(targets, group), *norm_after_padding(group)))
    five = dist.new_group(range(5))  # Their shares are unequal.
    if dist.get_rank() < 5:
        assert bits(*weighted_gradients(targets, five), *norm_after_padding(five)) == digests[0]
    return digests


def norm_after_padding(group=None):
    norm = nn.BatchNorm1d(1, momentum=1.0)
    values = own([math.nan, math.nan, 1.0, 2.0, math.nan, 6.0], group)
    for _, value in tk_dist.accumulate(norm, values, weight=math.isfinite, group=group):
        norm(torch.full((2, 1), value)).sum().backward()
    return norm.running_mean, norm.num_batches_tracked.double()


def test_weighted_gradients_and_buffers_have_the_bits_of_one_process_in_any_group():
    expected = bits(*weighted_gradients(targets), *norm_after_padding())
    assert run_ranks(in_groups_of_each_size, 6) == [[expected] * 3] * 6


def test_a_micro_batch_of_weight_0_leaves_no_trace_in_the_buffers():
    assert [value.item() for value in norm_after_padding()] == [3, 1]


def test_equal_weights_change_no_bit():
    def run(weight):
        model = language_model()
        for index, _ in tk_dist.accumulate(model, range(3), weight=weight):
            cross_entropy(model(micro_batch(index)[0]), micro_batch(index)[1]).backward()
        return bits(*gradients(model))

    assert run(None) == run(lambda _: 0.1) == run(lambda _: 4096)


def run_loop(model, **options):
    for _, x in tk_dist.accumulate(model, [torch.ones(2, 1)] * 2, **options):
        model(x).sum().backward()


def test_a_step_of_weight_0_has_no_gradient_and_says_so():
    model = nn.Linear(1, 1)
    with pytest.warns(match="weight 0"):
        run_loop(model, weight=lambda _: 0)
    assert gradients(model) == [None, None]


@pytest.mark.parametrize(
    ("weight", "message"),
    [([1, 2], "function of a micro-batch"), (lambda x: x, r"shape \[2, 1\]"), (str, "a str")],
)
def test_a_weight_that_is_not_one_number_is_refused(weight, message):
    with pytest.raises(TypeError, match=message):
        run_loop(nn.Linear(1, 1), weight=weight)


def misuse_on_rank_1():
    rank, model = dist.get_rank(), nn.Linear(1, 1)
    for bad in -1.0, math.nan, math.inf:
        with pytest.raises(ValueError, match=f"gave {bad} for micro-batch 2, on rank 1"):
            run_loop(model, weight=lambda _, bad=bad: bad if rank == 1 else 1)
    with pytest.raises(ValueError, match="Rank 0 passed weight= to accumulate, but rank 1 did not"):
        run_loop(model, weight=None if rank == 1 else len)
    with pytest.raises(ValueError, match="but rank 1's has 3 weights"):
        run_loop(nn.Linear(1 + (rank == 1), 1))
    with pytest.raises(ValueError, match="but rank 1's has 4 weights"):
        run_loop(nn.LazyLinear(1 + (rank == 1)))
    with pytest.raises(ValueError, match="wrapper has ranks 0, 1, 2"):
        run_loop(tk_dist.parallelize(model), group=dist.new_subgroups(1)[0])


def test_a_mistake_on_one_rank_is_an_error_on_all():
    run_ranks(misuse_on_rank_1, 3)
