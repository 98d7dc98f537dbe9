"""The hashing behind orders and seeds. Saved runs depend on every constant in this file.

It uses integer arithmetic only, since NumPy and torch may change their sampling routines.
"""

import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Words = NDArray[np.uint64]
Draws = NDArray[np.uint32]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_SORTED_UP_TO = 4096
_ROUNDS = 8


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


def weighted(cumulative: NDArray[np.float64], seed: int, epoch: int) -> Draws:
    """Return one draw with replacement for each weight. `cumulative` is their running sum."""
    length = len(cumulative)
    words = mix(text_key("weights", seed, epoch), np.arange(length))
    # A search in the order of the draws would miss the processor's cache each time.
    order, draws = _argsort(words >> np.uint64(32)), np.empty(length, np.uint32)
    for part in np.array_split(order, length // 2**16 + 1):
        points = (words[part] >> np.uint64(11)) * 2.0**-53 * cumulative[-1]
        draws[part] = np.searchsorted(cumulative, points, side="right")
    return draws


def count_repeats(indices: Indices | Draws) -> Draws:
    """Return, for each entry, how often its value came earlier."""
    order, repeats = _argsort(indices), np.empty(len(indices), np.uint32)
    ranked = indices[order]
    repeats[order] = np.arange(len(indices)) - np.searchsorted(ranked, ranked)
    return repeats


def _argsort(values: Indices | Words | Draws) -> NDArray[np.integer[Any]]:
    """Sort stably. With each place in a word's low bits, that is many times faster."""
    if values.max(initial=0) >= 2**32:
        return np.argsort(values, kind="stable")
    words = values.astype(np.uint64) << np.uint64(32)
    words |= np.arange(len(values), dtype=np.uint32)
    words.sort()
    return words.astype(np.uint32)
