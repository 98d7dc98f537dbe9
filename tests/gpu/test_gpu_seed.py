import io
import os
import warnings

import pytest
import torch
import torch.distributed as dist

from gpu_costs import contexts
from ranks import run_alone, run_ranks
from tk_seed import RandomState, derive_seed, seed_everything, seeded

pytestmark = pytest.mark.gpus(1)


def draws():
    return torch.rand(3).tolist(), torch.rand(3, device="cuda").tolist()


def test_a_small_seed_gives_the_stock_stream_and_a_large_one_its_own():
    torch.manual_seed(5)
    stock = draws()
    seed_everything(5)
    assert draws() == stock
    seed_everything(5 + 2**32)
    assert draws()[1] != stock[1]


def test_a_state_that_was_loaded_onto_the_gpu_restores():
    seed_everything(0)
    draws()
    file = io.BytesIO()
    torch.save(RandomState().state_dict(), file)
    expected = draws()
    file.seek(0)
    RandomState().load_state_dict(torch.load(file, map_location="cuda", weights_only=True))
    assert draws() == expected


def _block_before_cuda_has_started():
    seed_everything(0)
    with seeded(1, "noise"):
        inside = draws()
    return inside, draws()


def test_a_block_covers_the_gpu_even_before_cuda_has_started():
    seed_everything(derive_seed(1, "noise"))
    inside = draws()
    seed_everything(0)
    assert run_alone(_block_before_cuda_has_started) == (inside, draws())


def test_a_new_rank_gets_an_unrelated_gpu_stream():
    seed_everything(0)
    states, streams = [RandomState().state_dict()], set()
    for rank in range(3):
        RandomState().load_state_dict(RandomState().reshard_state(states, rank, 3))
        streams.add(tuple(draws()[1]))
    assert len(streams) == 3


def _use_everything():
    seed_everything(0, per_rank=True)
    with seeded(1):
        RandomState().load_state_dict(RandomState().state_dict())
    RandomState().reshard_state([RandomState().state_dict()], 1, 2)


def _contexts_opened():
    _use_everything()
    return contexts()


def test_seeding_and_saving_open_no_context():
    assert run_alone(_contexts_opened) == []


def _on_a_rank():
    _use_everything()
    state, first = RandomState().state_dict(), draws()
    RandomState().load_state_dict(state)
    assert draws() == first
    assert contexts() == [dist.get_rank()]
    return seed_everything(), first[1]


@pytest.mark.gpus(2)
def test_each_rank_touches_only_its_own_gpu():
    (seed, stream), (same_seed, other_stream) = run_ranks(_on_a_rank, 2, backend="nccl")
    assert seed == same_seed
    assert stream != other_stream


def _load_before_cuda_has_started(state, seed_afterwards):
    seed_everything(0)
    assert not torch.cuda.is_initialized()
    RandomState().load_state_dict(state)
    assert contexts() == []
    if seed_afterwards:
        seed_everything(1)
    return draws()


def test_a_state_that_is_loaded_before_cuda_has_started_outlasts_the_queued_seed():
    seed_everything(0)
    draws()
    state = RandomState().state_dict()
    assert run_alone(_load_before_cuda_has_started, state, False) == draws()
    seed_everything(1)
    assert run_alone(_load_before_cuda_has_started, state, True) == draws()


def _draw_on_the_second_gpu(state):
    """As a script does that says "cuda:1" and never calls `set_device`."""
    seed_everything(0)
    if state:
        RandomState().load_state_dict(state)
    else:
        torch.rand(3, device="cuda:1")
        state = RandomState().state_dict()
    return state, torch.rand(3, device="cuda:1").tolist()


@pytest.mark.gpus(2)
def test_a_gpu_that_is_in_use_but_not_current_resumes_too():
    state, expected = run_alone(_draw_on_the_second_gpu, None)
    assert list(state["accelerator"]) == ["cuda", "cuda:1"]
    assert run_alone(_draw_on_the_second_gpu, state)[1] == expected


def _seed_under_a_group_of_ones_own():
    os.environ.pop("NCCL_ALGO", None)
    before = contexts()
    with warnings.catch_warnings(record=True, action="always") as shown:
        seed = seed_everything(deterministic=True)
        os.environ["NCCL_ALGO"] = "^NVLS"
        seed_everything(0, deterministic=True)
    assert contexts() == before
    return seed, ["NCCL_ALGO=^NVLS" in str(warning.message) for warning in shown]


@pytest.mark.gpus(3)
def test_deterministic_mode_after_the_group_has_started_says_what_it_missed():
    seeds, shown = zip(*run_ranks(_seed_under_a_group_of_ones_own, 3, backend="nccl"), strict=True)
    assert len(set(seeds)) == 1
    assert shown == ([True] if torch.cuda.get_device_capability()[0] >= 9 else [], [], [])
