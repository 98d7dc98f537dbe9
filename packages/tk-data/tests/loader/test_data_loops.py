"""A loop over loaders either resumes exactly from every save, or warns."""

import itertools
import warnings
from itertools import cycle as repeated

import pytest
from data_helpers import Noisy

from tk_data import Loader, prefetch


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


def cycle_of_prefetch(a, b):
    yield from zip(a, itertools.cycle(prefetch(b)), strict=False)


def peek_at_each_step(a, b):
    for batch in a.steps(6):
        yield batch, next(iter(b))


def break_by_count(a, b):
    for _ in a.epochs(2):
        for number, batch in enumerate(a):
            if number == 2:
                break
            yield batch


def save_after_break(a, b):
    for _ in a.epochs(2):
        list(itertools.islice(a, 4))
        yield "evaluation"


def partial_evaluation(a, b):
    for _ in a.epochs(2):
        yield from a
        yield list(itertools.islice(b, 2))


SOUND = [with_second(Loader.steps), with_second(restarting), both_by_steps, early_stop]
UNSOUND = [
    (with_second(lambda b: b), r"zip\(a, b\).*others = loader.steps\(\)"),
    (with_second(lambda b: itertools.cycle(b)), r"itertools.cycle.*others = loader.steps\(\)"),
    (with_second(lambda b: repeated(enumerate(b))), "itertools.cycle"),
    (cycle_of_prefetch, "itertools.cycle"),
    (peek_at_each_step, "after 1 batch of epoch 0"),
    (break_by_count, r"left after 3 of 4 batches.*loader.steps\(n\)"),
    (save_after_break, "left after 4 of 4 batches"),
    (partial_evaluation, "after 2 batches of epoch 0"),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("length", [5, 8, 14])
@pytest.mark.parametrize("loop", SOUND)
def test_a_sound_loop_is_silent_and_exact(loop, length):
    unbroken = run(loop, pair(True, length))
    for done, (_, states) in enumerate(unbroken, 1):
        loaders = pair(True, length)
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        assert list(loop(*loaders)) == [event for event, _ in unbroken[done:]]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("loop", "message"), UNSOUND)
def test_an_unsound_loop_warns_once(loop, message, shuffle):
    with pytest.warns(UserWarning, match=message) as caught:
        run(loop, pair(shuffle))
    assert len(caught) == 1


def test_a_shorter_second_loader_warns():
    with pytest.warns(UserWarning, match=r"after 3 of 4 batches.*other.steps\(\)") as caught:
        run(with_second(lambda b: b), pair(True, 4))
    assert caught[0].filename == __file__


def test_the_same_shuffled_batch_at_each_step_warns_without_any_save():
    with pytest.warns(UserWarning, match=r"next\(others\)"):
        list(peek_at_each_step(*pair(True)))
    with warnings.catch_warnings(action="error"):
        list(peek_at_each_step(*pair(False)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_cycling_over_the_loaders_themselves_is_silent():
    turns = itertools.cycle([Loader([value], 1).steps() for value in (1, 2)])
    assert [next(next(turns)).item() for _ in range(3)] == [1, 2, 1]
