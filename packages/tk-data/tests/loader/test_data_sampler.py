import pytest
from data_helpers import order
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from ranks import run_ranks
from tk_data import DistributedSampler, Loader


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.integers(1, 20), st.integers(1, 7), st.booleans(), st.booleans(), st.none() | st.booleans()
)
def test_shares_are_exact_padded_or_rounded_down(length, ranks, shuffle, round_down, pad):
    assume(length >= ranks or not round_down)
    options = {"shuffle": shuffle, "round_down": round_down, "pad": pad}
    samplers = [DistributedSampler(range(length), ranks, rank, **options) for rank in range(ranks)]
    shares = [list(sampler) for sampler in samplers]
    assert list(map(len, shares)) == list(map(len, samplers))
    indices = [index for share in shares for index in share]
    assert all(type(index) is int for index in indices)
    if round_down:
        assert set(map(len, shares)) == {length // ranks}
        assert len(set(indices)) == len(indices)
    elif pad or (pad is None and shuffle):
        assert set(map(len, shares)) == {-(-length // ranks)}
        assert set(indices) == set(range(length))
    else:
        assert sorted(indices) == list(range(length))


@pytest.mark.parametrize("length", [50, 9000])
def test_the_sampler_has_the_loader_s_order_in_each_epoch(length):
    sampler = DistributedSampler(range(length), seed=3)
    loader = Loader(range(length), 100, shuffle=True, seed=3)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        assert order(DataLoader(range(length), 64, sampler=sampler)) == order(loader)


def test_a_huge_dataset_starts_at_once():
    sampler = DistributedSampler(range(10**15), 8, 3)
    assert len(sampler) == 10**15 // 8
    assert 0 <= next(iter(sampler)) < 10**15


def _share():
    return list(DistributedSampler(range(5), shuffle=False))


def test_rank_and_world_size_come_from_the_group():
    assert run_ranks(_share, 3) == [[0, 3], [1, 4], [2]]
