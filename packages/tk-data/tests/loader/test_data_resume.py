"""How the position moves, and what a saved one means."""

import io
import itertools
import tracemalloc

import pytest
import torch
from data_helpers import Noisy, global_batches, on_each_rank
from hypothesis import given, settings
from hypothesis import strategies as st

from tk_data import Loader

quick = settings(derandomize=True, deadline=None, max_examples=25)


def make(length=10, size=2, **options):
    return Loader(Noisy(length), size, **{"shuffle": True, "seed": 0, "collate_fn": list} | options)


def restored(state, *args, **options):
    file = io.BytesIO()
    torch.save(state, file)
    loader = make(*args, **options)
    loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return loader


def by_epochs(loader):
    for epoch in loader.epochs(2):
        for batch in loader:
            yield epoch, loader.step, batch
        yield epoch, loader.step, "evaluation"


def by_steps(loader):
    return ((loader.epoch, loader.step, batch) for batch in loader.steps(6))


def uneven_batches(seed, epoch):
    return [[0], [0, 0, 0]][: epoch % 2 + 1]


KINDS = [
    {},
    {"shuffle": False},
    {"micro_batch_size": 1},
    {"batches": uneven_batches},
    {"seed": 2**64 - 1},
]


@quick
@given(st.integers(1, 12), st.integers(1, 5), st.sampled_from(KINDS), st.booleans())
def test_a_run_resumed_at_any_point_is_the_unbroken_run(length, size, options, steps):
    loop = by_steps if steps else by_epochs
    unbroken = make(length, size, **options)
    events, states = zip(*((e, unbroken.state_dict()) for e in loop(unbroken)), strict=True)
    for done, state in enumerate(states, 1):
        loader = restored(state, length, size, **options)
        assert tuple(loop(loader)) == events[done:]
        assert loader.state_dict() == unbroken.state_dict()
    finished = restored(unbroken.state_dict(), length, size, **options)
    assert list(loop(finished)) == []
    assert finished.state_dict() == unbroken.state_dict()


@settings(quick, max_examples=15)
@given(
    st.integers(1, 25),
    st.lists(st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(0, 2)), min_size=2, max_size=2),
    st.integers(0, 4),
    st.booleans(),
)
def test_resuming_with_other_ranks_and_workers_gives_the_same_samples(
    length, worlds, stop, weighted
):
    options = {"shuffle": True, "seed": 4, "pad": False, "collate_fn": list}
    options["weights"] = range(1, length + 1) if weighted else None
    alone = Loader(Noisy(length), 6, **options)
    unbroken = list(alone)
    stop %= len(unbroken)
    (before, workers_before), (after, workers_after) = worlds

    first = on_each_rank(before, Noisy(length), 6, num_workers=workers_before, **options)
    shares = [list(loader.steps(stop)) for loader in first]
    assert [list(itertools.chain(*step)) for step in zip(*shares, strict=True)] == unbroken[:stop]
    state = first[0].state_dict()
    assert all(loader.state_dict() == state for loader in first)

    second = on_each_rank(after, Noisy(length), 6, num_workers=workers_after, **options)
    for loader in second:
        loader.load_state_dict(state)
    assert global_batches(second) == unbroken[stop:]
    assert all(loader.state_dict() == alone.state_dict() for loader in second)


def test_steps_end_alike_on_a_rank_that_gets_a_batch_fewer():
    loaders = on_each_rank(3, range(4), 3)
    assert [len(list(loader.steps(4))) for loader in loaders] == [4, 2, 2]
    assert [(loader.epoch, loader.step) for loader in loaders] == [(2, 4)] * 3


def test_a_save_after_the_loop_resumes_with_a_whole_new_epoch():
    loader = make(8)
    first = list(loader)
    resumed = list(restored(loader.state_dict(), 8))
    assert resumed == list(loader)
    assert len(resumed) == 4
    assert [s[0] for b in resumed for s in b] != [s[0] for b in first for s in b]


def test_restoring_reads_no_skipped_sample():
    read = []

    class Logged(Noisy):
        def __getitem__(self, index):
            return read.append(index) or index

    loader = Loader(Logged(10), 2)
    loader.load_state_dict({**loader.state_dict(), "batch": 3, "step": 3})
    list(loader)
    assert read == [6, 7, 8, 9]


def test_memory_does_not_grow_with_the_dataset():
    loader = Loader(range(10**10), 256, shuffle=True, seed=0)
    tracemalloc.start()
    try:
        loader.load_state_dict({**loader.state_dict(), "batch": 30_000_000})
        assert len(loader) == 39_062_500
        next(iter(loader))
        assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("error")
def test_a_peek_is_harmless_also_after_a_restore():
    loader, unbroken = make(), list(make())
    assert next(iter(loader)) == unbroken[0]
    assert list(loader.steps(2)) == unbroken[:2]
    loader = restored(loader.state_dict())
    assert next(iter(loader)) == unbroken[2]
    assert list(loader) == unbroken[2:]
    assert (loader.epoch, loader.step) == (1, 5)


def test_a_peek_inside_the_loop_leaves_it_alone():
    loader, batches = make(), []
    for batch in loader:
        batches.append(batch)
        next(iter(loader))
        assert loader.step == loader.batch == len(batches)
    assert (batches, loader.epoch, loader.step) == (list(make()), 1, 5)


def test_a_loop_after_a_break_has_a_new_order_only_when_shuffled():
    loader, whole, plain = make(), list(make().steps(10)), make(shuffle=False)
    assert [*itertools.islice(loader, 2), *loader] == whole[:2] + whole[5:]
    assert list(itertools.islice(plain, 3)) == list(plain)[:3]


@pytest.mark.filterwarnings("error")
def test_epochs_moves_on_after_a_break():
    loader, reference = make(), make()
    for epoch in loader.epochs(3):
        assert list(itertools.islice(loader, 2)) == list(reference)[:2]
        assert loader.epoch == epoch
    assert (loader.epoch, loader.step) == (3, 6)


@pytest.mark.filterwarnings("error")
def test_leaving_steps_keeps_the_position():
    loader, unbroken = make(), list(make().steps(15))
    assert list(itertools.islice(loader.steps(100), 7)) == unbroken[:7]
    assert list(loader.steps(3)) == []
    assert list(loader) == unbroken[7:10]
    assert list(loader.steps(15)) == unbroken[10:]
    assert (loader.epoch, len(list(loader))) == (3, 5)


@pytest.mark.parametrize("loop", [by_epochs, by_steps])
def test_saving_and_loading_at_every_step_changes_nothing(loop):
    loader, events = make(), []
    for event in loop(loader):
        events.append(event)
        loader.load_state_dict(loader.state_dict())
    assert events == list(loop(make()))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_follows_a_rollback(workers):
    loader, unbroken, seen = make(num_workers=workers), list(make().steps(10)), []
    for _ in loader.epochs(2):
        for batch in loader:
            seen.append(batch)
            if len(seen) == 3:
                state = loader.state_dict()
            if len(seen) == 7:
                loader.load_state_dict(state)
    assert seen == unbroken[:7] + unbroken[3:]


def test_the_saved_seed_wins_with_a_warning(caplog):
    assert list(restored(make().state_dict(), seed=5)) == list(make())
    assert "saved seed 0, not 5" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset_length": 11}, "dataset length of 11.*has 10"),
        ({"version": 4}, "version 4"),
        ({"epoch": -1}, "epoch.*-1"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(change, message):
    loader = make()
    state = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state | {"step": 3} | change)
    assert loader.state_dict() == state
