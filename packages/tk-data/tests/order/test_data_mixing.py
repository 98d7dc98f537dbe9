"""Statistics of the order and the streams. Seeds are fixed, and limits are about five sigma."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from data_helpers import Noisy, order

from tk_data import DistributedSampler, Loader


def permutation(length, seed=0, epoch=0):
    sampler = DistributedSampler(range(length), seed=seed)
    sampler.set_epoch(epoch)
    return np.array(list(sampler))


def assert_uniform(counts):
    counts = np.ravel(counts)
    chi_square, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(chi_square - freedom) < 5 * (2 * freedom) ** 0.5


def assert_unrelated(a, b, bins=16):
    assert_uniform(np.histogram2d(a, b, bins)[0])


@pytest.mark.parametrize("vary", ["seed", "epoch"])
def test_all_orders_of_a_tiny_dataset_are_equally_likely(vary):
    counts = Counter(tuple(permutation(4, **{vary: n})) for n in range(2400))
    assert set(counts) == set(itertools.permutations(range(4)))
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("length", [4096, 4097, 10_000, 65_537])
def test_a_shuffle_is_a_well_mixed_permutation(length):
    shuffled = permutation(length)
    assert np.array_equal(np.sort(shuffled), np.arange(length))
    assert_unrelated(np.arange(length), shuffled)
    for lag in (1, 2, int(length**0.5), int(length**0.5) + 1):
        assert_uniform(np.histogram((shuffled[lag:] - shuffled[:-lag]) % length, 64)[0])
    assert_uniform(np.bincount(np.arange(length) % 8 * 8 + shuffled % 8))


def test_the_start_of_a_huge_shuffle_is_spread_over_it():
    first = next(iter(Loader(range(10**10), 20_000, shuffle=True, seed=0))).numpy()
    assert len(set(first)) == len(first)
    assert_unrelated(first[::2], first[1::2])
    assert_uniform(np.bincount(first % 100))


@pytest.mark.parametrize("length", [3000, 20_000])
def test_neighbouring_seeds_and_epochs_are_unrelated(length):
    cases = [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0)]
    for a, b in itertools.combinations([permutation(length, *case) for case in cases], 2):
        assert_unrelated(a, b, 8)
        assert (a == b).sum() < 10


def test_weights_set_how_often_a_sample_is_drawn():
    weights = torch.tensor([0.0, 1, 3, 0]).repeat(5000)
    loader = Loader(range(20_000), 1000, weights=weights, seed=0)
    first = order(loader)
    assert np.bincount(np.array(first) % 4, minlength=4).tolist() == [
        0,
        pytest.approx(5000, abs=300),
        pytest.approx(15_000, abs=300),
        0,
    ]
    assert order(loader) != first


@pytest.mark.parametrize("scale", [1e308, 1e-300])
def test_weights_of_any_scale_draw_alike(scale):
    def drawn(weight):
        return order(Loader(range(9), 3, weights=[weight, 0, weight] * 3, seed=0))

    assert drawn(scale) == drawn(1)


class Uniforms(Noisy):
    def __getitem__(self, index):
        python = [random.random(), random.random()]
        return np.concatenate([python, np.random.rand(2), torch.rand(2).numpy()])


def test_draws_are_unrelated_between_generators_samples_and_epochs():
    loader = Loader(Uniforms(8000), 1000)
    values, later = (torch.cat(list(loader)).numpy().T for _ in range(2))
    for a, b in itertools.combinations(values, 2):
        assert_unrelated(a, b)
    for a, b in zip(values, later, strict=True):
        assert_unrelated(a, b)
        assert_unrelated(a[::2], a[1::2])


class Bits(Noisy):
    def __getitem__(self, index):
        return int(torch.empty((), dtype=torch.int64).random_()), np.random.rand()


def test_no_two_samples_share_a_stream():
    # With seeds of 32 bits, some five pairs would.
    for column in zip(*Loader(Bits(200_000), 10_000), strict=True):
        assert len(torch.cat(column).unique()) == 200_000
