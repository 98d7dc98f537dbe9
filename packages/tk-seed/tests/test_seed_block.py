import numpy as np
import pytest
from seed_helpers import all_differ, draws

from tk_seed import derive_seed, seed_everything, seeded


def test_a_block_has_the_streams_of_its_derived_seed():
    seed_everything(derive_seed(3, "noise", 4))
    expected = draws(), draws()
    seed_everything(0)
    draws()
    with seeded(3, "noise", 4):
        assert (draws(), draws()) == expected


def test_other_keys_give_other_streams():
    streams = []
    for keys in [(0,), (1,), (0, 1), (1, 0), (0, "1")]:
        with seeded(*keys):
            streams.append(draws())
    assert all_differ(*streams)


@pytest.mark.parametrize("before", [0, 1, 2, 311])
def test_the_outer_streams_go_on_with_their_cached_gaussians(before):
    seed_everything(0)
    expected = [draws() for _ in range(before + 3)][before:]
    seed_everything(0)
    for _ in range(before):
        draws()
    with seeded(1):
        draws()
    assert [draws() for _ in range(3)] == expected


def test_blocks_nest_and_restore_after_an_exception():
    with seeded(1):
        expected = draws(), draws()
    with seeded(1):
        first = draws()
        with pytest.raises(KeyError), seeded(2):
            raise KeyError(draws())
        assert (first, draws()) == expected


def test_a_block_works_with_another_numpy_bit_generator():
    stock = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        inside = []
        for _ in range(2):
            with seeded(1):
                inside.append(np.random.rand())
        assert inside[0] == inside[1]
        assert np.random.rand() == np.random.RandomState(np.random.PCG64(0)).rand()
    finally:
        np.random.set_bit_generator(stock)
