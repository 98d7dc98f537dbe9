"""The summation tree: one for every world size, pinned, and cheap."""

import math
import re
import weakref

import pytest
import torch
import torch.distributed as dist
from dist_models import bits, bytes_sent, gradients
from torch import nn

import tk_dist
from ranks import run_ranks
from tk_dist._sums.tree import Fold, subtrees_by_rank


def leaf(index):
    """Values of all magnitudes, so that any other order rounds differently."""
    generator = torch.Generator().manual_seed(index)
    return torch.randn(101, generator=generator) * 10 ** torch.randn(101, generator=generator)


def mean_of_leaves(count):
    model = nn.ParameterList(torch.zeros(101) for _ in range(3))
    for index, _ in tk_dist.accumulate(model, range(count // tk_dist.get_world_size())):
        model[0].grad = leaf(index)
        model[1].grad = leaf(index) if index % 5 == 0 else None
        model[2].grad = torch.full((101,), -0.0) if index == count // 2 else None
    return gradients(model)


def digests(counts):
    return [bits(*mean_of_leaves(count)) for count in counts]


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6, 7, 8, 12])
def test_real_ranks_give_the_bits_of_one_for_every_count_up_to_48(size):
    counts = range(size, 49, size)
    assert run_ranks(digests, size, counts) == [digests(counts)] * size


def formula(count, size):
    """Fold each rank's share and then the ranks' subtrees, writing down the additions."""
    total = Fold(count, "({}+{})".format)
    for rank in range(size):
        own = Fold(count, "({}+{})".format)
        for index in range(rank * count // size, (rank + 1) * count // size):
            own.push((index, index + 1), str(index))
        assert own.spans == subtrees_by_rank(range(0, count + 1, count // size))[rank]
        for span, value in zip(own.spans, own.values, strict=True):
            total.push(span, value)
    (whole,) = total.values
    return whole


def test_every_world_size_that_divides_a_count_makes_the_same_additions():
    for count in range(1, 130):
        (whole,) = {formula(count, size) for size in range(1, count + 1) if count % size == 0}
        assert re.findall(r"\d+", whole) == [str(index) for index in range(count)]


PINNED = {
    5: "(((0+1)+2)+(3+4))",
    7: "(((0+1)+(2+3))+((4+5)+6))",
    8: "(((0+1)+(2+3))+((4+5)+(6+7)))",
    12: "((((0+1)+(2+3))+(4+5))+(((6+7)+(8+9))+(10+11)))",
}


@pytest.mark.parametrize("count", PINNED)
def test_the_tree_is_pinned_since_saved_runs_depend_on_it(count):
    assert formula(count, 1) == PINNED[count]
    total = eval(re.sub(r"\d+", r"leaf(\g<0>)", PINNED[count]))
    assert bits(mean_of_leaves(count)[0]) == bits(total / count)


def test_the_order_of_cuts_is_pinned():
    # 2520 is cut into 2, 3, 2, 5, 7, 2 and 3 blocks, so these world sizes get one subtree a rank.
    sizes = [n for n in range(1, 2521) if 2520 % n == 0]
    shares = {n: subtrees_by_rank(range(0, 2521, 2520 // n)) for n in sizes}
    whole = [n for n in sizes if all(len(own) == 1 for own in shares[n])]
    assert whole == [1, 2, 6, 12, 60, 420, 840, 2520]


def sent_for(counts):
    model, sent = nn.Linear(500, 500, bias=False), []
    for count in counts:
        before = bytes_sent()
        for _ in tk_dist.accumulate(model, range(count // tk_dist.get_world_size())):
            model.weight.grad = torch.ones(500, 500)
        dist.barrier()
        sent.append((bytes_sent() - before) / 1e6)
    return sent


@pytest.mark.parametrize("size", [2, 3, 4])
def test_what_a_rank_sends_does_not_grow_with_the_count(size):
    for few, *many in run_ranks(sent_for, size, [12, 48, 192]):
        assert 0.9 < few < 2.3
        assert many == pytest.approx([few] * 2, rel=0.02)


@pytest.mark.parametrize("count", [12, 47, 256, 360])
def test_what_a_rank_holds_grows_with_the_logarithm_of_the_count(count):
    model, made, most = nn.Linear(1, 1, bias=False), [], 0
    for _ in tk_dist.accumulate(model, range(count)):
        model(torch.ones(1)).backward()
        made.append(weakref.ref(model.weight.grad))
        most = max(most, sum(grad() is not None for grad in made))
    assert 2 <= most <= math.log2(count) + 2
