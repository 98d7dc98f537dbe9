"""Recursive halving adds along the released tree, with few messages, on any number of ranks."""

import functools
import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from dist_models import bits
from torch import nn

import tk_dist
from ranks import run_ranks
from tk_dist._sums.schedule import owned, rounds

FULL = os.environ.get("TK_FULL_SWEEP") == "1"


def released_sum(values, add):
    """The order of the first release, written apart from tk's code, from its description."""

    def cuts(count):
        for number in range(2, count + 1):
            prime = next(p for p in range(2, number + 1) if number % p == 0)
            if count % number == 0 and prime ** round(math.log(number, prime)) == number:
                yield prime

    def by_halves(blocks):
        if len(blocks) == 1:
            return blocks[0]
        middle = -(-len(blocks) // 2)
        return add(by_halves(blocks[:middle]), by_halves(blocks[middle:]))

    for prime in reversed(list(cuts(len(values)))):
        values = [by_halves(values[i : i + prime]) for i in range(0, len(values), prime)]
    return values[0]


def join(left, right):
    """Stands for a sum. Unlike one, it shows the order and the grouping of its terms."""
    return hash((left, right))


@functools.cache
def bounds(count, size):
    return tuple(count * rank // size for rank in range(size + 1))


def own_parts(count, size):
    """Return each rank's largest whole subtrees, as sums by `join`."""
    owners = [r for r in range(size) for _ in range(*bounds(count, size)[r : r + 2])]
    parts = [[] for _ in range(size)]

    def add(left, right):
        if left[0] is not None and left[0] == right[0]:
            return left[0], left[1], join(left[2], right[2])
        for rank, first, value in left, right:
            if rank is not None:
                parts[rank].append((first, value))
        return None, None, None

    released_sum([(owners[index], index, index) for index in range(count)], add)
    return [[value for _, value in sorted(own)] for own in parts]


def rank_program(rank, schedule, parts, wires):
    """Follow one rank's rounds. Yield True after progress, and False while it waits for a peer."""
    for sends, additions in schedule:
        for t in sends:
            assert (rank, t.peer) not in wires
            wires[rank, t.peer] = t.start, t.untouched, parts[t.part][t.start : t.stop]
        yield True
        for pair in additions:
            terms = []
            for t in pair:
                if t.peer == rank:
                    terms.append(parts[t.part][t.start : t.stop])
                    continue
                while (t.peer, rank) not in wires:
                    yield False
                start, untouched, values = wires.pop((t.peer, rank))
                assert (start, untouched) == (t.start, t.untouched)
                terms.append(values)
                yield True
            own = next(t for t in pair if t.peer == rank)
            parts[own.part][own.start : own.stop] = [join(*ab) for ab in zip(*terms, strict=True)]
        while any((rank, t.peer) in wires for t in sends):  # A send waits for its receiver.
            yield False


def play(count, size, length):
    """Run all ranks in turn. Return the result, element by element."""
    parts, wires = [[[value] * length for value in own] for own in own_parts(count, size)], {}
    running = [
        rank_program(r, rounds(bounds(count, size), r, length), parts[r], wires)
        for r in range(size)
    ]
    while running:
        moves = [next(program, None) for program in running]
        assert set(moves) != {False}, "deadlock"
        running = [
            program for program, move in zip(running, moves, strict=True) if move is not None
        ]
    slices = sorted((owned(rank, range(size), length), rank) for rank in range(size))
    return [value for span, rank in slices for value in parts[rank][0][slice(*span)]]


def check(count, size, length):
    expected = released_sum(list(range(count)), join)
    assert play(count, size, length) == [expected] * length, (count, size, length)


@pytest.mark.parametrize(
    ("count", "size"),
    [(64, 64), (96, 96), (1024, 1024), (1536, 512), (3000, 200), (257, 257), (512, 56)],
)
def test_large_jobs_add_in_the_released_order(count, size):
    check(count, size, 700)


@pytest.mark.sweep
def test_any_size_share_and_length_adds_in_the_released_order():
    cases = [(s * n, n, k) for n in range(2, 50) for s in range(1, 13) for k in (1, 5, 64, 101)]
    cases += [(m, n, k) for n in range(2, 20) for m in range(n, 70) for k in (1, 64, 101)]
    for case in cases if FULL else random.Random(0).sample(cases, 200):
        check(*case)


def sent(count, size, rank, length=2**20):
    """Return `(peer, elements)` for each message that a rank sends, up the tree and down again."""
    up = [t for sends, _ in rounds(bounds(count, size), rank, length) for t in sends]
    down = [t for _, pairs in rounds(range(size + 1), rank, length) for pair in pairs for t in pair]
    return [(t.peer, (t.stop - t.start) / length) for t in up + down if t.peer != rank]


@pytest.mark.parametrize("size", [2, 8, 64, 1024, 16384])
def test_a_power_of_two_sends_2_log_n_messages_and_an_eighth_leaves_a_node(size):
    for rank in 0, size // 3, size - 1:
        messages = sent(4 * size, size, rank)
        assert len(messages) == 2 * math.log2(size)
        assert sum(part for _, part in messages) == 2 * (size - 1) / size
        assert sum(part for peer, part in messages if peer // 8 != rank // 8) < 2 / 8


@pytest.mark.parametrize(("count", "size"), [(96, 96), (1000, 1000), (1021, 1021), (3072, 1024)])
def test_other_sizes_send_a_logarithmic_number_of_messages_too(count, size):
    assert max(len(sent(count, size, rank)) for rank in range(0, size, 7)) < 4 * math.log2(size)


def leaf(index, dtype):
    """Terms of very different sizes, so that another order would round differently."""
    generator = torch.Generator().manual_seed(index)
    values = torch.randn(1001, generator=generator) * torch.randn(1001, generator=generator).exp()
    return values.index_fill(0, torch.tensor(0), 60000).to(dtype)  # Two of these overflow a half.


def expected_mean(count, dtype):
    leaves = [leaf(index, dtype).float() for index in range(count)]
    return (released_sum(leaves, torch.add) / count).to(dtype)


def sum_in_every_way():
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        own, expected = leaf(rank, dtype), expected_mean(size, dtype)
        assert bits(tk_dist.all_reduce(own, "mean")) == bits(expected)
        assert bits(tk_dist.all_reduce(own[:3], "mean")) == bits(expected[:3])
        net = nn.Linear(1001, 1, bias=False, dtype=dtype)
        model = tk_dist.parallelize(net)
        model(own).backward()
        assert bits(net.weight.grad) == bits(expected)
        for share in 2, 3, 5:
            net = nn.Linear(1001, 1, bias=False, dtype=dtype)
            for index, _ in tk_dist.accumulate(net, range(share)):
                net(leaf(index, dtype)).backward()
            assert bits(net.weight.grad) == bits(expected_mean(share * size, dtype))


@pytest.mark.sweep
@pytest.mark.parametrize("size", [5, 7, 12, 16, 24, 32] if FULL else [12])
def test_real_processes_get_the_released_bits(size):
    run_ranks(sum_in_every_way, size, timeout=600)
