"""Loops over loaders resume exactly from every save, also those that are left early."""

import itertools

import pytest
from data_helpers import Noisy

from tk_data import Loader, Stream, prefetch


def pair(shuffle, length=8):
    return [Loader(Noisy(n), 2, shuffle=shuffle, seed=n, collate_fn=list) for n in (8, length)]


def run(loop, loaders):
    """Return each event of `loop` with the states that a checkpoint would hold there."""
    return [(event, [loader.state_dict() for loader in loaders]) for event in loop(*loaders)]


def with_second(wrap):
    def loop(a, b):
        others = wrap(b)
        for _ in a.epochs(3):
            yield from zip(a, others, strict=False)
            yield "evaluation"

    return loop


def restarting(loader):
    while True:
        yield from loader


def both_by_steps(a, b):
    return zip(a.steps(9), b.steps(9), strict=False)


def early_stop(a, b):
    for epoch in a.epochs(5):
        if epoch == 2:
            break
        yield from a
        yield list(b)


def second_first(a, b):
    for _ in a.epochs(3):
        yield from zip(b, a, strict=False)
        yield "evaluation"


def one_at_each_step(a, b):
    for batch in a.steps(9):
        yield batch, next(iter(b))


def own_peek_at_each_step(a, b):
    for _ in a.epochs(2):
        for batch in a:
            next(iter(a))
            yield batch


def partial_evaluation(a, b):
    for batch in a.steps(9):
        yield batch, list(itertools.islice(b, 2))


def break_by_count(a, b):
    for epoch in a.epochs(4):
        yield from itertools.islice(a, 3 - a.batch)
        if epoch:  # After the first such break, a save could also be that of a script that stops.
            yield "evaluation"


def two_phases(a, b):
    for _ in a.epochs(1) if a.step < 3 else ():
        yield from itertools.islice(a, 3 - a.step)
        break
    yield from a.steps(7)


LOOPS = [
    *(with_second(wrap) for wrap in (Loader.steps, restarting, lambda b: b)),
    *(both_by_steps, early_stop, one_at_each_step, own_peek_at_each_step),
    *(partial_evaluation, break_by_count, two_phases, second_first),
]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("length", [5, 8, 14])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_is_silent_and_exact(loop, length, shuffle, caplog):
    unbroken = run(loop, pair(shuffle, length))
    for done, (_, states) in enumerate(unbroken, 1):
        loaders = pair(shuffle, length)
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        assert run(loop, loaders) == unbroken[done:], done
    assert not caplog.records


def test_each_zip_has_the_start_of_a_new_epoch():
    (a, b), (_, whole) = pair(True, 40), pair(True, 40)
    for _ in a.epochs(20):
        assert [z for _, z in zip(a, b, strict=False)] == list(whole)[:4]


def test_each_iter_gives_a_new_batch():
    (a, b), (_, whole) = pair(True, 40), pair(True, 40)
    assert [z for _, z in one_at_each_step(a, b)] == [list(whole)[0] for _ in range(9)]  # noqa: RUF015


def test_an_iterator_that_is_replaced_while_it_is_open_gives_a_new_order():
    (_, loader), (_, whole) = pair(True, 40), pair(True, 40)
    for _ in range(3):
        batches = iter(loader)
        assert [next(batches), next(batches)] == list(whole)[:2]


def test_an_evaluation_by_islice_scores_the_same_samples():
    scores = [scored for _, scored in partial_evaluation(*pair(False, 40))]
    assert scores == [list(pair(False, 40)[1])[:2]] * 9


def test_a_stream_goes_on_where_it_was_left():
    a, b = Loader(range(4), 2), Loader(Stream(lambda *_: range(99)), 1)
    assert [z.item() for _ in range(3) for _, z in zip(a, b, strict=False)] == list(range(6))


def test_a_stream_that_is_peeked_at_in_each_step_moves_on():
    stream = Loader(Stream(lambda *_: range(99)), 1)
    next(iter(stream))
    assert [next(iter(stream)).item() for _ in range(5)] == list(range(5))


LOOKS = {
    "peek": lambda loader: next(iter(loader)),
    "kept iterator": lambda loader: (next(batches := iter(loader)), batches),
    "unread iterator": iter,
    "prefetch": lambda loader: next(prefetch(loader)),
    "several": lambda loader: [list(itertools.islice(loader, n)) for n in (1, 1, 3, 1)],
}
RUNS = {
    "steps": lambda loader: list(loader.steps(8)),
    "epochs": lambda loader: [batch for _ in loader.epochs(2) for batch in loader],
    "bare": lambda loader: [*loader, *loader],
}


@pytest.mark.parametrize("train", RUNS)
@pytest.mark.parametrize("look", LOOKS)
def test_a_look_before_training_changes_nothing(look, train):
    loader, plain = pair(True)[0], pair(True)[0]
    _held = LOOKS[look](loader)
    if (look, train) == ("several", "bare"):  # Only a Checkpointer tells where training begins.
        loader._on_checkpoint("loader", "start", 0)
    assert RUNS[train](loader) == RUNS[train](plain)
    assert loader.state_dict() == plain.state_dict()


def test_an_iterator_that_is_kept_for_evaluation_does_not_end_the_training_epoch():
    a, b = pair(True, 2)
    held_out = iter(b)
    for _ in a.epochs(1):
        for _ in itertools.islice(a, 3):
            next(held_out, None)
        assert (a.state_dict()["epoch"], a.state_dict()["batch"]) == (0, 3)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("stop", range(1, 9))
def test_a_save_after_a_break_that_stops_the_script_resumes_with_the_next_batch(stop, counted):
    def train(a, b):
        others = b.steps()
        for _ in a.epochs(2) if counted else range(a.epoch, 2):
            yield from zip(a, others, strict=False)

    first, resumed = pair(True), pair(True)
    batches = list(itertools.islice(train(*first), stop))
    for loader, saved in zip(resumed, first, strict=True):
        loader.load_state_dict(saved.state_dict())
    assert batches + list(train(*resumed)) == list(train(*pair(True)))
