"""Reading leaves the training process as it was."""

import random

import numpy as np
import pytest
import torch
from data_helpers import Noisy, draws, seed_globals

from ranks import run_alone
from tk_data import Loader, prefetch


class Meddling(Noisy):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        seed_globals(index)
        return sample


def shuffled_batches(seed, epoch):
    return np.random.permutation(12).reshape(6, 2)


SOURCES = {
    "plain": lambda loader: loader,
    "prefetch": prefetch,
    "hidden": lambda loader: prefetch(batch for batch in loader),
    "nested": lambda loader: prefetch(prefetch(batch for batch in loader), 3),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("source", SOURCES)
def test_the_caller_s_streams_and_the_samples_leave_each_other_alone(source, workers):
    def make(workers):
        return Loader(
            Meddling(12), 2, batches=shuffled_batches, num_workers=workers, collate_fn=list
        )

    def model():  # An odd number, so that Gaussians are cached at every other batch.
        return [draws() for _ in range(301)]

    batches = list(make(0))
    seed_globals(1)
    expected = [(batch, model()) for batch in batches]
    seed_globals(1)
    assert [(batch, model()) for batch in SOURCES[source](make(workers))] == expected
    assert torch.initial_seed() == 1


def test_the_streams_survive_a_failing_sample():
    class Failing(Noisy):
        def __getitem__(self, index):
            raise KeyError(draws())

    seed_globals(1)
    expected = draws(), draws()
    seed_globals(1)
    first = draws()
    with pytest.raises(KeyError):
        list(Loader(Failing(1), 1))
    assert (first, draws()) == expected


def test_another_numpy_bit_generator_is_put_back_and_changes_no_sample():
    expected = list(Loader(Noisy(4), 2, collate_fn=list))
    stock, reference = np.random.get_bit_generator(), np.random.RandomState(np.random.PCG64(0))
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        for batch, same in zip(Loader(Noisy(4), 2, collate_fn=list), expected, strict=True):
            assert (batch, np.random.randn()) == (same, reference.randn())
    finally:
        np.random.set_bit_generator(stock)


def test_a_dataset_that_seeds_itself_gets_the_stock_streams():
    class OwnSeed(Noisy):
        def __getitem__(self, index):
            seed_globals(index)
            return draws()

    assert list(Loader(OwnSeed(2), 2, collate_fn=list)) == [[OwnSeed(2)[0], OwnSeed(2)[1]]]


def test_a_dataset_may_use_a_loader_itself():
    class Outer(Noisy):
        def __getitem__(self, index):
            first = random.random()
            if self.nested:
                list(Loader(Noisy(3), 2))
            return first, draws()

    results = []
    for Outer.nested in (False, True):
        results.append(list(Loader(Outer(3), 2, collate_fn=list)))
    assert results[0] == results[1]


class Threads(Noisy):
    def __getitem__(self, index):
        return torch.get_num_threads(), torch.ones(500_000).sum()


def _thread_counts():
    torch.set_num_threads(3)
    torch.ones(500_000).sum()  # Starts the thread pool, which a forked child must not wait for.
    return {
        (int(inside), torch.get_num_threads())
        for workers in (0, 1)
        for source in SOURCES.values()
        for inside, _ in source(Loader(Threads(2), 1, num_workers=workers))
    }


def test_samples_are_read_on_one_thread_and_the_caller_keeps_its_own():
    assert run_alone(_thread_counts) == {(1, 3)}
