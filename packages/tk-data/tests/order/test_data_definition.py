"""The manual's definition of the order and the streams, in plain Python. Saved runs need it."""

import bisect
import collections
import hashlib
import itertools
import math
import random

import numpy as np
import pytest
import torch
from data_helpers import Noisy, order

from tk_data import Loader
from tk_data._order import hashing


def key(*parts):
    text = " ".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def mix(key, n):
    z = (key + (n + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def index_at(position, length, seed, epoch):
    k, side = key("order", seed, epoch), math.isqrt(length - 1) + 1
    while True:
        left, right = divmod(position, side)
        for round_ in range(8):
            left, right = right, (left + mix(mix(k, round_), right) // 2) % side
        if (position := left * side + right) < length:
            return position


def first_words(key):
    """The first 32 bits from Python's, NumPy's and torch's generator."""
    low, high = key % 2**32, key >> 32 | 1
    words = [(mix(0, j) % 2**32 ^ low) * high % 2**32 for j in range(3 * 624)]
    firsts = []
    for start in (0, 624, 1248):
        twister = random.Random()
        twister.setstate((3, (*(w ^ w >> 16 for w in words[start : start + 624]), 624), None))
        firsts.append(twister.getrandbits(32))
    return firsts[0], firsts[1], firsts[2] % 2**24


def drawn_words():
    numpy = int(np.random.get_bit_generator().random_raw())
    return random.getrandbits(32), numpy, int(torch.rand(1) * 2**24)


class Words(Noisy):
    def __getitem__(self, index):
        return index, drawn_words(), torch.initial_seed()


def at_epoch(loader, epoch, batch=0):
    loader.load_state_dict({**loader.state_dict(), "epoch": epoch, "batch": batch})
    return loader


def test_mix_is_splitmix64():
    assert [mix(0, 0), mix(0, 1)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("length", [1, 10, 4096])
def test_a_small_shuffle_sorts_by_hash(length):
    k = key("order", 2**63 + 1, 3)
    loader = at_epoch(Loader(range(length), 512, shuffle=True, seed=2**63 + 1), 3)
    assert order(loader) == sorted(range(length), key=lambda index: mix(k, index))


@pytest.mark.parametrize("length", [4097, 10**6, 10**10, 2**62])
def test_a_large_shuffle_is_the_feistel_network(length):
    batch = length // 300
    loader = at_epoch(Loader(range(length), 200, shuffle=True, seed=5), 2, batch)
    positions = range(batch * 200, batch * 200 + 200)
    assert next(iter(loader)).tolist() == [index_at(p, length, 5, 2) for p in positions]


def test_many_weighted_draws_equal_a_plain_search_and_count():
    weights = np.random.default_rng(0).random(140_000) ** 40
    weights[7] = weights.sum()
    sums = np.cumsum(weights / weights.max())
    bits = hashing.mix(key("weights", 1, 2), np.arange(len(sums))) >> np.uint64(11)
    wanted = np.searchsorted(sums, bits * 2.0**-53 * sums[-1], side="right").tolist()
    assert hashing.weighted(sums, 1, 2).tolist() == wanted
    for indices in wanted, [2**40, 3, 2**40, 2**41, 3]:
        counters = collections.defaultdict(itertools.count)
        repeats = [next(counters[index]) for index in indices]
        assert hashing.count_repeats(np.array(indices)).tolist() == repeats


def test_weighted_draws_search_the_running_sum():
    weights = [3, 0, 1, 0.5, 7] * 20
    sums = list(itertools.accumulate(weight / 7 for weight in weights))
    points = [(mix(key("weights", 4, 1), p) >> 11) / 2**53 * sums[-1] for p in range(100)]
    loader = at_epoch(Loader(range(100), 8, weights=weights, seed=4), 1)
    assert order(loader) == [bisect.bisect_right(sums, point) for point in points]


def test_streams_follow_seed_epoch_index_and_draw():
    def batches(seed, epoch):
        assert drawn_words() == first_words(key("batches", 9, epoch))
        return [[*range(20, 0, -1)], [5, 5, 0]]

    def collate(samples):
        return samples, drawn_words()

    loader = Loader(Words(21), 20, seed=9, batches=batches, micro_batch_size=10, collate_fn=collate)
    pieces = [piece for batch in at_epoch(loader, 2) for piece in batch]
    draws = [(index, 0) for index in range(20, 0, -1)] + [(5, 1), (5, 2), (0, 0), (5, 1 + 2**32)]
    keys = [(index, mix(mix(key("sample", 9, 2), index), draw)) for index, draw in draws]
    samples = [sample for piece, _ in pieces for sample in piece]
    assert samples == [(index, first_words(k), k) for index, k in keys]
    starts = [(0, 0), (0, 10), (1, 0), (1, 2)]
    assert [words for _, words in pieces] == [first_words(key("collate", 9, 2, *s)) for s in starts]


def test_a_state_of_version_1_always_means_these_samples():
    state = {"version": 1, "seed": 0, "epoch": 1, "batch": 2, "step": 7}
    for length, expected in [
        (10, [(4, 3467924606), (1, 877870059)]),
        (10**10, [(7579036920, 143691941), (3813561691, 1401401604)]),
    ]:
        loader = Loader(Words(length), 2, shuffle=True, collate_fn=list)
        loader.load_state_dict({**state, "dataset_length": length, "global_batch_size": 2})
        assert [(index, words[0]) for index, words, _ in next(iter(loader))] == expected
        assert loader.step == 8
