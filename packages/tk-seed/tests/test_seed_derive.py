import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tk_seed import derive_seed


@pytest.mark.parametrize(
    ("keys", "encoded"),
    [
        ((0,), b"i0;"),
        ((1, 2), b"i1;i2;"),
        ((-5, "", 2**70), b"i-5;s0:i1180591620717411303424;"),
        ((7, "né"), b"i7;s3:n\xc3\xa9"),
        ((7, "\udcff"), b"i7;s3:\xed\xb3\xbf"),
    ],
)
def test_a_derived_seed_is_the_documented_hash(keys, encoded):
    digest = hashlib.blake2b(encoded, digest_size=8).digest()
    assert derive_seed(*keys) == int.from_bytes(digest, "little") // 2


def test_derived_seeds_never_change():
    assert derive_seed(0, "dropout", 3) == 8321411383669930883


KEYS = st.lists(st.integers(-12, 12) | st.text("12is:;", max_size=4), max_size=3)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(KEYS, KEYS)
def test_only_equal_keys_give_equal_seeds(first, second):
    assert (derive_seed(0, *first) == derive_seed(0, *second)) == (first == second)


def test_order_type_and_boundaries_of_keys_all_count():
    keys = [(1, 2), (2, 1), (1, "2"), (12,), (1, 2, 0), (1, "a", "b"), (1, "ab"), (1, "as1:b")]
    assert len({derive_seed(*key) for key in keys}) == len(keys)


def test_neighbouring_keys_differ_in_half_of_their_bits():
    flipped = [(derive_seed(0, n) ^ derive_seed(0, n + 1)).bit_count() for n in range(2000)]
    assert np.mean(flipped) == pytest.approx(31.5, abs=0.4)


def test_numpy_and_torch_integers_count_as_ints():
    assert derive_seed(np.int32(1), torch.tensor(2), np.str_("a")) == derive_seed(1, 2, "a")


@pytest.mark.parametrize("key", [0.5, None, (1, 2), b"a"])
def test_other_keys_are_refused_by_type(key):
    with pytest.raises(TypeError, match=type(key).__name__):
        derive_seed(0, key)
