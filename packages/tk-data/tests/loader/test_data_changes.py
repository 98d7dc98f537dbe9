"""States of each version, and states that meet other arguments or a longer dataset."""

import json
import logging.handlers
from pathlib import Path

import pytest
from data_helpers import SAMPLE_LOADERS, Drawing, Noisy, global_batches, on_each_rank
from hypothesis import given, settings
from hypothesis import strategies as st

from ranks import run_ranks
from tk_data import Loader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
quick = settings(derandomize=True, deadline=None, max_examples=30)


def make(size, length=23, state=None, **options):
    loader = Loader(Noisy(length), size, **{"seed": 1, "collate_fn": list} | options)
    if state:
        loader.load_state_dict(state)
    return loader


def flat(batches):
    return [sample for batch in batches for sample in batch]


def after_steps(loader, steps):
    batches = loader.steps()
    return [next(batches) for _ in range(steps)], loader.state_dict()


@pytest.mark.parametrize("name", SAMPLE_LOADERS)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_state_gives_the_batches_that_it_gave_when_it_was_written(version, name, caplog):
    path = Path(__file__).parents[1] / f"samples/states_version_{version}.json"
    sample = json.loads(path.read_text())[name]
    size = sample["state"]["global_batch_size"]
    loader = Loader(Drawing(11), size, collate_fn=list, **SAMPLE_LOADERS[name])
    loader.load_state_dict(sample["state"])
    assert sample["state"]["version"] == version
    assert list(loader.steps(8)) == sample["batches"]
    assert not caplog.records


@quick
@given(
    st.integers(1, 30),
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3)), min_size=2, max_size=4),
    st.sampled_from(["plain", "shuffle", "weights"]),
)
def test_no_sample_is_lost_or_repeated_when_the_batch_size_changes(length, stages, kind):
    options = {"shuffle": kind == "shuffle"}
    options["weights"] = range(1, length + 1) if kind == "weights" else None
    samples, state, steps = [], None, 0
    for size, count in stages:
        loader = make(size, length, state, **options)
        assert (len(loader), loader.step) == (-(-length // size), steps)
        batches, state = after_steps(loader, count)
        samples, steps = samples + flat(batches), steps + count
    samples += flat(loader)
    assert len(samples) == loader.epoch * length
    assert samples == flat(make(1, length, **options).steps(len(samples)))


@quick
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.booleans(), st.booleans())
def test_kills_after_a_change_of_batch_size_are_exact(old, new, steps, drop_last, version_1):
    options = {"shuffle": True, "drop_last": drop_last, "collate_fn": lambda s: (s, Noisy(1)[0])}
    _, state = after_steps(make(old, **options), steps)
    if version_1:
        keys = "seed", "epoch", "batch", "step", "dataset_length", "global_batch_size"
        state = {"version": 1} | {key: state[key] for key in keys}
    unbroken = make(new, state=state, **options)
    states = [unbroken.state_dict()]
    batches = [states.append(unbroken.state_dict()) or b for b in unbroken.steps(steps + 8)]
    for done, saved in enumerate(states):
        resumed = make(new, state=saved, **options)
        assert len(resumed) == (23 // new if drop_last else -(-23 // new))
        assert list(resumed.steps(steps + 8)) == batches[done:]
        assert resumed.state_dict() == unbroken.state_dict()


def test_a_new_batch_size_with_ranks_micro_batches_workers_and_drop_last(caplog):
    order = flat(make(1, shuffle=True))
    _, state = after_steps(make(5, shuffle=True), 1)
    options = {"shuffle": True, "seed": 1, "collate_fn": list, "micro_batch_size": 2}
    loaders = on_each_rank(3, Noisy(23), 12, num_workers=1, **options)
    for loader in loaders:
        loader.load_state_dict(state)
    assert "global_batch_size=12, micro_batch_size=2. It goes on after sample 5 of" in caplog.text
    full, short = global_batches(loaders)
    assert (flat(full), flat(short)) == (order[5:17], order[17:])
    assert [(loader.epoch, loader.step) for loader in loaders] == [(1, 3)] * 3
    assert flat(make(4, state=state, shuffle=True, drop_last=True)) == order[5:21]


def test_drop_last_may_be_turned_on_after_the_short_batch():
    _, state = after_steps(make(5), 5)
    assert list(make(5, state=state, drop_last=True).steps(7)) == list(make(5).steps(7))[5:]


def chunks(size):
    return lambda seed, epoch: [range(i, min(i + size, 23)) for i in range(0, 23, size)]


@pytest.mark.parametrize(("old", "new"), [(3, 4), (3, None), (None, 4)])
def test_other_batches_of_the_same_order_go_on_at_the_same_sample(old, new, caplog):
    first, state = after_steps(make(3, batches=old and chunks(old)), 3)
    loader = make(4, state=state, batches=new and chunks(new))
    second, state = after_steps(loader, 1)
    assert "batches" in caplog.text
    caplog.clear()
    rest = make(4, state=state, batches=new and chunks(new))
    assert flat([*first, *second, *rest]) == flat(make(1))
    assert not caplog.records


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"shuffle": True}, {"pad": True}, "shuffle=True, and is loaded with shuffle=False"),
        ({"pad": True}, {"shuffle": True}, "epoch 0 will repeat and miss"),
        ({"weights": range(23)}, {"weights": range(1, 24)}, "other weights"),
        ({"weights": range(23)}, {"shuffle": True}, "shuffle=True, weights=None"),
        ({"batches": chunks(2)}, {"batches": lambda *_: chunks(2)(0, 0)[::-1]}, "other lists"),
        ({}, {"drop_last": True}, "drop_last=True"),
        ({}, {"pad": True}, "pad=True"),
        ({"pad": True}, {"micro_batch_size": 1}, "micro_batch_size=None"),
    ],
)
def test_a_changed_argument_is_logged_once(old, new, message, caplog):
    loader = make(2, **old)
    list(loader.steps(2))
    list(make(2, state=loader.state_dict(), **old))
    assert not caplog.records
    resumed = make(2, state=loader.state_dict(), **new)
    list(resumed)
    assert message in caplog.text
    assert len(caplog.records) == 1


def _messages_about_a_change():
    handler = logging.handlers.BufferingHandler(10)
    logging.getLogger("tk.data").addHandler(handler)
    make(6, state=make(3).state_dict())
    return len(handler.buffer)


def test_only_the_first_rank_logs_a_change():
    assert run_ranks(_messages_about_a_change, 3) == [1, 0, 0]


def in_each_step(loader):
    for _ in loader.epochs(2):
        for batch in loader:
            loader.dataset.append(100 + loader.step)
            yield batch


def after_each_epoch(loader):
    for epoch in loader.epochs(3):
        yield from loader
        loader.dataset.extend([100 + epoch] * 3)
        yield "grown"


def between_runs_of_steps(loader):
    while loader.step < 9 or len(loader.dataset) < 10:
        yield from loader.steps(3 * (len(loader.dataset) - 6))
        loader.dataset.append(100 + loader.step)
        yield "grown"


@pytest.mark.parametrize("loop", [in_each_step, after_each_epoch, between_runs_of_steps])
def test_a_dataset_that_grows_resumes_exactly(loop):
    def on(data):
        return Loader(data, 2, shuffle=True, seed=0, collate_fn=list)

    unbroken = on(list(range(7)))
    events = [(e, unbroken.state_dict(), list(unbroken.dataset)) for e in loop(unbroken)]
    for done, (_, state, data) in enumerate(events, 1):
        resumed = on(data)
        resumed.load_state_dict(state)
        assert list(loop(resumed)) == [event for event, _, _ in events[done:]]


def test_growth_that_runs_again_after_a_resume_is_told(caplog):
    _, state = after_steps(make(2), 2)
    resumed = make(2, state=state)
    resumed.dataset.length += 5
    assert len(flat(resumed)) == 19
    assert "from 23 to 28" in caplog.text
