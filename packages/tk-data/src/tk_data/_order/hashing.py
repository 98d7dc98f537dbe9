"""The hashing behind orders and seeds. Saved runs depend on every constant in this file.

It uses integer arithmetic only, since NumPy and torch may change their sampling routines.
"""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]
Draws = NDArray[np.uint32]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SORTED_UP_TO = 4096
_ROUNDS = 8
_CHUNK = 2**14  # Fits the processor's cache.


def text_key(*parts: str | int) -> int:
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def mix(key: int | Words, counters: Indices | Words) -> Words:
    """Return the outputs numbered `counters` of SplitMix64 started at `key`."""
    z: Words = (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN + np.asarray(key, np.uint64)
    z ^= z >> np.uint64(30)
    z *= np.uint64(0xBF58476D1CE4E5B9)
    z ^= z >> np.uint64(27)
    z *= np.uint64(0x94D049BB133111EB)
    z ^= z >> np.uint64(31)
    return z


def shuffled(positions: Indices, length: int, seed: int, epoch: int) -> Indices:
    """Return the indices at `positions` of a permutation of `range(length)`."""
    key = text_key("order", seed, epoch)
    if length <= _SORTED_UP_TO:
        # A Feistel network mixes a small range poorly. The hashes never tie.
        return np.argsort(mix(key, np.arange(length)))[positions]

    side = np.uint64(math.isqrt(length - 1) + 1)
    round_keys = mix(key, np.arange(_ROUNDS))
    indices = positions.astype(np.uint64)
    # The network permutes a square; what lands beyond `length` goes through it again.
    pending = np.arange(len(indices))
    while len(pending):
        left, right = np.divmod(indices[pending], side)
        for round_key in round_keys:
            left, right = right, (left + (mix(round_key, right) >> np.uint64(1))) % side
        indices[pending] = left * side + right
        pending = pending[indices[pending] >= np.uint64(length)]
    return indices.astype(np.int64)


def weighted(cumulative: NDArray[np.float64], seed: int, epoch: int) -> tuple[Draws, Draws]:
    """Return one draw with replacement for each weight, and how often each came earlier.

    `cumulative` is the weights' running sum. Searching it in the order of the draws would miss the
    processor's cache each time, so they are sorted first. Each word carries its place in its low
    bits, since sorting words is many times faster than `argsort`.
    """
    length, key = len(cumulative), text_key("weights", seed, epoch)
    width = np.uint64(length.bit_length())
    low = (np.uint64(1) << width) - np.uint64(1)
    chunks = [(start, min(start + _CHUNK, length)) for start in range(0, length, _CHUNK)]
    words = np.empty(length, np.uint64)
    for start, stop in chunks:
        places = np.arange(start, stop, dtype=np.uint64)
        words[start:stop] = mix(key, places) & ~low | places
    words.sort()
    for start, stop in chunks:
        places = words[start:stop] & low
        points = (mix(key, places) >> np.uint64(11)) * 2.0**-53 * cumulative[-1]
        first, last = np.searchsorted(cumulative, [points.min(), points.max()], side="right")
        found = first + np.searchsorted(cumulative[first:last], points, side="right")
        words[start:stop] = found.astype(np.uint64) << width | places
    words.sort()  # By index, and the draws of one index by place.
    draws = np.empty((length, 2), np.uint32)
    for start, stop in chunks:
        indices, ranks = words[start:stop] >> width, np.arange(start, stop)
        firsts = np.where(np.diff(indices, prepend=indices[:1]) > 0, ranks, 0)
        firsts[0] = np.searchsorted(words, indices[0] << width)
        pairs = np.stack([indices.astype(np.int64), ranks - np.maximum.accumulate(firsts)], 1)
        # Written as one word, for one miss of the cache and not two.
        draws.view(np.uint64)[words[start:stop] & low] = pairs.astype(np.uint32).view(np.uint64)
    return draws[:, 0], draws[:, 1]


def count_repeats(indices: Indices) -> Indices:
    """Return, for each entry, how often its value came earlier."""
    order = np.argsort(indices, kind="stable")
    ranked = indices[order]
    repeats = np.empty_like(indices)
    repeats[order] = np.arange(len(indices)) - np.searchsorted(ranked, ranked)
    return repeats
