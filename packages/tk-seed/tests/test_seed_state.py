import io
import random
import types

import numpy as np
import pytest
import torch
from seed_helpers import all_differ, draws, uniforms

from ranks import run_alone, run_ranks
from tk_seed import RandomState, seed_everything, seeded


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=True)


def _resume(files):
    seed_everything(0)
    rank = torch.distributed.get_rank() if len(files) > 1 else 0
    RandomState().load_state_dict(loaded(files[rank]))
    return [draws() for _ in range(3)]


def _draw_save_draw():
    seed_everything(0, per_rank=True)
    for _ in range(3):
        draws()
    return saved(RandomState().state_dict()), [draws() for _ in range(3)]


def test_a_new_process_goes_on_from_a_weights_only_file():
    seed_everything(0)
    unbroken = [draws() for _ in range(6)]
    file, after_saving = _draw_save_draw()
    assert after_saving == unbroken[3:]
    assert run_alone(_resume, [file]) == unbroken[3:]


def test_each_rank_resumes_its_own_streams():
    files, unbroken = zip(*run_ranks(_draw_save_draw, 3), strict=True)
    assert tuple(run_ranks(_resume, 3, files)) == unbroken
    assert all_differ(*(rank[0] for rank in unbroken))


def test_a_state_is_a_snapshot_that_loading_reproduces():
    seed_everything(2**40)
    draws()
    state = RandomState().state_dict()
    before = saved(state)
    draws()
    RandomState().load_state_dict(state)
    assert saved(RandomState().state_dict()) == saved(state) == before


def test_a_state_of_version_1_always_loads():
    python, numpy = random.Random(1), np.random.RandomState(2)
    generator = torch.Generator().manual_seed(3)
    key = torch.from_numpy(numpy.get_state()[1].astype(np.int64))
    state = {
        "version": 1,
        "python": {"version": 3, "words": torch.tensor(python.getstate()[1]), "gauss": 0.25},
        "numpy": {
            "bit_generator": "MT19937",
            "state": {"key": key, "pos": 624},
            "has_gauss": 1,
            "gauss": 0.5,
        },
        # A view into a larger buffer, as a checkpoint reader may give.
        "torch": torch.cat([torch.zeros(3, dtype=torch.uint8), generator.get_state()])[3:],
        "accelerator": {},
    }
    RandomState().load_state_dict(state)
    assert (random.gauss(0, 1), np.random.randn()) == (0.25, 0.5)
    third = torch.rand(1, dtype=torch.float64, generator=generator).item()
    assert uniforms() == (python.random(), numpy.rand(), third)


@pytest.mark.parametrize(
    ("state", "message"), [({"version": 2}, "version 2"), ({"epoch": 1}, "lacks.*python")]
)
def test_a_foreign_state_is_refused(state, message):
    with pytest.raises(ValueError, match=message):
        RandomState().load_state_dict(state)


def _states(seeds):
    states = []
    for seed in seeds:
        seed_everything(seed)
        states.append(RandomState().state_dict())
    return states


def _first_draws(state):
    RandomState().load_state_dict(loaded(saved(state)))
    return uniforms()


def _resharded(states, size):
    return [_first_draws(RandomState().reshard_state(states, rank, size)) for rank in range(size)]


def test_old_ranks_keep_their_streams_and_new_ranks_get_unrelated_ones():
    states = _states([1, 2])
    old = [_first_draws(state) for state in states]
    grown = _resharded(states, 5)
    assert grown[:2] == old
    assert _resharded(states, 1) == old[:1]
    assert _resharded(states, 5) == grown
    assert all_differ(*grown, *_resharded(_states([1, 3]), 5)[2:])


def test_resharding_changes_no_generator():
    states = _states([1])
    RandomState().reshard_state(states, 1, 2)
    assert uniforms() == _first_draws(states[0])


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox, np.random.SFC64])
def test_other_numpy_bit_generators_are_saved_too(kind):
    stock = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        state = RandomState().state_dict()
        expected = uniforms()
        first, second = _resharded([state], 2)
        assert first == expected
        assert all_differ(first, second)
    finally:
        np.random.set_bit_generator(stock)


@pytest.fixture
def gpus(monkeypatch):
    """Three generators behind the interface of `torch.cuda`; the current device is the second."""
    generators = [torch.Generator().manual_seed(index) for index in range(3)]
    module = types.SimpleNamespace(
        __name__="torch.cuda",
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        device_count=lambda: 3,
        get_rng_state=lambda index=1: generators[index].get_state(),
        set_rng_state=lambda state, index=1: generators[index].set_state(state),
        manual_seed=lambda seed: generators[1].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
    )
    monkeypatch.setattr(torch, "get_device_module", lambda: module)
    return lambda: [torch.rand(1, generator=generator).item() for generator in generators]


def test_only_the_current_accelerator_is_saved_and_restored(gpus):
    state = loaded(saved(RandomState().state_dict()))
    first = gpus()
    RandomState().load_state_dict(state)
    assert [a == b for a, b in zip(first, gpus(), strict=True)] == [False, True, False]


def test_a_block_seeds_and_restores_every_accelerator(gpus):
    with seeded(5):
        assert len(set(gpus())) == 1
    fresh = [torch.Generator().manual_seed(index) for index in range(3)]
    assert gpus() == [torch.rand(1, generator=generator).item() for generator in fresh]


def test_a_state_from_another_accelerator_restores_the_rest_and_says_so(caplog):
    state = {**RandomState().state_dict(), "accelerator": {"tpu": torch.zeros(16)}}
    expected = uniforms()
    assert _first_draws(state) == expected
    assert "saved on tpu" in caplog.text
