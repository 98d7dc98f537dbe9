import pytest
from data_helpers import Noisy, eventually, global_batches, on_each_rank
from hypothesis import given, settings
from hypothesis import strategies as st

from tk_data import Loader, prefetch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KINDS = [
    {"shuffle": True},
    {"shuffle": True, "drop_last": True},
    {"weights": range(7)},
    {"batches": lambda seed, epoch: [[0], [1, 2], [3], [4]][: epoch % 4 + 1]},
]


def make(**options):
    return Loader(Noisy(7), 2, seed=0, collate_fn=list, **options)


def by_epochs(loader):
    for _ in loader.epochs(6):
        yield from loader
        yield "evaluation"


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.sampled_from(KINDS),
    st.dictionaries(st.integers(0, 8), st.integers(0, 9), min_size=1, max_size=2),
    st.sampled_from([by_epochs, lambda loader: loader.steps(10)]),
)
def test_skipped_batches_are_left_out_once_wherever_the_run_resumes(options, skips, loop):
    def attempt(state=None, skip_first=True):
        loader = make(**options)
        if state and not skip_first:
            loader.load_state_dict(state)
        for step, count in skips.items():
            loader.skip(count, at_step=step)
        if state and skip_first:
            loader.load_state_dict(state)
        return [(event, loader.state_dict()) for event in loop(loader)]

    expected = list(make(**options).steps(60))
    for step, count in sorted(skips.items()):
        del expected[step : step + count]
    unbroken = attempt()
    batches = [event for event, _ in unbroken if event != "evaluation"]
    assert batches == expected[: len(batches)]
    assert unbroken[-1][1]["step"] == len(batches)
    for done in range(1, len(unbroken), 3):
        assert attempt(unbroken[done - 1][1], done % 2) == unbroken[done:]


def test_a_skip_of_any_length_reads_nothing():
    loader = Loader(range(10), 2)
    loader.skip(5 * 10**15 + 2, at_step=1)
    assert [batch.tolist() for batch in loader.steps(2)] == [[0, 1], [6, 7]]
    assert loader.epoch == 10**15


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_decided_in_the_loop_acts_at_once_and_is_saved(workers):
    loader, plain, seen = make(num_workers=workers), list(make().steps(12)), []
    for batch in loader.steps(6):
        seen.append(batch)
        if loader.step == 2:
            loader.skip(3, at_step=2)
            state = loader.state_dict()
    resumed = make()
    resumed.load_state_dict(state)
    assert seen == plain[:2] + plain[5:9] == plain[:2] + list(resumed.steps(6))


def test_ranks_without_a_share_skip_the_same_batches():
    loaders = on_each_rank(3, range(7), 3, collate_fn=list)
    for loader in loaders:
        loader.skip(2, at_step=2)
    assert global_batches(loaders) == [[0, 1, 2], [3, 4, 5]]
    assert global_batches(loaders) == [[3, 4, 5], [6]]
    assert {(loader.epoch, loader.step) for loader in loaders} == {(2, 4)}


def test_a_skip_that_comes_too_late_says_so(caplog):
    loader = make()
    loader.skip(1, at_step=1)
    list(loader.steps(3))
    assert not caplog.records
    loader.skip(2, at_step=2)
    list(loader.steps(9))
    assert [record.message[:33] for record in caplog.records] == [
        "skip(2, at_step=2) has no effect:"
    ]


def test_prefetch_never_delivers_a_batch_that_was_to_be_skipped():
    loader, read, plain = make(num_workers=1), [], list(make().steps(6))
    batches = prefetch(read.append(batch) or batch for batch in loader.steps(10))
    next(batches)
    eventually(lambda: len(read) == 3)
    loader.skip(2, at_step=2)
    assert next(batches) == plain[1]
    with pytest.raises(RuntimeError, match="call prefetch again"):
        next(batches)
    assert list(prefetch(loader.steps(4))) == plain[4:]


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="count.*-1"):
        make().skip(-1, at_step=0)
    with pytest.raises(TypeError, match="at_step.*1.5"):
        make().skip(1, at_step=1.5)
