"""Who gets which samples."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.distributed as dist
from data_helpers import Noisy, draws, global_batches, on_each_rank, order
from hypothesis import given, settings
from hypothesis import strategies as st

from ranks import run_ranks
from tk_data import Loader, Stream

quick = settings(derandomize=True, deadline=None, max_examples=60)
LENGTHS = st.integers(1, 30)


@quick
@given(LENGTHS, st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_unpadded_shares_are_consecutive_and_hold_each_sample_once(length, size, ranks, shuffle):
    options = {"shuffle": shuffle, "seed": 1, "pad": False, "collate_fn": list}
    alone = list(Loader(Noisy(length), size, **options))
    assert sorted(sample[0] for batch in alone for sample in batch) == list(range(length))
    loaders = on_each_rank(ranks, Noisy(length), size, **options)
    assert global_batches(loaders) == alone
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    for loader in loaders:
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(batches)


@quick
@given(LENGTHS, st.integers(1, 3), st.integers(1, 5), st.booleans())
def test_padding_repeats_the_fewest_samples_with_new_streams(length, share, ranks, weighted):
    options = {"weights": np.arange(length) + 1} if weighted else {"shuffle": True}
    arguments = (Noisy(length), share * ranks)
    options |= {"seed": 2, "collate_fn": list}
    *full, last = Loader(*arguments, **options)
    loaders = on_each_rank(ranks, *arguments, **options)
    *joined, padded = global_batches(loaders)
    assert joined == full
    assert padded[: len(last)] == last
    assert len(padded) == len(last) + -len(last) % ranks
    assert {sample[0] for sample in padded} == {sample[0] for sample in last}
    streams = [sample[1] for batch in [*joined, padded] for sample in batch]
    assert len(set(streams)) == len(streams)
    assert len({tuple(map(len, loader)) for loader in loaders}) == 1


@settings(quick, max_examples=25)
@given(st.integers(1, 40), st.sampled_from([1, 4, 6, 12]), st.integers(1, 3), st.booleans())
def test_micro_batches_are_the_same_on_any_number_of_ranks(length, count, micro, pad):
    def epoch(ranks):
        options = {"micro_batch_size": micro, "shuffle": True, "seed": 3, "pad": pad}
        options["collate_fn"] = lambda samples: (samples, draws())
        return global_batches(on_each_rank(ranks, Noisy(length), count * micro, **options))

    alone = epoch(1)
    assert all(epoch(ranks) == alone for ranks in range(2, count + 1))
    rest = (length - 1) % (count * micro) + 1
    *full, last = [[len(samples) for samples, _ in batch] for batch in alone]
    assert full == [[micro] * count] * len(full)
    assert last == [-(-rest // count)] * count if pad else sum(last) == rest
    collate_draws = [drawn for batch in alone for _, drawn in batch]
    assert len(set(collate_draws)) == len(collate_draws)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [range(99), Stream(lambda n, *_: range(50 * n, 999), lanes=2)])
def test_ranks_take_consecutive_micro_batches_in_unequal_shares(dataset, workers):
    options = {"micro_batch_size": 2, "collate_fn": list, "num_workers": workers}
    [whole] = Loader(dataset, 16, **options).steps(1)
    shares = [share for one in on_each_rank(3, dataset, 16, **options) for share in one.steps(1)]
    assert shares == [whole[:2], whole[2:5], whole[5:]]


def test_micro_batches_are_padded_by_default():
    batches = [[m.tolist() for m in batch] for batch in Loader(range(8), 6, micro_batch_size=2)]
    assert batches == [[[0, 1], [2, 3], [4, 5]], [[6], [7], [6]]]


def test_drop_last_leaves_out_only_a_short_batch():
    assert order(Loader(range(7), 3, drop_last=True)) == list(range(6))
    assert order(Loader(range(6), 3, drop_last=True)) == list(range(6))
    own = Loader(range(9), 3, drop_last=True, batches=lambda *_: [[8], [0, 1, 2], [3, 4]])
    assert order(own) == [8, 0, 1, 2]


def test_the_order_does_not_depend_on_the_batch_size():
    orders = [order(Loader(range(20_000), size, shuffle=True, seed=0)) for size in (77, 9000)]
    assert orders[0] == orders[1]


def test_own_batches_are_cut_and_padded_within_themselves():
    def batches(seed, epoch):
        yield np.array([seed, epoch, 7, 8])
        yield torch.tensor([9])
        yield from [range(2, 5)] * epoch

    loaders = on_each_rank(3, range(10), 3, batches=batches, seed=6, collate_fn=list)
    assert [len(loader) for loader in loaders] == [2, 2, 2]
    assert global_batches(loaders) == [[6, 0, 7, 8, 6, 0], [9, 9, 9]]
    assert [len(loader) for loader in loaders] == [3, 3, 3]
    assert global_batches(loaders) == [[6, 1, 7, 8, 6, 1], [9, 9, 9], [2, 3, 4]]

    unpadded = on_each_rank(3, range(10), 3, batches=batches, pad=False, collate_fn=list)
    assert [len(loader) for loader in unpadded] == [2, 1, 1]
    assert Counter(i for rank in unpadded for b in rank for i in b) == Counter([0, 0, 7, 8, 9])


def test_a_sample_s_stream_does_not_depend_on_the_order():
    def samples(**options):
        return {s for b in Loader(Noisy(9), 4, seed=1, collate_fn=list, **options) for s in b}

    plain = samples()
    assert samples(shuffle=True) == plain
    assert samples(batches=lambda *_: [[8, 1], [3]]) < plain
    assert len(samples(weights=[1] + [0] * 8) & plain) == 1


def test_the_default_seed_is_torch_s_only_when_shuffling():
    torch.manual_seed(2**63 + 11)
    assert order(Loader(range(50), 5, shuffle=True)) == order(
        Loader(range(50), 5, shuffle=True, seed=2**63 + 11)
    )
    assert Loader(range(50), 5).state_dict()["seed"] == 0


def _train_and_evaluate():
    steps = Counter()
    for drop_last in (False, True):
        for _ in Loader(range(7), 3, shuffle=True, seed=0, drop_last=drop_last):
            dist.all_reduce(torch.ones(1))
            steps[drop_last] += 1
    seen = order(Loader(range(5), 3))
    totals = torch.tensor([len(seen), seen.count(0)])
    dist.all_reduce(totals)
    with pytest.raises(ValueError, match="3 ranks.*seed"):
        Loader(range(7), 3, shuffle=True)
    return (
        steps[False],
        steps[True],
        seen,
        totals.tolist(),
        order(Loader(range(3), 2, world_size=1)),
    )


def test_real_ranks_step_together_and_evaluate_exactly():
    assert run_ranks(_train_and_evaluate, 3) == [
        (3, 2, seen, [5, 1], [0, 1, 2]) for seen in ([0, 3], [1, 4], [2])
    ]
