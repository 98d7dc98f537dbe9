import io

import pytest
import torch
import torch.distributed as dist

from ranks import run_alone, run_ranks
from tk_seed import RandomState, derive_seed, seed_everything, seeded

pytestmark = pytest.mark.gpus(1)


def draws():
    return torch.rand(3).tolist(), torch.rand(3, device="cuda").tolist()


def contexts():
    return [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]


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
